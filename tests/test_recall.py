"""What the networks are told of an episode, and the memory that a policy keeps for it."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.linen import Dense
from gymnasium.spaces import Box, Discrete, MultiDiscrete

import bdqn_jax as bdqn
from bdqn_jax.core.recall import AGES, THINGS

VIEW = MultiDiscrete(np.tile([3, 2], (1, 2, 1)))
"""Two places, whose things are numbered 2 * kind + state."""
AGENT = bdqn.make_agent(VIEW, Discrete(2), num_envs=1, buffer_size=16, n_step=1, frame_stack=2)


def view(first, second):
    return np.array([[[divmod(first, 2), divmod(second, 2)]]], np.int32)


def flags(frames, actions):
    """By plain sets, at the last frame of an episode so far."""
    tried = {action for frame, action in zip(frames, actions, strict=False) if frame == frames[-1]}
    seen = [{*np.ravel(frames[:n])} for n in range(len(frames) + 1)]
    age = 1 + sum(earlier == seen[-1] for earlier in seen[:-1])
    recent = {THINGS + n for n, most in enumerate(AGES) if age <= most}
    own = [*actions[-1:], *(2 + action for action in tried), *[4] * bool(tried)]
    return seen[-1] | recent | {THINGS + len(AGES) + n for n in own}


@hypothesis.settings(max_examples=15)
@hypothesis.given(st.integers(0, 2**32 - 1))
def test_replay_holds_what_each_episode_had_seen_and_done(seed):
    rng, state, expected = np.random.default_rng(seed), AGENT.init(jax.random.key(0)), []
    for length in rng.integers(1, 6, 3):
        frames = [tuple(rng.choice([0, 3, 5], 2)) for _ in range(length + 1)]
        actions = rng.integers(2, size=length).tolist()
        for t, action in enumerate(actions):
            step = view(*frames[t]), [action], [0.0], view(*frames[t + 1]), False, t == length - 1
            state = AGENT.observe(state, bdqn.Transition(*step))
            expected.append([flags(frames[: n + 1], actions[:n]) for n in (t, t + 1)])
    stored = np.asarray(AGENT.transitions(state).recalled)
    assert [[{*np.flatnonzero(each)} for each in pair] for pair in stored] == expected


def test_a_thing_that_is_new_to_the_episode_multiplies_novelty():
    def novelty(*shown):
        step = bdqn.Transition(view(0, 1), [0], [0.0], view(*shown), False, False)
        state = AGENT.observe(AGENT.init(jax.random.key(0)), step)
        return state.replay.storage.records.visit.novelty[0]

    assert [novelty(1, 2) / novelty(1, 0), novelty(3, 2) / novelty(1, 0)] == pytest.approx([31, 61])


class Sign(bdqn.JaxEnv):
    """A sign at the start says which action will pay, three blank views later."""

    observation_space, action_space = VIEW, Discrete(2)

    def reset(self, key, layout):
        side = jax.random.randint(key, (), 0, 2)
        return (side, 0), jnp.zeros((1, 2, 2), int).at[0, 0, 0].set(1 + side)

    def step(self, key, state, action, layout):
        side, time = state
        obs = jnp.zeros((1, 2, 2), int).at[0, 1, 1].set(time == 2)
        return (side, time + 1), obs, (time == 3) & (action == side), time == 3, False


def test_a_cue_is_remembered_in_evaluation_and_by_a_saved_policy(tmp_path):
    run = bdqn.train(Sign(), total_timesteps=3_000, repeat_penalty=0, eval_every=0, progress=False)
    assert bdqn.evaluate(run, episodes=40)["mean_return"] == 1
    run.policy().save(tmp_path / "policy.npz")
    policy = bdqn.load_policy(tmp_path / "policy.npz")
    with pytest.raises(bdqn.BdqnError, match="new_memory"):
        policy.predict(view(2, 0))
    with pytest.raises(bdqn.BdqnError, match="new_memory"):
        policy.predict(view(2, 0), memory=policy.new_memory()._replace(ages=None))
    memory = policy.new_memory(2)
    for pair in [(2, 0), (4, 0)], [(0, 0)] * 2, [(0, 0)] * 2, [(0, 1)] * 2:
        actions, memory = policy.predict(np.concatenate([view(*x) for x in pair]), memory=memory)
    assert actions.tolist() == [0, 1]


def test_recall_is_refused_where_it_has_no_effect_and_leaves_a_users_network_alone():
    with pytest.raises(bdqn.BdqnError, match="grid of categories"):
        bdqn.make_agent(Box(0, 1, (3,)), Discrete(2), recall=True)
    agent = bdqn.make_agent(VIEW, Discrete(2), torso=Dense(4))
    params = jax.eval_shape(agent.init, jax.random.key(0)).learner.params
    assert params.torso["params"]["kernel"].shape == (10, 4)
