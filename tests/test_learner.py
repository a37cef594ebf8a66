import chex
import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bdqn_jax as bdqn

pytestmark = pytest.mark.core
K, B, A, FEATURES = 3, 6, 4, 5
BOX, ACTIONS = gymnasium.spaces.Box(-9, 9, (FEATURES,)), gymnasium.spaces.Discrete(A)
RATE, GAMMA = 0.1, 0.9


def make(space=BOX, **settings):
    defaults = {"num_heads": K, "gamma": GAMMA, "optimizer": optax.sgd(RATE)}
    defaults |= {} if "head" in settings else {"hidden_sizes": (7,)}
    return bdqn.make_learner(space, ACTIONS, **defaults | settings)


def random_batch(index=False):
    rng = np.random.default_rng(0)
    obs = rng.integers(FEATURES, size=(2, B)) if index else rng.normal(size=(2, B, FEATURES))
    return bdqn.Batch(
        obs=obs[0],
        action=rng.integers(A, size=B),
        reward=2 * rng.normal(size=B),
        discount=np.array([1, 0, 1, GAMMA, 1, 1]),
        next_obs=obs[1],
        mask=rng.integers(3, size=(B, K)).astype(float),
    )


def started(learner):
    """A state whose targets differ from its parameters, and whose biases are not zero."""
    state, rng = learner.init(jax.random.key(0)), np.random.default_rng(1)

    def shake(params):
        return jax.tree.map(lambda x: x + 0.3 * rng.normal(size=x.shape).astype("f"), params)

    return state._replace(params=shake(state.params), target=shake(state.target))


def layers(params, k):
    """Head k's path through the network, as plain (weight, bias) pairs."""
    params = jax.tree.map(lambda x: np.asarray(x, float), params)
    head, path = params.heads.rest["params"], []
    if params.torso:
        torso = params.torso["params"]
        path.append(
            (torso["kernel_0"] if params.table is None else params.table.T, torso["bias_0"])
        )
    first = params.table[:, k].T if params.heads.kernel is None else params.heads.kernel[k]
    return [*path, (first, head["bias_0"][k]), (head["kernel_1"][k], head["bias_1"][k])]


def forward(path, obs, dueling):
    inputs, x = [], np.eye(FEATURES)[obs] if obs.ndim == 1 else obs
    for depth, (weight, bias) in enumerate(path):
        inputs.append(np.maximum(x, 0) if depth else x)
        x = inputs[-1] @ weight.T + bias
    return inputs, x[:, :1] + x[:, 1:] - x[:, 1:].mean(1, keepdims=True) if dueling else x


def numpy_head(config, state, batch, k):
    """One head's errors, loss and gradients, by hand."""

    def q(params, obs):
        values = forward(layers(params, k), obs, config.dueling)[1]
        if config.prior_scale and obs.ndim > 1:
            path = layers(state.prior["params"], k)
            values += config.prior_scale * forward(path, obs, config.dueling)[1]
        elif config.prior_scale:
            values += np.asarray(state.prior["values"])[obs, k]
        return values

    rows, target = np.arange(B), q(state.target, batch.next_obs)
    picker = q(state.params, batch.next_obs) if config.target_rule == "double" else target
    y = batch.reward + GAMMA * batch.discount * target[rows, picker.argmax(1)]
    values = q(state.params, batch.obs)
    best = np.where(True if batch.action_mask is None else batch.action_mask, values, -9e9).max(1)
    y -= config.action_gap * (best - values[rows, batch.action])
    error = y - values[rows, batch.action]
    loss, slope = error**2, 2 * error
    if config.loss == "huber":
        loss = np.where(abs(error) < 1, error**2 / 2, abs(error) - 0.5)
        slope = np.clip(error, -1, 1)
    grad = np.eye(A)[batch.action] * (-batch.mask[:, k] * slope / B)[:, None]
    if config.dueling:
        grad = np.hstack([grad.sum(1, keepdims=True), grad - grad.mean(1, keepdims=True)])
    path, grads = layers(state.params, k), []
    for (weight, _), x in zip(path[::-1], forward(path, batch.obs, False)[0][::-1], strict=True):
        grads.insert(0, (grad.T @ x, grad.sum(0)))
        grad = grad @ weight * (x > 0)
    return error, (batch.mask[:, k] * loss).mean(), grads


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"torso_sizes": 6, "dueling": True, "prior_scale": 2},
        {"target_rule": "plain", "loss": "squared", "prior_scale": 1},
        {"prior_scale": 1, "action_gap": 0.7},
    ],
)
def test_the_update_equals_numpy_head_by_head(settings, index):
    learner = make(gymnasium.spaces.Discrete(FEATURES) if index else BOX, **settings)
    state, batch = started(learner), random_batch(index)
    new, metrics = learner.update(state, batch)
    heads = [numpy_head(learner.config, state, batch, k) for k in range(K)]
    errors, losses, grads = zip(*heads, strict=True)
    np.testing.assert_allclose(metrics.td_error, np.transpose(errors), atol=1e-4)
    np.testing.assert_allclose(metrics.loss, sum(losses), rtol=1e-5)
    torso = jax.tree.map(lambda *each: sum(each) / K, *(g[0] for g in grads))
    for k in range(K):
        expected = [torso, *grads[k][1:]] if "torso_sizes" in settings else grads[k]
        moved = jax.tree.map(lambda p, g: p - RATE * g, layers(state.params, k), expected)
        chex.assert_trees_all_close(layers(new.params, k), moved, atol=1e-5)
    chex.assert_trees_all_equal((new.prior, new.target), (state.prior, state.target))


