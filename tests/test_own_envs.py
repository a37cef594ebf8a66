"""Environments as users write them: what is built, for how long it runs, and what is refused."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import bdqn_jax as bdqn
from tests.tasks import Cue, HostTabular, JaxTabular, found, opened, train


def test_every_copy_gets_exactly_the_arguments_that_were_passed(tmp_path):
    arguments, got = {"goal": (0, 4), "map": {1: [2, (3,)]}, "seed": None}, []

    class Own(Cue):
        def __init__(self, **given):
            super().__init__()
            got.append(repr(sorted(given.items())))
            given["map"][1].clear()

    train(Own, env_args=arguments, total_timesteps=20, run_dir=tmp_path)
    bdqn.evaluate(tmp_path, env=Own, episodes=1)
    bdqn.resume(tmp_path, env=Own, total_timesteps=40, progress=False)
    assert set(got) == {repr(sorted(arguments.items()))}


def test_a_jax_env_may_set_its_spaces_from_its_arguments(tmp_path):
    class Dice(bdqn.JaxEnv):
        def __init__(self, sides):
            self.observation_space = self.action_space = Discrete(sides)

        def reset(self, key, layout):
            return jax.random.key(0), 0

        def step(self, key, state, action, layout):
            return state, 1, action, True, False

    run = train(Dice, env_args={"sides": 5}, total_timesteps=20, run_dir=tmp_path)
    assert run.policy().q_values(0).shape == (
        3,
        5,
    )


def test_normalising_wrappers_keep_their_statistics(tmp_path):
    made = []

    def env(level=300):
        plain = Cue(Box(0, 999, (1,)), lambda bit, rng: [level + 20 * bit])
        made.append(gymnasium.wrappers.NormalizeObservation(plain))
        return gymnasium.wrappers.NormalizeReward(made[-1])

    saved = train(env, run_dir=tmp_path, total_timesteps=200).policy().layout[3:]
    assert saved[0] == pytest.approx(310, abs=2) and saved[2] == pytest.approx(402, abs=0.1)
    bdqn.evaluate(tmp_path, env=lambda: env(0), episodes=50)
    assert (made[-1].obs_rms.mean, made[-1].obs_rms.count) == (saved[0], saved[2])
    longer = bdqn.resume(tmp_path, env=env, total_timesteps=400, progress=False)
    assert longer.policy().layout[5] == pytest.approx(804, abs=0.1)
    with pytest.raises(bdqn.BdqnError, match="normalising wrappers differ"):
        bdqn.evaluate(tmp_path, env=Cue)


def test_a_simulator_that_allows_one_copy_trains_evaluates_and_resumes_by_default(tmp_path):
    class Rig(HostTabular):
        busy = False

        def __init__(self):
            assert not Rig.busy, "the rig is in use"
            Rig.busy = True

        def close(self):
            Rig.busy = False

    bdqn.train(Rig, run_dir=tmp_path, total_timesteps=50, eval_every=10, progress=False)
    run = bdqn.resume(tmp_path, env=Rig, total_timesteps=70, progress=False)
    assert len(run.evaluations) == 7 and run.episodes["length"].max() <= Rig.LIMIT
    assert bdqn.evaluate(run, episodes=40)["episodes"] == 40 and not Rig.busy
    simulated = train(HostTabular, total_timesteps=2, num_seeds=2)
    assert bdqn.evaluate(simulated, env=Rig, episodes=3)["episodes"] == 6
    with pytest.raises(bdqn.BdqnError, match="Only one copy"):
        train(Rig)


@pytest.mark.parametrize("limit", [3, 230])
@pytest.mark.parametrize(
    "backend",
    ["envpool", "gymnasium", pytest.param("gymnax", marks=pytest.mark.gymnax), "function"],
)
def test_max_episode_steps_replaces_the_time_limit_on_every_backend(backend, limit):
    """The car's own is 200, and random pushes do not reach the top."""
    if backend == "gymnax":
        pytest.importorskip("gymnax")
    where = {"env": "MountainCar-v0", "backend": backend}
    if backend == "function":
        where = {"env": lambda: gymnasium.make("MountainCar-v0")}
    run = train(
        **where, max_episode_steps=limit, total_timesteps=480, learning_starts=999, eval_every=999
    )
    assert {*run.episodes["length"], *run.evaluations["length"]} == {limit}


