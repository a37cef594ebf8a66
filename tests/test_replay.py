import functools

import envpool
import gymnasium
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bdqn_jax as bdqn
from bdqn_jax.replay import Replay, samplers, sum_tree
from bdqn_jax.replay.storage import Storage
from bdqn_jax.spaces import Spaces
from bdqn_jax.spaces.actions import Actions
from bdqn_jax.spaces.observations import Field
from bdqn_jax.types import Metrics, Transition
from tests.tasks import loop_of, opened

GAMMA = 0.5


KEY, SPACES = jax.random.PRNGKey(0), Spaces(Field((), "int32"), Actions((99,), (0,)))


@functools.cache
def jitted(lanes, length, stack, n_step, spare_bytes):
    storage = Storage(SPACES, lanes, lanes * length, 1, stack, n_step, GAMMA, False, spare_bytes)
    replay = Replay(storage, samplers.Prioritized(), 1)

    def gather(state, age, lane):
        ids = storage.ids(state.storage, age, lane)
        return ids, storage.gather(state.storage, ids)[:6]

    return (
        replay.init(KEY, replay.storage),
        jax.jit(replay.add),
        jax.jit(replay.truncate),
        jax.jit(gather),
    )


def filled(sampler, ticks, lanes, size):
    """A replay in which each transition's action is its rank from the oldest."""
    replay, no = Replay(Storage(SPACES, lanes, 2_000, 1), sampler, size), np.zeros(lanes, bool)

    def add(state, action):
        step = Transition(action, action, no * np.float32(0), action, no, no)
        return replay.add(state, step, np.ones((lanes, 1), "f")), None

    actions = np.arange(ticks * lanes, dtype=np.int32).reshape(ticks, lanes)
    return replay, jax.lax.scan(add, replay.init(KEY, replay.storage), actions)[0]


class Naive:
    """Whole stacks in lists. Every frame is a different number."""

    def __init__(self, lanes, stack):
        self.stack, self.frames, self.lanes = stack, 0, [[] for _ in range(lanes)]
        self.current = [None] * lanes

    def fresh(self):
        self.frames += len(self.lanes)
        return np.arange(self.frames - len(self.lanes), self.frames, dtype=np.int32)

    def restart(self, first):
        self.current = [[frame] * self.stack for frame in first]
        for lane in self.lanes:
            if lane:
                lane[-1]["ended"] = True

    def add(self, step):
        first, terminal = self.fresh(), step.terminated | step.life_lost
        for e, lane in enumerate(self.lanes):
            after = [*self.current[e][1:], step.next_obs[e]]
            own = {"reward": step.reward[e], "terminal": terminal[e], "ended": step.ended[e]}
            lane.append(own | {"obs": self.current[e], "next": after, "action": step.action[e]})
            self.current[e] = [first[e]] * self.stack if step.ended[e] else after

    def transition(self, lane, age, n_step):
        window = self.lanes[lane][-1 - age :][:n_step]
        cut = next((i for i, t in enumerate(window) if t["ended"] or t["terminal"]), n_step)
        window = window[: cut + 1]
        reward = sum(GAMMA**i * t["reward"] for i, t in enumerate(window))
        discount = 0 if window[-1]["terminal"] else GAMMA ** (len(window) - 1)
        first = window[0]
        return [
            *first["obs"],
            first["action"],
            reward,
            discount,
            *window[-1]["next"],
            first["action"],
        ]


SHAPES = [(1, 5, 1, 1, 2**20), (3, 6, 3, 4, 2**20), (2, 30, 2, 3, 0), (1, 40, 4, 2, 0)]


