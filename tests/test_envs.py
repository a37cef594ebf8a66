import gymnasium
import jax
import numpy as np
import pytest
from bsuite.environments.deep_sea import DeepSea as BsuiteDeepSea
from bsuite.experiments.cartpole_swingup.cartpole_swingup import CartpoleSwingup as BsuiteSwingup
from gymnasium import spaces

import bdqn_jax as bdqn
from bdqn_jax.envs.chain import Chain
from bdqn_jax.envs.deep_sea import DeepSea
from bdqn_jax.envs.swingup import CartpoleSwingup
from tests.tasks import JaxTabular, Sampled, found, opened, train

KEY = jax.random.key(0)


def play(env, choose):
    """One episode's (observation, reward, terminated, truncated), from the action chooser."""
    layout, step, steps = env.layout(KEY), jax.jit(env.step), []
    state, obs = env.reset(KEY, layout)
    while not steps or not any(steps[-1][2:]):
        state, obs, *rest = step(KEY, state, choose(obs, layout), layout)
        steps.append((obs, *rest))
    return steps


def test_deep_sea_matches_bsuite_step_for_step():
    size, rng = 6, np.random.default_rng(0)
    ours, theirs = DeepSea(size, mapping_seed=42), BsuiteDeepSea(size, mapping_seed=42)
    layout, step, treasures = np.asarray(ours.layout(KEY)), jax.jit(ours.step), 0
    for _ in range(60):
        (state, obs), expected = ours.reset(KEY, layout), theirs.reset()
        while not expected.last():
            assert obs == expected.observation.argmax()
            action = int(layout.ravel()[obs] ^ (rng.random() < 0.2))
            state, obs, reward, terminated, truncated = step(KEY, state, action, layout)
            expected = theirs.step(action)
            assert (terminated, truncated) == (expected.last(), False)
            assert reward == pytest.approx(expected.reward, abs=1e-7)
            treasures += reward > 0.5
    assert 0 < treasures < 60


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_chain_pays_10_to_the_right_and_crumbs_to_the_left(shuffle):
    chain = Chain(12, shuffle_actions=shuffle)
    right = play(chain, lambda obs, layout: layout[obs.sum() - 1])
    left = play(chain, lambda obs, layout: 1 - layout[obs.sum() - 1])
    assert sum(step[1] for step in right) == 10
    assert sum(step[1] for step in left) == pytest.approx(0.019)
    assert (len(right), *right[-1][2:]) == (20, False, True)
    assert right[0][0].tolist() == [1] * 3 + [0] * 9
    assert chain.layout(KEY).all() != shuffle


def test_the_chain_is_solved_at_its_hundredth_best_episode():
    assert Chain(5).solved_at(np.tile([0.0, 10.0], 100), None) == 200
    assert Chain(5).solved_at(np.full(99, 10.0), None) is None


def test_only_real_steps_are_counted_and_final_observations_are_kept():
    with opened("CartPole-v1", 4) as envs:
        steps = [envs.step(np.ones(4, np.int32)) for _ in range(40)]
    (obs, _), reward, terminal, ended, (first_obs, _), _ = jax.tree.map(
        lambda *x: np.array(x), *steps
    )
    assert (reward == 1).all()  # envpool's reset step would pay 0.
    assert terminal.sum() == ended.sum() > 8
    assert (abs(obs[ended, 2]) > 0.2).all()
    assert (abs(first_obs[ended]) <= 0.05).all()


@pytest.mark.parametrize("backend", ["envpool", "gymnasium"])
def test_neighbouring_seeds_share_no_stream_and_a_time_limit_only_truncates(backend):
    starts = []
    for seed in (0, 1):
        with opened("CartPole-v1", 4, seed, backend=backend, max_episode_steps=2) as envs:
            starts += envs.present.obs[:, 0].tolist()
            steps = [envs.step(np.ones(4, np.int32)) for _ in range(4)]
    assert len(set(starts)) == 8
    assert [(step.ended.all(), step.terminal.any()) for step in steps] == [(0, 0), (1, 0)] * 2


def test_a_lost_life_is_terminal_but_the_game_and_its_raw_score_go_on():
    rng, steps = np.random.default_rng(0), []
    with opened("SpaceInvaders-v5") as envs:
        while not steps or not steps[-1].ended[0]:
            steps.append(envs.step(rng.integers(6, size=1, dtype=np.int32)))
    assert sum(step.terminal[0] for step in steps) == 3
    assert max(step.reward[0] for step in steps) >= 5


SPACES = {
    "scalar": spaces.Box(0, 1, ()),
    "rank 4": spaces.Box(-5, 5, (2, 2, 3, 1), np.int64),
    "nested": spaces.Dict(
        camera=spaces.Box(0, 255, (3, 36, 36), np.uint8),
        words=spaces.Text(5),
        rest=spaces.Tuple(
            [
                spaces.Discrete(3, start=5),
                spaces.MultiDiscrete([[2, 3], [4, 2]]),
                spaces.MultiBinary(3),
                spaces.Box(0, 1, (2,), np.float64),
            ]
        ),
    ),
}