@pytest.mark.parametrize(
    ("env", "moves", "reward"),
    [("CliffWalking-v0", [0, *[1] * 11, 2], -1), ("MiniGrid-Empty-5x5-v0", [2, 2, 1, 2, 2], 0.955)],
)
def test_a_limit_on_envpool_hides_no_termination_and_changes_no_reward(env, moves, reward):
    with opened(env, max_episode_steps=len(moves)) as envs:
        *_, last = [envs.step(np.array([move], np.int32)) for move in moves]
    assert last.terminal[0] and last.reward[0] == pytest.approx(reward)


def test_minigrids_own_limit_is_part_of_its_reward_and_is_not_lengthened():
    with pytest.raises(bdqn.BdqnError, match="give max_episode_steps in env_args"):
        found("MiniGrid-Empty-5x5-v0", max_episode_steps=500)


class AtariEnv(Cue):
    def __init__(self):
        super().__init__(Box(0, 255, (210, 160, 3), np.uint8), lambda *_: np.zeros((210, 160, 3)))


@pytest.mark.parametrize(
    ("env", "mend"),
    [
        ("ALE/Pong-v5", "Use Pong-v5 with --sticky-actions 0.25"),
        ("PongNoFrameskip-v4", "Use Pong-v5,"),
        (AtariEnv, "single raw frames.*Pong-v5"),
    ],
)
def test_ales_raw_games_point_to_the_atari_protocol(env, mend):
    with pytest.raises(bdqn.BdqnError, match=mend):
        found(env)


def test_fire_on_reset_is_chosen_and_recorded():
    """Only FIRE launches Breakout's ball, so only then can doing nothing lose a life."""
    for fire in (True, False):
        with opened("Breakout-v5", fire_on_reset=fire) as envs:
            lost = any(envs.step(np.zeros(1, np.int32)).terminal[0] for _ in range(100))
        assert lost == envs.config.fire_on_reset == fire


def variant(base, **methods):
    return type("Own", (base,), methods)


class Counting(JaxTabular):
    steps = 0

    def step(self, key, state, action, layout):
        self.steps += 1
        return super().step(key, state, action, layout)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("TicTacToe-v1", "multi-player"),
        (variant(object, possible_agents=[0, 1]), "multi-player"),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), "vector environment"),
        (gymnasium.make_vec("CartPole-v1", 2), "vector environment"),
        (variant(Cue, reset=lambda self: [0]), "old gym interface"),
        (variant(Cue, reset=lambda self, seed=None: np.zeros(1)), "old gym interface"),
        (variant(Cue, step=lambda self, action: (self.obs, 0, True, {})), "old gym interface"),
        (variant(object, step=None), "old gym interface"),
        (
            variant(JaxTabular, reset=lambda *_: ((0, 0), jnp.zeros(2, int))),
            r"observation .* shape \[\]",
        ),
        (
            variant(JaxTabular, step=lambda _, k, s, *x: (s, 0, jnp.ones(1), 0, 0)),
            r"reward .* shape \[\]",
        ),
        (variant(JaxTabular, step=lambda _, k, s, *x: (s, 0, 0, 0)), "must return"),
        (variant(JaxTabular, step=lambda _, k, s, *x: (0, 0, 0, 0, 0)), "state .* as before"),
        (Counting, "keeps Python state"),
    ],
)
def test_an_environment_that_cannot_be_run_is_refused_with_the_cause(env, message):
    with pytest.raises(bdqn.BdqnError, match=message):
        train(env)