def test_the_action_gap_is_measured_from_the_best_legal_action():
    learner, batch = make(action_gap=0.5), random_batch()
    legal = np.eye(A, dtype=bool)[batch.action] | (np.arange(A) == 0)
    state, batch = started(learner), batch._replace(action_mask=legal)
    errors = [numpy_head(learner.config, state, batch, k)[0] for k in range(K)]
    np.testing.assert_allclose(learner.update(state, batch)[1].td_error.T, errors, atol=1e-4)


def test_a_masked_head_gets_exactly_zero_gradient():
    learner, batch = make(), random_batch()
    state = started(learner)
    new, _ = learner.update(state, batch._replace(mask=np.ones((B, K)) * [1, 0, 1]))
    chex.assert_trees_all_equal(layers(new.params, 1), layers(state.params, 1))
    assert not np.array_equal(layers(new.params, 0)[0][0], layers(state.params, 0)[0][0])


@pytest.mark.parametrize("settings", [{"torso_sizes": 6}, {"optimizer": "adam", "input_rate": 1}])
def test_a_masked_row_is_inert_even_if_it_is_nonsense(settings):
    learner, clean = make(**settings), random_batch()
    clean.mask[0] = 0
    dirty = jax.tree.map(np.copy, clean)
    dirty.obs[0] = dirty.next_obs[0] = dirty.reward[0] = dirty.discount[0] = np.nan
    dirty.action[0] = 99
    (a, first), (b, second) = (learner.update(started(learner), x) for x in (clean, dirty))
    chex.assert_trees_all_equal((a, first.loss), (b, second.loss))


@pytest.mark.parametrize("action", [-1, A])
def test_an_action_out_of_range_gives_a_nan_loss(action):
    learner, batch = make(), random_batch()._replace(mask=np.ones((B, K)))
    batch.action[2] = action
    assert np.isnan(learner.update(started(learner), batch)[1].loss)


def test_nothing_beyond_a_termination_is_read():
    learner, batch = make(), random_batch()
    batch.next_obs[batch.discount == 0] = np.nan
    chex.assert_tree_all_finite(learner.update(started(learner), batch))


def test_targets_are_copied_every_period_even_after_billions_of_updates():
    learner, batch = make(target_period=3), random_batch()
    state, copied = started(learner)._replace(updates=jnp.int32(2**31 - 3)), []
    for _ in range(6):
        state, _ = learner.update(state, batch)
        copied.append(np.array_equal(state.params.heads.kernel, state.target.heads.kernel))
    assert copied == [False, False, True] * 2
    assert state.updates > 0


def test_weight_decay_cannot_move_the_priors():
    learner = make(prior_scale=1, optimizer=optax.adamw(0.1, weight_decay=1))
    state = started(learner)
    chex.assert_trees_all_equal(learner.update(state, random_batch())[0].prior, state.prior)


def test_the_update_composes_with_scan_and_vmap():
    learner, batch = make(optimizer="adam"), random_batch()

    def twice(state):
        return jax.lax.scan(lambda s, _: learner.update(s, batch), state, length=2)[0]

    keys = jax.random.split(jax.random.key(0), 2)
    together = jax.jit(jax.vmap(twice))(jax.vmap(learner.init)(keys))
    alone = learner.update(learner.update(learner.init(keys[1]), batch)[0], batch)[0]
    chex.assert_trees_all_close(jax.tree.map(lambda x: x[1], together), alone, atol=1e-5)


def test_a_fresh_state_can_be_donated():
    learner = make()
    update = jax.jit(learner.update, donate_argnums=0)
    assert update(learner.init(jax.random.key(0)), random_batch())[0].updates == 1


def test_each_head_can_have_its_own_reward():
    learner, batch = make(), random_batch()
    state, shift = started(learner), np.arange(K)
    shifted = learner.update(state, batch._replace(reward=batch.reward[:, None] + shift))[1]
    expected = learner.update(state, batch)[1].td_error + shift
    np.testing.assert_allclose(shifted.td_error, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("mask", np.ones(B)),
        ("reward", np.ones((B, 1))),
        ("discount", np.ones((B, K))),
        ("action", np.ones(B)),
        ("next_obs", np.ones((B, 2))),
    ],
)
def test_a_wrong_shape_or_type_is_named(field, value):
    learner = make()
    with pytest.raises(AssertionError, match=f"batch.{field} must"):
        learner.update(started(learner), random_batch()._replace(**{field: value}))