@pytest.mark.parametrize("name", SPACES)
def test_any_observation_space_trains_saves_and_predicts(name, tmp_path):
    space = SPACES[name]
    run = train(lambda: Sampled(space), learning_rate=0.01, gamma=0, eval_every=0)
    run.policy().save(tmp_path / "policy.npz")
    action = bdqn.load_policy(tmp_path / "policy.npz").predict(space.sample())
    assert (type(action), action) == (int, -1)
    if name == "nested":
        with pytest.raises(bdqn.BdqnError, match="outside its space"):
            run.policy().predict((obs := space.sample()) | {"rest": (0, *obs["rest"][1:])})


def test_an_endless_environment_trains_and_its_evaluation_is_capped():
    run = train(lambda: Sampled(SPACES["scalar"], length=None), eval_max_steps=7)
    assert len(run.episodes) == 0
    assert set(run.evaluations["length"]) == {7}


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Blackjack-v1", {"backend": "gymnasium"}),
        ("FrozenLake-v1", {"backend": "gymnasium", "env_args": {"map_name": "8x8"}}),
        ("MiniGrid-Empty-5x5-v0", {}),
        ("Pong-v5", {"max_episode_steps": 50, "total_timesteps": 100}),
    ],
)
def test_real_environments(env, settings):
    run = train(env, **settings)
    assert len(run.episodes) and len(run.evaluations)
    if "env_args" in settings:
        assert len(run.visits[0]) == 64


@pytest.mark.gymnax
def test_gymnax_runs_on_the_compiled_loop():
    pytest.importorskip("gymnax")
    run = train("CartPole-v1", backend="gymnax", env_args={"max_steps_in_episode": 12})
    np.testing.assert_array_equal(run.episodes["return"], run.episodes["length"])
    assert run.episodes["length"].max() == 12
    assert found("Breakout-MinAtar")[1].config.sticky_actions == 0.1


def test_an_instance_is_refused_with_the_mend():
    with pytest.raises(bdqn.BdqnError, match="lambda: MyEnv"):
        train(gymnasium.make("CartPole-v1"))


def test_stochastic_deep_sea_matches_bsuite_in_distribution():
    """Mostly going right: the mean return, its noise, and the share of bad episodes."""
    ours = DeepSea(4, mapping_seed=42, stochastic=True)
    theirs = BsuiteDeepSea(4, deterministic=False, seed=0, mapping_seed=42)
    layout = ours.layout(KEY)
    choices = np.where(np.random.default_rng(0).random((4_000, 4)) < 0.85, 0, 1)

    def episode(key, lefts):
        (state, obs), total = ours.reset(key, layout), 0
        for left, step_key in zip(lefts, jax.random.split(key, 4), strict=True):
            state, obs, reward, *_ = ours.step(step_key, state, layout.ravel()[obs] ^ left, layout)
            total += reward
        return total, ours.tally(state)

    returns, bad = jax.jit(jax.vmap(episode))(jax.random.split(KEY, 4_000), choices)
    expected, mapping = np.zeros(4_000), np.ravel(layout)
    for number, lefts in enumerate(choices):
        now = theirs.reset()
        for left in lefts:
            now = theirs.step(mapping[now.observation.argmax()] ^ left)
            expected[number] += now.reward
    found = returns.mean(), returns.std(), bad.mean()
    share_bad = theirs.bsuite_info()["total_bad_episodes"] / 4_000
    np.testing.assert_allclose(found, (expected.mean(), expected.std(), share_bad), atol=0.04)


@pytest.mark.parametrize("pushing", [True, False])
def test_swingup_matches_bsuite_step_for_step(pushing):
    ours, theirs = CartpoleSwingup(4), BsuiteSwingup(0.2, x_reward_threshold=0.8, seed=0)
    step, expected, time, rewards = jax.jit(ours.step), theirs.reset(), 0, []
    if pushing:  # Begin near the top, where there is something to earn.
        theirs._state = theirs._state._replace(theta=0.1)
    while not expected.last():
        action = (0, 1, 2, 2)[time % 4] if pushing else 1
        state = np.array(theirs._state[:4], np.float32), time
        _, obs, reward, terminated, _ = step(KEY, state, action, None)
        expected, time = theirs.step(action), time + 1
        np.testing.assert_allclose(obs, expected.observation[0], atol=1e-4)
        assert (float(reward), terminated) == (pytest.approx(expected.reward), expected.last())
        rewards.append(expected.reward)
    assert (max(rewards), time == 1_001) == (pushing, not pushing)


class Drifting(JaxTabular):
    def step(self, key, state, action, layout):
        return (state[0] + 0.1, 0), 0, 0, False, False


class Overflowing(JaxTabular):
    observation_space = spaces.Discrete(2)


def scaled_pixels():
    return gymnasium.wrappers.TransformObservation(
        Sampled(spaces.Box(0, 255, (9,), np.uint8)), lambda x: x / 255, None
    )


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Drifting(), "from a float"),
        (Overflowing(), "outside its space"),
        (scaled_pixels, "cut off its fractions"),
    ],
)
def test_an_environment_that_would_be_misread_is_refused(env, message):
    with pytest.raises(bdqn.BdqnError, match=message):
        train(env)