@settings(max_examples=60)
@given(
    shape=st.sampled_from(SHAPES),
    seed=st.integers(0, 10**6),
    end_chance=st.sampled_from([0, 0.1, 0.5, 1]),
    restart_chance=st.sampled_from([0, 0.1, 0.6]),
)
def test_replay_equals_a_naive_store(shape, seed, end_chance, restart_chance):
    lanes, length, stack, n_step, spare_bytes = shape
    (state, add, truncate, gather), rng = jitted(*shape), np.random.default_rng(seed)
    naive = Naive(lanes, stack)
    naive.restart(naive.fresh())
    ages, lane_ids = np.divmod(np.arange(length * lanes), lanes)
    for tick in range(1, 3 * length):
        while rng.random() < restart_chance:
            naive.restart(naive.fresh())
            state = truncate(state, np.ones(lanes, bool))
        ended, terminal = rng.random(lanes) < end_chance, rng.random(lanes) < 0.2
        action, reward = rng.integers(99, size=(2, lanes), dtype=np.int32)
        step = Transition(
            *(np.array(naive.current)[:, -1], action, reward.astype("f"), naive.fresh()),
            *(ended & terminal, ended & ~terminal),
            life_lost=terminal & ~ended,
        )
        naive.add(step)
        state = add(state, step, action[:, None].astype("f"))

        size = int(state.storage.ticks)
        assert size >= 1
        if spare_bytes or not (end_chance or restart_chance):
            assert size == min(tick, length)
        ids, batch = gather(state, ages, lane_ids)
        expected = [naive.transition(e, age, n_step) for age in range(size) for e in range(lanes)]
        np.testing.assert_array_equal(np.column_stack(batch)[: size * lanes], expected)
        assert {*np.flatnonzero(state.sampler["tree"][: length * lanes])} == {
            *ids.tolist()[: size * lanes]
        }


def test_sampling_is_uniform_over_what_is_stored():
    replay, state = filled(samplers.Sampler(), 4, 3, 4_000)
    counts = np.bincount(jax.jit(replay.sample)(state, KEY, 0.0).batch.action)
    np.testing.assert_allclose(counts, np.full(12, 4_000 / 12), rtol=0.2)


def test_the_recent_part_of_a_batch_falls_off_with_age():
    replay, state = filled(samplers.Recent(0.5), 1_008, 1, 40_000)
    ages = 1_007 - jax.jit(replay.sample)(state, KEY, 0.0).batch.action
    edges = np.array([0, 16, 48, 112, 240, 496, 1_008])  # 16 + age doubles from each to the next.
    expected = (1 / 6 + np.diff(edges) / 1_008) / 2
    np.testing.assert_allclose(np.histogram(ages, edges)[0] / 40_000, expected, atol=0.006)


@pytest.mark.parametrize(("step", "beta"), [(0, 0.4), (50, 0.7), (999, 1)])
def test_prioritised_replay_follows_its_definition(step, beta):
    """Schaul et al.: P = p^alpha / sum, w = (N P)^-beta / max w, and new ones get the top p."""
    replay, state = filled(samplers.Prioritized(0.5, 0.4, 100), 2, 2, 20_000)
    errors = np.array([[1, -1], [-4, 4], [16, 2], [0.25, 0.25]], "f")
    state = replay.update(state, np.arange(4), Metrics(0, errors, None, {}))
    no, new = np.zeros(2, bool), np.array([4, 5], np.int32)
    state = replay.add(
        state, Transition(new, new, no * np.float32(0), new, no, no), np.ones((2, 1), "f")
    )
    batch = jax.jit(replay.sample)(state, KEY, np.float32(step)).batch
    chances = np.array([1, 2, 3, 0.5, 3, 3]) / 12.5
    np.testing.assert_allclose(np.bincount(batch.action) / 20_000, chances, atol=1e-3)
    weights = (6 * chances) ** -beta
    np.testing.assert_allclose(batch.mask[:, 0], (weights / weights.max())[batch.action], rtol=1e-4)


@settings(max_examples=30)
@given(size=st.sampled_from([1, 16, 17, 5_000]), seed=st.integers(0, 999))
def test_the_sum_tree_equals_a_running_sum(size, seed):
    rng, tree, values = np.random.default_rng(seed), sum_tree.init(size), np.zeros(size)
    for _ in range(3):
        ids = rng.integers(size, size=40)
        values[ids] = rng.integers(4, size=size)[ids] + (ids == ids[0])
        tree = jax.jit(sum_tree.write)(tree, ids, values[ids].astype("f"))
    shares = np.r_[0, (rng.integers(values.sum(), size=20) + 0.5) / values.sum(), 1].astype("f")
    expected = np.searchsorted(
        np.cumsum(values), np.clip(shares * values.sum(), 0.1, values.sum() - 0.1)
    )
    np.testing.assert_array_equal(jax.jit(sum_tree.find)(tree, shares)[0], expected)
    assert len(tree) <= 1.1 * size + 48