def test_heads_are_initialised_at_the_scale_of_one_network():
    wide = gymnasium.spaces.Box(-1, 1, (100,))
    kernel = make(wide, num_heads=20).init(jax.random.key(0)).params.heads.kernel
    assert kernel.std() == pytest.approx(0.1, rel=0.05)


def test_a_users_modules_and_rules_are_the_ones_used():
    learner = make(
        torso=nn.Sequential([nn.Dense(6), nn.tanh]),
        head=nn.Dense(A),
        loss=jnp.abs,
        target_rule=lambda online, target: jnp.full(K, 7.0),
        mask=lambda key, shape: jnp.full(shape, 3),
    )
    state, batch = learner.init(jax.random.key(0)), random_batch()
    batch = batch._replace(mask=learner.masks(jax.random.key(1), B))
    q = np.asarray(learner.q_values(state, batch.obs))[np.arange(B), :, batch.action]
    error = (batch.reward + GAMMA * batch.discount * 7)[:, None] - q
    assert learner.update(state, batch)[1].loss == pytest.approx(3 * abs(error).sum() / B, rel=1e-5)
    assert len(np.unique(q[0])) == K


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"head": nn.Dense(A + 1)}, "one value per action"),
        ({"torso": nn.BatchNorm(use_running_average=False)}, "mutable state"),
        ({"torso": "nature"}, "no image"),
    ],
)
def test_an_unusable_network_is_refused(settings, message):
    with pytest.raises(bdqn.BdqnError, match=message):
        make(**settings).init(jax.random.key(0))


@pytest.mark.parametrize("settings", [{}, {"optimizer": "adam", "input_rate": 1}])
@pytest.mark.parametrize("index", [False, True])
def test_max_grad_norm_shortens_the_whole_gradient(settings, index):
    space, batch = gymnasium.spaces.Discrete(FEATURES) if index else BOX, random_batch(index)

    def moved(**clip):
        learner = make(space, **settings, **clip)
        before = started(learner)
        after = learner.update(before, batch)[0].params
        return jax.tree.map(np.subtract, after, before.params)

    free, clipped, norm = moved(), moved(max_grad_norm=0.01), optax.tree.norm
    if settings:  # Adam undoes a common factor, but the first layer's steps show it.
        first = [(each.table, each.heads.kernel) for each in (free, clipped)]
        assert 0 < norm(first[1]) < 0.01 * norm(first[0])
    else:
        expected = jax.tree.map(lambda x: x * RATE * 0.01 / norm(free), free)
        chex.assert_trees_all_close(clipped, expected, atol=1e-6)


def test_a_guarded_optimiser_skips_a_step_that_is_not_finite():
    learner, batch = make(optimizer=optax.apply_if_finite(optax.adam(1e-3), 5)), random_batch()
    state = started(learner)
    new, metrics = learner.update(state, batch._replace(reward=np.full(B, np.nan)))
    assert np.isnan(metrics.loss)
    chex.assert_trees_all_equal(new.params, state.params)


@pytest.mark.parametrize(
    "rule",
    ["double", "plain", "optimistic", lambda online, target: target.mean(axis=1)],
)
def test_an_illegal_action_is_never_bootstrapped_from(rule):
    """Action 0 is illegal and has a huge value. Of one legal action, any rule gives the value."""
    learner, batch = make(target_rule=rule, prior_scale=1e-6, num_heads=1), random_batch()
    state = learner.init(jax.random.key(0))
    legal = np.eye(A, dtype=bool)[[1, 2, 3, 1, 2, 3]]
    legal[5] = False
    batch = batch._replace(mask=np.ones((B, 1)), next_action_mask=legal)
    rest = jax.tree.map(jnp.copy, state.params.heads.rest)
    rest["params"]["bias_1"] += np.array([1e3, 0, 0, 0], "f")
    params = state.params._replace(heads=state.params.heads._replace(rest=rest))
    state = state._replace(params=params, target=params)
    value = (np.asarray(learner.q_values(state, batch.next_obs))[:, 0] * legal).sum(axis=1)
    metrics = learner.update(state, batch)[1]
    target = (metrics.td_error + metrics.q_taken)[:, 0]
    np.testing.assert_allclose(target, batch.reward + GAMMA * batch.discount * value, atol=1e-3)


def test_a_learner_can_take_its_units_from_a_dataset():
    learner, obs, key = make(), random_batch().obs, jax.random.key(0)
    plain, scaled = (learner.q_values(learner.init(key, x), x) for x in (obs, 1e4 * obs - 7))
    np.testing.assert_allclose(plain, scaled, atol=1e-4)
