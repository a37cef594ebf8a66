import contextlib
import functools

import envpool
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bdqn_jax import Config, presets
from bdqn_jax.agent import Agent
from bdqn_jax.envs import registry
from bdqn_jax.replay import Replay
from bdqn_jax.sharding.placement import Placement
from bdqn_jax.spaces import Field
from bdqn_jax.types import Parts, Step

pytestmark = pytest.mark.core
GAMMA = 0.5


@functools.cache
def jitted(lanes, length, stack, n_step, spare_bytes):
    config = Config(
        num_envs=lanes,
        buffer_size=lanes * length,
        frame_stack=stack,
        n_step=n_step,
        gamma=GAMMA,
        num_heads=1,
        batch_size=4_000,
    )
    replay = Replay(Field((), "int32"), config, spare_bytes)
    names = ("init", "add", "restart", "gather", "observation", "sample")
    return replay, {name: jax.jit(getattr(replay, name)) for name in names}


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

    def add(self, action, step):
        for e, lane in enumerate(self.lanes):
            after = [*self.current[e][1:], step.obs[e]]
            own = {name: getattr(step, name)[e] for name in ("reward", "terminal", "ended")}
            lane.append(own | {"obs": self.current[e], "next": after, "action": action[e]})
            self.current[e] = [step.first_obs[e]] * self.stack if step.ended[e] else after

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
    call, naive, rng = jitted(*shape)[1], Naive(lanes, stack), np.random.default_rng(seed)
    naive.restart(first := naive.fresh())
    state = call["init"](first)
    ages, lane_ids = np.divmod(np.arange(length * lanes), lanes)
    for tick in range(1, 3 * length):
        while rng.random() < restart_chance:
            naive.restart(first := naive.fresh())
            state = call["restart"](state, first)
        ended, terminal = rng.random(lanes) < end_chance, rng.random(lanes) < 0.2
        step = Step(
            naive.fresh(), rng.integers(9, size=lanes).astype("f"), terminal, ended, naive.fresh()
        )
        action = rng.integers(99, size=lanes, dtype=np.int32)
        naive.add(action, step)
        state = call["add"](state, action, step, action[:, None].astype("f"))

        assert np.reshape(call["observation"](state), (lanes, -1)).tolist() == naive.current
        size = int(state.size)
        assert size >= 1
        if not restart_chance and (spare_bytes or not end_chance):
            assert size == min(tick, length)
        found = np.column_stack(call["gather"](state, age=ages, lane=lane_ids))[: size * lanes]
        expected = [naive.transition(e, age, n_step) for age in range(size) for e in range(lanes)]
        np.testing.assert_array_equal(found, expected)


def test_sampling_is_uniform_over_what_is_stored():
    call, no = jitted(*SHAPES[1])[1], np.zeros(3, bool)
    state = call["init"](np.zeros(3, np.int32))
    for action in np.arange(12, dtype=np.int32).reshape(4, 3):
        state = call["add"](
            state, action, Step(action, no * np.float32(0), no, no, action), np.ones((3, 1))
        )
    counts = np.bincount(call["sample"](state, jax.random.key(0)).action)
    np.testing.assert_allclose(counts, np.full(12, 4_000 / 12), rtol=0.2)


@pytest.mark.parametrize("game", ["Pong-v5", "Breakout-v5"])
def test_stacks_equal_envpools_own_across_resets_and_wrap_around(game):
    source = registry.find(
        game, {"num_envs": 2, "buffer_size": 40, "n_step": 1, "max_episode_steps": 70}
    )
    replay, rng = Replay(source.space, source.config), np.random.default_rng(0)
    add, gather = jax.jit(replay.add), jax.jit(replay.gather)
    with contextlib.closing(source.open(2, [0])) as envs:
        oracle = envpool.make_gymnasium(game, num_envs=2, seed=envs._seeds, max_episode_steps=70)
        state, seen, history = replay.init(envs.reset()), oracle.reset()[0], []
        for _ in range(160):
            action = rng.integers(4, size=2, dtype=np.int32)
            step, after = envs.step(action), oracle.step(action)[0]
            history.append((seen, after))
            seen = after.copy()
            if step.ended.any():
                seen[step.ended] = oracle.reset(step.ended.nonzero()[0].astype(np.int32))[0]
            state = add(state, action, step, np.ones((2, 10), "f"))
            age = rng.integers(state.size)
            batch = gather(state, age=np.full(2, age), lane=np.arange(2))
            np.testing.assert_array_equal((batch.obs, batch.next_obs), history[-1 - age])


def test_a_million_atari_steps_take_little_more_than_their_frames():
    replay = Replay(Field((84, 84), "uint8"), presets.resolve({"preset": "atari-paper"}))
    shapes = jax.eval_shape(replay.init, np.zeros((8, 84, 84), np.uint8))
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes)) < 7.4e9


def test_the_recent_part_of_a_batch_falls_off_with_age():
    replay = Replay(Field((), "int32"), Config(num_envs=1, batch_size=40_000, recent_fraction=0.5))
    state = replay.init(np.zeros(1, np.int32))
    ages = state.transitions._replace(action=1_007 - np.arange(100_000))
    state = state._replace(transitions=jax.device_put(ages), cursor=1_008, size=1_008)
    drawn = jax.jit(replay.sample)(state, jax.random.key(0)).action
    edges = np.array([0, 16, 48, 112, 240, 496, 1_008])  # 16 + age doubles from each to the next.
    expected = (1 / 6 + np.diff(edges) / 1_008) / 2
    np.testing.assert_allclose(np.histogram(drawn, edges)[0] / 40_000, expected, atol=0.006)


def test_each_head_keeps_its_own_noisy_copy_of_a_reward():
    noise = {"reward_noise": 0.2, "relative_noise": 0.5}
    config = Config(num_envs=3, num_heads=4, n_step=2, gamma=GAMMA, **noise)
    agent = Agent(Field((), "float32"), range(2), config, Parts(), Placement())
    key, obs, no = jax.random.key(0), np.zeros(3, "f"), np.zeros(3, bool)
    actor = agent.init_actor(key, obs, agent.learner.init(key).weights)
    latest = []
    for reward in np.array([[0, -2, 0.1], [4, 0, 1]], "f"):
        actor = jax.jit(agent.observe)(actor, Step(obs, reward, no, no, obs))
        copies = agent.replay.gather(actor.replay, age=np.zeros(3, int), lane=np.arange(3)).reward
        np.testing.assert_allclose(copies.mean(axis=1), reward, atol=1e-5)
        np.testing.assert_allclose(copies.std(axis=1), 0.2 + 0.5 * abs(reward), rtol=1e-3)
        latest.append(copies)
    both = agent.replay.gather(actor.replay, age=np.ones(3, int), lane=np.arange(3)).reward
    np.testing.assert_allclose(both, latest[0] + GAMMA * latest[1], atol=1e-6)