@pytest.mark.parametrize("game", ["Pong-v5", "Breakout-v5"])
def test_stacks_in_acting_and_in_replay_equal_envpools_own_across_resets_and_wrap_around(game):
    frames, actions = gymnasium.spaces.Box(0, 255, (84, 84), np.uint8), gymnasium.spaces.Discrete(4)
    sizes = {"num_envs": 2, "buffer_size": 40, "num_heads": 1, "hidden_sizes": 1}
    agent = bdqn.make_agent(
        frames, actions, algorithm="random", frame_stack=4, torso="small", **sizes
    )
    state, history = agent.init(KEY), []
    with opened(game, 2, max_episode_steps=70) as envs:
        oracle = envpool.make_gymnasium(game, num_envs=2, seed=envs._seeds, max_episode_steps=70)
        seen = oracle.reset()[0]
        for _ in range(160):
            present = envs.present
            state, action = agent.act(state, present.obs)
            np.testing.assert_array_equal(state.acting.frames, seen)
            step, after = envs.step(np.array(action)), oracle.step(np.array(action))[0]
            history.append((seen, after))
            seen = after.copy()
            if step.ended.any():
                seen[step.ended] = oracle.reset(step.ended.nonzero()[0].astype(np.int32))[0]
            state = agent.observe(state, step.transition(present, action))
            if len(history) % 20 == 0:
                batch = agent.transitions(state)
                expected = np.concatenate(history[-20:], axis=1)
                np.testing.assert_array_equal((batch.obs, batch.next_obs), expected)


def test_a_million_atari_steps_take_little_more_than_their_frames():
    shapes = loop_of("Pong-v5", preset="atari-paper").shapes.agent.replay
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes)) < 7.4e9


def observed(rewards, **settings):
    """What replay holds after some ticks of these rewards."""
    space, lanes = gymnasium.spaces.Discrete(2), np.shape(rewards)[1]
    settings |= {"algorithm": "bootstrapped"}
    agent = bdqn.make_agent(space, space, num_envs=lanes, buffer_size=2 * lanes, **settings)
    state, zeros = agent.init(KEY), np.zeros(lanes, int)
    for reward in rewards:
        state = agent.observe(state, Transition(zeros, zeros, reward, zeros, False, False))
    return agent.transitions(state)


def test_each_head_keeps_its_own_noisy_copy_of_a_reward():
    noise = {"num_heads": 4, "gamma": GAMMA, "reward_noise": 0.2, "relative_noise": 0.5}
    rewards = np.array([[0, -2, 0.1], [4, 0, 1]])
    copies = observed(rewards, **noise).reward
    np.testing.assert_allclose(copies.mean(axis=1), rewards.ravel(), atol=1e-5)
    np.testing.assert_allclose(copies.std(axis=1), 0.2 + 0.5 * abs(rewards.ravel()), rtol=1e-3)
    both = observed(rewards, n_step=2, **noise).reward[:3]
    np.testing.assert_allclose(both, copies[:3] + GAMMA * copies[3:], atol=1e-6)


@pytest.mark.parametrize(
    ("mask", "variance"),
    [("bernoulli", 0.25), ("double-or-nothing", 1), ("poisson", 1), ("exponential", 1)],
)
def test_stored_masks_have_their_distribution_and_are_independent_of_the_noise(mask, variance):
    batch = observed(np.zeros((1, 2_000)), mask=mask, reward_noise=1)
    assert batch.mask.var() == pytest.approx(variance, rel=0.06)
    assert abs(np.corrcoef(batch.mask.ravel(), batch.reward.ravel())[0, 1]) < 0.03
