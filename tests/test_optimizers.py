"""The fast and special ways of stepping, against plain ones."""

import chex
import gymnasium
import jax
import numpy as np
import optax
import pytest

import bdqn_jax as bdqn
from bdqn_jax.core import rows

STATES, ACTIONS = gymnasium.spaces.Discrete(30), gymnasium.spaces.Discrete(2)
SMALL = {"num_heads": 2, "hidden_sizes": 4}


def batches(count, size=6):
    rng = np.random.default_rng(0)
    obs, next_obs = (30 * rng.random((2, count, size)) ** 3).astype(int)  # Some rows are rare.
    action, reward = rng.integers(2, size=obs.shape), rng.normal(size=obs.shape)
    return bdqn.Batch(obs, action, reward, np.ones(obs.shape), next_obs, np.ones((*obs.shape, 2)))


def trained(learner, state, batches):
    return jax.lax.scan(learner.update, state, batches)[0].params


@pytest.mark.parametrize("torso_sizes", [(), (5,)])
def test_row_wise_adam_equals_optax_on_dense_gradients(torso_sizes):
    ours, plain = (
        bdqn.make_learner(STATES, ACTIONS, **SMALL, torso_sizes=torso_sizes, optimizer=optimizer)
        for optimizer in ("adam", optax.adam(1e-3))
    )
    found, expected = (trained(x, x.init(jax.random.key(0)), batches(80)) for x in (ours, plain))
    chex.assert_trees_all_close(found, expected, atol=1e-5)
    assert type(ours._learner.optimizer) is not type(plain._learner.optimizer)


@pytest.mark.parametrize("objective", [None, bdqn.Objective()], ids=["by row", "dense"])
def test_input_rate_treats_a_look_up_as_the_one_hot_vector_that_it_is(objective):
    vectors, data = gymnasium.spaces.Box(0, 1, (30,)), batches(20)
    looked_up, dense = (
        bdqn.make_learner(s, ACTIONS, **SMALL, input_rate=0.2, objective=objective)
        for s in (STATES, vectors)
    )
    first, second = looked_up.init(jax.random.key(0)), dense.init(jax.random.key(0))
    heads = first.params.heads._replace(kernel=first.params.table.transpose(1, 2, 0))
    params = second.params._replace(heads=heads)
    one_hot = data._replace(obs=np.eye(30)[data.obs], next_obs=np.eye(30)[data.next_obs])
    found = trained(dense, second._replace(params=params, target=params), one_hot).heads.kernel
    expected = trained(looked_up, first, data).table
    np.testing.assert_allclose(found.transpose(2, 0, 1), expected, atol=1e-4)


def test_input_rate_moves_a_rare_row_as_far_as_a_common_one():
    learner = bdqn.make_learner(STATES, ACTIONS, **SMALL, input_rate=0.2, activation="elu")
    state = learner.init(jax.random.key(0))
    state = state._replace(params=state.params._replace(table=0 * state.params.table))
    obs, ones = np.array([3, 3, 3, 7]), np.ones(4, int)
    table = learner.update(state, bdqn.Batch(obs, ones, ones, 0 * ones, obs, np.ones((4, 2))))[
        0
    ].params.table
    np.testing.assert_allclose(
        table[3], 0.2 * state.params.heads.rest["params"]["kernel_1"][:, 1], rtol=1e-5
    )
    np.testing.assert_allclose(table[7], table[3], rtol=1e-5)


def test_a_target_period_of_one_keeps_no_copy_and_changes_nothing():
    learner = bdqn.make_learner(STATES, ACTIONS, **SMALL, target_period=1)
    state = learner.init(jax.random.key(0))
    assert state.target is None
    with_copy = trained(learner, state._replace(target=state.params), batches(5))
    chex.assert_trees_all_close(trained(learner, state, batches(5)), with_copy, atol=1e-6)


@pytest.mark.parametrize("optimizer", ["adam", "sparse-adam"])
def test_visiting_only_the_rows_that_were_read_changes_nothing(optimizer, monkeypatch):
    def final():
        settings = {"optimizer": optimizer, "target_period": 3, "averaging": 0.5}
        learner = bdqn.make_learner(STATES, ACTIONS, **SMALL, **settings)
        return jax.lax.scan(learner.update, learner.init(jax.random.key(0)), batches(10))[0]

    whole = final()
    monkeypatch.setattr(rows, "LARGE", 0)
    by_row = final()
    read = by_row.opt_state[1].read
    assert sorted(read.order[: read.size]) == np.unique(batches(10).obs).tolist()
    assert rows.AT_ONCE < read.size < 30 and whole.opt_state[1].read is None
    for name in "params", "target", "average":
        chex.assert_trees_all_close(getattr(by_row, name), getattr(whole, name), atol=1e-6)


def test_a_row_that_was_never_read_is_not_visited(monkeypatch):
    monkeypatch.setattr(rows, "LARGE", 0)
    read = rows.RowsRead.empty(np.zeros(40)).including(np.array([39, 2, 39, 0]))
    table = rows.changed(read.including(np.array([2, 7])), lambda x: x + 1, jax.numpy.zeros(40))
    assert np.flatnonzero(table).tolist() == [0, 2, 7, 39] and table.max() == 1
