"""The default agent's parts against plain oracles, and what it finds with no settings."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse.csgraph
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from hypothesis import given, settings
from hypothesis import strategies as st

import bdqn_jax as bdqn
from bdqn_jax.core import planner
from bdqn_jax.core.cells import NO_CELL, Cells
from bdqn_jax.core.elements import Elements
from bdqn_jax.core.memory import Memory
from bdqn_jax.networks.encoding import Encoder
from bdqn_jax.spaces import observations
from experiments.untuned.tasks import Safe, Sea
from tests.tasks import HostTabular, JaxTabular, Tabular, assert_same_weights, found

SMALL = {"progress": False, "torso_sizes": 16, "num_heads": 3, "batch_size": 32, "num_envs": 4}
SMALL |= {"buffer_size": 4_000, "steps_per_update": 2, "eval_every": 0}


def cells_of(space, exact=256):
    return Cells(Encoder(observations.describe(space)), exact)


def walker(cells):
    """From frames [T + 1, E, ...] to the cells' state, their visits, and each step's cells."""

    def step(carry, pair):
        first = jnp.full(len(pair[0]), ~carry[1].any())
        *carry, found = cells.add(carry[0], {}, carry[1], *pair, first)
        return carry, found

    start = [cells.init(), jnp.zeros(cells.sizes.sum())]
    return jax.jit(lambda frames: jax.lax.scan(step, start, (frames[:-1], frames[1:])))


WALK_INDICES = walker(cells_of(Discrete(10**6), exact=2**16))


@settings(max_examples=30)
@given(st.lists(st.integers(0, 63).map(lambda n: n**3), min_size=60, max_size=60))
def test_exact_cells_are_numbered_and_counted_as_a_dictionary_would(values):
    """No two of these share a slot. Of two new frames that did, one would wait a visit."""
    frames = np.reshape(values, (-1, 4))
    (state, visits), cells = WALK_INDICES(frames)
    counts = collections.Counter(values)
    numbers = np.vectorize({value: n for n, value in enumerate(counts)}.get)
    np.testing.assert_array_equal(cells[:, 0, :, 0], numbers(frames[:-1]))
    np.testing.assert_array_equal(cells[:, 1, :, 0], numbers(frames[1:]))
    assert visits[: state.counts[0]].tolist() == list(counts.values())


def test_a_full_level_keeps_its_cells_and_adds_none():
    cells = cells_of(Discrete(1_000))
    (state, _), added = walker(cells)(np.arange(400).reshape(-1, 2))
    assert state.counts.tolist() == [256] and (added[-50:] == NO_CELL).all()
    assert cells.find(state, {}, jnp.array([3, 399]))[:, 0].tolist() == [3, NO_CELL]


@pytest.mark.parametrize(("unit", "offset", "noise_inputs"), [(1, 0, 0), (1e-4, 3, 0), (1e6, 0, 3)])
def test_noisy_sightings_of_a_place_share_a_cell_in_any_units(unit, offset, noise_inputs):
    rng, places = np.random.default_rng(0), [np.full((4, 2), 5)]
    for move in np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])[rng.integers(4, size=(1_500, 4))]:
        places.append(np.clip(places[-1] + move, 0, 9))

    def seen(places):
        blurred = (places + 0.05 * rng.normal(size=places.shape)) * [unit, 7] + offset
        noise = rng.normal(size=(*places.shape[:-1], noise_inputs))
        return np.concatenate([blurred, noise], axis=-1, dtype=np.float32)

    cells = cells_of(Box(-np.inf, np.inf, (2 + noise_inputs,)))
    (state, _), _ = walker(cells)(seen(np.array(places)))
    every = np.argwhere(np.ones((10, 10)))
    first, again = (np.array(cells.find(state, {}, seen(every))[:, 1]) for _ in range(2))
    assert len({*first} - {NO_CELL}) == 100 and (first == again).mean() > 0.85


PLANNER = planner.Planner(cells_of(Discrete(40)), num_actions=2)


@jax.jit
def told(state, cells, actions, next_cells, terminated=False, legal=None):
    flags = jnp.zeros(len(cells), bool)
    step = bdqn.Transition(None, actions, None, None, flags | terminated, flags, legal, legal)
    return PLANNER.observe(state, step, cells[:, None], next_cells[:, None], ~flags[:, None])


@functools.partial(jax.jit, static_argnums=1)
def swept(state, sweep=PLANNER.latest_first):
    def once(_, own):
        return own._replace(distance=sweep(own, jnp.array([40])))

    state = state._replace(predicted=jnp.full(1, 9.0), tested=jnp.full(1, 9.0))
    return jax.lax.fori_loop(0, 300, once, state)


@pytest.mark.parametrize("sweep", [PLANNER.latest_first, PLANNER.all_at_once])
@pytest.mark.parametrize("seed", range(3))
def test_the_planners_distances_are_shortest_paths_to_an_untried_action(seed, sweep):
    rng = np.random.default_rng(seed)
    cells, actions = np.divmod(rng.permutation(80), 2)
    next_cells, graph = rng.integers(40, size=78), np.zeros((40, 40))
    graph[cells[2:], next_cells] = 1
    steps = scipy.sparse.csgraph.shortest_path(graph)[:, cells[:2]].min(axis=1)
    state = swept(told(PLANNER.init(), cells[2:], actions[2:], next_cells), sweep)
    expected = np.minimum(steps, planner.DETOUR * np.log(2))
    np.testing.assert_allclose(state.distance[:40], expected, rtol=1e-5)


def test_a_successor_outlasts_a_slip_but_not_a_change():
    state, found = PLANNER.init(), []
    for reached in [5, 5, 5, 6, 0, 5, 6, 6, 6]:  # Staying in cell 0 is no vote.
        state = told(state, *np.array([[0], [1], [reached]]))
        found.append(int(state.successor[0, 1]))
    assert found == [5] * 8 + [6] and state.tries[0].tolist() == [0, 9]


def test_no_plan_leads_past_an_end_or_to_an_illegal_action():
    legal = np.array([[True, False]] * 2)
    ended = told(PLANNER.init(), *np.array([[0, 1], [0, 0], [1, 2]]), np.array([0, 1], bool), legal)
    np.testing.assert_allclose(swept(ended).distance[:3], planner.DETOUR * np.log([2, 2, 1]))


def test_rarity_and_doubt_on_hand_worked_values():
    elements = Elements(observations.describe(MultiDiscrete([2, 3])), num_actions=2)
    frames = np.array([[0, 0], [0, 0], [0, 0], [0, 2]])
    state, rarity = elements.observe(elements.init(), frames, np.array([0, 0, 0, 1]), frames, 4)
    np.testing.assert_allclose(rarity**2, [7 / 9] * 3 + [5 / 3], rtol=1e-5)
    doubt = elements.doubt(state, np.array([[0, 2]]))
    np.testing.assert_allclose(doubt**2, [[1 / 4 + 1, 1 / 2 + 1 / 2]], rtol=1e-5)


def test_a_memory_counts_repeats_within_an_episode():
    memory = Memory.empty(2)
    for frame, action in [(7, 0), (9, 2), (7, 2), (7, 2)]:
        memory = memory.after(jnp.full(2, frame, jnp.uint32), jnp.full(2, action))
    repeats = memory.cleared(jnp.array([False, True])).repeats(jnp.full(2, 7, jnp.uint32), 3)
    assert repeats.tolist() == [[1, 0, 2], [0, 0, 0]]


class Knocks(bdqn.JaxEnv):
    """One view, in which only the actions 0 and then 1 pay. No greedy policy can do that."""

    observation_space, action_space = MultiDiscrete(np.full((2, 2, 2), 2)), Discrete(2)

    def reset(self, key, layout):
        return (1, 0), np.zeros((2, 2, 2), np.int32)

    def step(self, key, state, action, layout):
        opens = (state[0] == 0) & (action == 1)
        return (action, state[1] + 1), self.reset(key, layout)[1], opens, opens, state[1] == 29


def test_a_policy_with_memory_leaves_a_circle_and_refuses_a_call_without_it(tmp_path):
    run = bdqn.train(Knocks(), total_timesteps=600, **SMALL)
    run.policy().save(tmp_path / "policy.npz")
    policy, obs = bdqn.load_policy(tmp_path / "policy.npz"), np.zeros((2, 2, 2), np.int32)
    with pytest.raises(bdqn.BdqnError, match="new_memory"):
        policy.predict(obs)
    with pytest.raises(bdqn.BdqnError, match=r"new_memory\(3\)"):
        policy.predict(np.stack([obs] * 3), memory=policy.new_memory())
    memory, actions = policy.new_memory(), []
    while actions[-2:] != [0, 1] and len(actions) < 30:
        action, memory = policy.predict(obs, memory=memory)
        actions.append(action)
    played = bdqn.evaluate(run, episodes=1)["seeds"][0]["policies"]["vote"]
    assert (played["mean_return"], played["mean_length"]) == (1, len(actions))


def test_a_window_closes_before_an_action_that_explored():
    agent = bdqn.make_agent(Discrete(9), Discrete(2), num_envs=1, buffer_size=9, gamma=0.5)
    state = agent.init(jax.random.key(0))
    for n in range(5):
        state = state._replace(acting=state.acting._replace(off_policy=jnp.array([n == 2])))
        state = agent.observe(state, bdqn.Transition([n], [0], [8.0], [n + 1], False, False))
    batch = agent.transitions(state)
    assert batch.next_obs.tolist() == [2, 2, 5, 5, 5]
    assert batch.reward.tolist() == [12, 8, 14, 12, 8]


@pytest.mark.parametrize("env", [JaxTabular(), HostTabular])
def test_values_are_those_of_dynamic_programming_in_the_rewards_unit(env):
    run = bdqn.train(env, total_timesteps=3_000, gamma=0.8, n_step=1, **SMALL)
    q = run.policy().q_values(np.arange(3)).mean(axis=1)
    np.testing.assert_allclose(q, Tabular.optimal_q(0.8), atol=0.02)


def test_the_rewards_unit_changes_no_action_and_a_run_resumes_exactly(tmp_path):
    def sea(unit):
        return Sea("noisy-coordinates", unit, size=10)

    whole = bdqn.train(sea(1), total_timesteps=3_000, **SMALL)
    tiny = bdqn.train(sea(2**-12), total_timesteps=3_000, **SMALL)
    np.testing.assert_array_equal(whole.returns(), tiny.returns() * 2**12)
    assert bdqn.evaluate(tiny)["mean_return"] > sea(2**-12).good
    assert {-3, -2, 0} <= {*whole.episodes["head"]}

    own = whole.summary["seeds"][0]
    assert own["first_reward_at"] == whole.episodes["step"][whole.returns() > 0.5][0]
    assert 55 <= own["exploration"]["cells"] < 200 and own["exploration"]["new_share"] < 0.1

    bdqn.train(sea(1), total_timesteps=1_500, run_dir=tmp_path, log_every=30, **SMALL)
    resumed = bdqn.resume(tmp_path, total_timesteps=3_000, env=sea(1), progress=False)
    assert_same_weights(whole.policy(), resumed.policy())
    assert resumed.summary["seeds"][0]["first_reward_at"] == own["first_reward_at"]


def test_with_no_settings_a_distracting_reward_is_passed_over():
    run = bdqn.train(Safe(), total_timesteps=10_000, progress=False)
    assert run.evaluations["return"][-1] == 5_000


def test_the_papers_agent_has_priors_and_none_of_the_additions():
    config = found("DeepSea-5", algorithm="bootstrapped")[1].config
    assert config.prior_scale and not (config.explorer or config.normalize_rewards)
    assert not found("MiniGrid-Empty-5x5-v0", algorithm="bootstrapped")[1].config.repeat_penalty
    with pytest.raises(bdqn.BdqnError, match="Use make_agent"):
        bdqn.make_learner(Discrete(2), Discrete(2), algorithm="explorer")


@pytest.mark.parametrize("is_random", [False, True])
def test_returns_take_one_step_among_familiar_states_only_if_those_follow_at_random(is_random):
    settings = {"num_envs": 1, "buffer_size": 800, "torso_sizes": 4, "gamma": 0.5}
    agent = bdqn.make_agent(Discrete(5), Discrete(1), **settings)
    states = np.random.default_rng(0).integers(5, size=801) if is_random else np.arange(801) % 5
    ends = np.arange(800) % 20 == 19
    steps = bdqn.Transition(states[:-1], np.zeros(800, int), 1.0, states[1:], False, ends)
    ticks = jax.tree.map(lambda x: np.broadcast_to(x, 800)[:, None], steps)
    start = agent.init(jax.random.key(0))
    state, _ = jax.lax.scan(lambda own, step: (agent.observe(own, step), None), start, ticks)
    discounts = agent.transitions(state).discount[np.array([10, 790])]
    assert discounts.tolist() == [0.5**4, 1 if is_random else 0.5**4]


def test_no_return_follows_a_logged_action_which_the_heads_did_not_choose():
    agent = bdqn.make_agent(Discrete(9), Discrete(2), num_envs=1, buffer_size=16, torso_sizes=4)
    steps = bdqn.Transition(np.arange(8), np.ones(8, int), np.arange(8), np.arange(1, 9), 0, 0)
    batch = agent.transitions(agent.fill(agent.init(jax.random.key(0)), steps))
    assert agent.config.n_step > 1
    np.testing.assert_array_equal([batch.reward, batch.next_obs], [steps.reward, steps.next_obs])


def test_predict_refuses_values_that_are_not_finite_even_for_an_illegal_action():
    agent = bdqn.make_agent(Discrete(9), Discrete(2), num_envs=1, buffer_size=16, torso_sizes=4)
    state = agent.observe(agent.init(jax.random.key(0)), bdqn.Transition([0], [0], 0, [1], 0, 0))
    policy = agent.policy(state)
    policy.weights.params.cell_values[:, 1] = np.nan
    with pytest.raises(bdqn.BdqnError, match="not finite"):
        policy.predict(0, action_mask=[1, 0])
