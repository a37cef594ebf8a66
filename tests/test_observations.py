"""What is learned does not depend on an observation's units, offset, dtype or declared bounds."""

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given
from hypothesis import strategies as st

import bdqn_jax as bdqn
from bdqn_jax.networks.normalization import Statistics
from tests.tasks import Cue, found, opened, train

INF = np.inf


def board(bit, rng):
    return np.array([bit, *rng.integers(3, size=2)])


def trained_on(dtype, scale=1, offset=0, low=-INF, high=INF, show=board, shape=(3,)):
    """A policy's values for the same situations, each time shown in other terms."""

    def convert(bit, rng):
        return show(bit, rng).astype(dtype) * np.array(scale, dtype) + np.array(offset, dtype)

    run = train(
        lambda: Cue(Box(low, high, shape, dtype), convert), eval_every=0, total_timesteps=200
    )
    rng = np.random.default_rng(0)
    return run.policy(), np.array([convert(bit, rng) for bit in (0, 1, 0, 1)])


@pytest.fixture(scope="module")
def plain():
    policy, obs = trained_on(np.float32)
    return policy.q_values(obs)


@pytest.mark.parametrize(
    "terms",
    [
        {"dtype": np.float32, "scale": [1e-6, 3e4, 1e30], "offset": [0, -1e5, 0]},
        {"dtype": np.float64, "scale": 1e-6, "offset": [47.1, 1.7e9 / 1e4, 0], "low": 0, "high": 1},
        {"dtype": np.uint8, "low": 0, "high": 255},
        {"dtype": np.int64, "scale": [1, 2**33, 1], "offset": 2**40},
        {"dtype": np.uint64, "offset": 17 * 10**17 + 1, "low": 0, "high": 2**63},
        {"dtype": np.int32, "offset": 2**30},
    ],
    ids=lambda terms: terms["dtype"].__name__,
)
def test_other_terms_give_the_same_values_even_from_a_file(terms, plain, tmp_path):
    policy, obs = trained_on(**terms)
    policy.save(tmp_path / "policy.npz")
    np.testing.assert_allclose(
        bdqn.load_policy(tmp_path / "policy.npz").q_values(obs), plain, atol=2e-3
    )


def test_an_image_is_read_alike_as_bytes_as_codes_and_as_floats():
    def show(bit, rng):
        image = np.zeros((2, 32, 32, 1))
        image[:, 4:12, 4 + 16 * bit : 12 + 16 * bit] = 1
        return image

    image = {"show": show, "shape": (2, 32, 32, 1), "low": 0, "high": 255}
    runs = [trained_on(np.uint8, **image), trained_on(np.float32, 1e3, 50, **image)]
    np.testing.assert_allclose(*(policy.q_values(obs) for policy, obs in runs), atol=1e-3)
    policy, obs = runs[0]
    assert policy.model.recipe.config.preset == "pixels" and policy.predict(obs).tolist() == [
        0,
        1,
        0,
        1,
    ]


def test_a_sign_beside_a_price_is_learned_with_the_defaults():
    space = Box(np.float32([0, -1]), np.float32([INF, 1]))
    run = bdqn.train(
        lambda: Cue(space, lambda bit, rng: [rng.uniform(1e4, 3e4), 2 * bit - 1]),
        total_timesteps=2_500,
        progress=False,
    )
    assert bdqn.evaluate(run)["mean_return"] == 1


def test_a_constant_observation_still_has_priors():
    run = train(lambda: Cue(show=lambda *_: [7]), prior_scale=1, total_timesteps=20, eval_every=0)
    assert run.policy().q_values([7]).std(axis=0).min() > 0.01


@given(
    seed=st.integers(0, 999), size=st.sampled_from([1, 5]), scale=st.sampled_from([1e-20, 1, 1e25])
)
def test_running_statistics_equal_numpys(seed, size, scale):
    rng = np.random.default_rng(seed)
    columns = [rng.normal(3, 1, 40), np.full(40, 0.1), np.r_[5, 7, rng.choice([5, 7], 38)]]
    x = (np.column_stack(columns) * scale).astype("f")
    statistics = Statistics.empty(3)
    for rows in x.reshape(-1, size, 3):
        statistics = jax.jit(Statistics.updated)(statistics, rows)
    exact = x.astype(float)
    reading = exact[:, 0]
    z, within = (
        (reading - reading.mean()) / reading.std(),
        (reading - reading.min()) / np.ptp(reading),
    )
    blend = 38 / 40 * 6 * np.arcsinh(z / 3) + 2 / 40 * within
    expected = np.column_stack([blend, np.zeros(40), columns[2] == 7])
    np.testing.assert_allclose(statistics.standardized(x), expected, atol=1e-4)


@pytest.mark.parametrize("readings", [0, 1])
def test_many_flags_stay_as_they_are_with_or_without_a_reading(readings):
    rng = np.random.default_rng(0)
    flags, reading = rng.integers(2, size=(40, 60)), rng.normal(size=(40, readings))
    x = np.float32(np.hstack([flags, reading]))
    found = Statistics.empty(x.shape[1]).updated(x).standardized(x)
    np.testing.assert_array_equal(found[:, :60], flags)
    if readings:
        alone = Statistics.empty(1).updated(x[:, 60:]).standardized(x[:, 60:])
        np.testing.assert_allclose(found[:, 60:], alone, atol=1e-5)


def test_integers_that_would_wrap_are_refused():
    def env():
        return gymnasium.wrappers.TransformObservation(
            Cue(), lambda x: np.array([300]), Box(0, 9, (1,), "B")
        )

    with pytest.raises(bdqn.BdqnError, match="wrap it around"):
        train(env)


class MiniGridEnv(gymnasium.Env):
    """MiniGrid's interface, with the first observation of envpool's."""

    action_space, max_steps = Discrete(7), 100
    observation_space = Dict(
        image=Box(0, 255, (7, 7, 3), np.uint8),
        direction=Discrete(4),
        mission=gymnasium.spaces.Text(9),
    )

    def reset(self, *, seed=None, options=None):
        return {"image": np.full((7, 7, 3), 2, np.uint8), "direction": 0, "mission": "go"}, {}


def test_minigrid_reads_alike_from_everywhere_with_its_cells_as_categories():
    def image_alone():
        space = MiniGridEnv.observation_space["image"]
        return gymnasium.wrappers.TransformObservation(MiniGridEnv(), lambda x: x["image"], space)

    pooled, made, bare = (found(x)[1] for x in ("MiniGrid-Empty-5x5-v0", MiniGridEnv, image_alone))
    assert pooled.spaces == made.spaces and pooled.spaces.observation.keys() == {
        "image",
        "direction",
    }
    assert bare.spaces.observation == pooled.spaces.observation["image"]
    assert bare.spaces.observation.sizes[:3] == (11, 6, 4)
    assert pooled.config.preset == made.config.preset == bare.config.preset
    with opened("BabyAI-GoToObj-v0") as envs:
        assert "mission" not in envs.present.obs


@pytest.mark.gymnax
def test_gymnaxs_discrete_observations_stay_discrete():
    pytest.importorskip("gymnax")
    assert len(train("FrozenLake-misc", backend="gymnax", total_timesteps=20).visits[0]) == 16
