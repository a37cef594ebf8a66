"""Small environments with known answers, and settings for runs that take no time."""

import contextlib
import os

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import bdqn_jax as bdqn
from bdqn_jax.envs import survey
from bdqn_jax.loops.compiled import CompiledLoop
from bdqn_jax.loops.host import HostLoop
from bdqn_jax.parallel.placement import Placement
from bdqn_jax.settings.parsing import parse
from bdqn_jax.settings.recipe import Parts

TINY = {
    "algorithm": "bootstrapped",
    "total_timesteps": 600,
    "num_heads": 3,
    "hidden_sizes": (8,),
    "batch_size": 16,
    "num_envs": 2,
    "steps_per_update": 2,
    "learning_starts": 40,
    "buffer_size": 250,
    "eval_every": 200,
    "eval_episodes": 2,
    "checkpoint_every": 200,
    "log_every": 100,
    "epsilon_steps": 100,
}


def flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def train(env="DeepSea-5", **settings):
    return bdqn.train(env, progress=False, **TINY | settings)


def found(env, /, **settings):
    """The environment and the recipe that a run would have."""
    return survey.new_run(env, [parse(settings)])


def loop_of(env, placement=None, **settings):
    env, recipe = found(env, **settings)
    return (CompiledLoop if env.jax_env else HostLoop)(
        env, recipe, Parts(), placement or Placement()
    )


@contextlib.contextmanager
def opened(env, count=1, seed=0, **settings):
    """Copies of a host environment, which have been reset."""
    env, recipe = found(env, **settings)
    with contextlib.closing(env.open(recipe.config, count, [seed])) as envs:
        envs.reset(recipe.spaces)
        yield envs


def assert_same_weights(first, second):
    jax.tree.map(np.testing.assert_array_equal, first.weights, second.weights)


class Tabular:
    """Three states in a row. Action 1 moves on, and from the last terminates; 0 stays."""

    NEXT = np.array([[0, 1], [1, 2], [2, 0]])
    REWARD = np.array([[0.1, 0.0], [0.0, -0.5], [0.3, 1.0]])
    TERMINAL = np.array([[0, 0], [0, 0], [0, 1]], bool)
    LIMIT = 4
    observation_space = gymnasium.spaces.Discrete(3)
    action_space = gymnasium.spaces.Discrete(2)

    @classmethod
    def optimal_q(cls, gamma):
        """By value iteration, in which the time limit has no part."""
        q = np.zeros((3, 2))
        for _ in range(500):
            q = cls.REWARD + gamma * ~cls.TERMINAL * q.max(axis=1)[cls.NEXT]
        return q


class JaxTabular(Tabular, bdqn.JaxEnv):
    def reset(self, key, layout):
        return (0, 0), 0

    def step(self, key, state, action, layout):
        place, time = state
        after, reward, terminal = (
            jnp.asarray(table)[place, action] for table in (self.NEXT, self.REWARD, self.TERMINAL)
        )
        return (after, time + 1), after, reward, terminal, time + 1 >= self.LIMIT


class HostTabular(Tabular, gymnasium.Env):
    def reset(self, seed=None, options=None):
        self.place = self.time = 0
        return 0, {}

    def step(self, action):
        pair = self.place, action
        self.place, self.time = int(self.NEXT[pair]), self.time + 1
        return self.place, self.REWARD[pair], self.TERMINAL[pair], self.time >= self.LIMIT, {}


class Sampled(gymnasium.Env):
    """Random observations of any space. It insists on its own actions, and may never end."""

    def __init__(self, observation_space, length=5, fault=None):
        self.observation_space, self.length, self.fault = observation_space, length, fault
        self.action_space = gymnasium.spaces.Discrete(3, start=-1)
        self.steps = 0

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in (-1, 0, 1)
        self.time, self.steps = self.time + 1, self.steps + 1
        obs, reward = self.observation_space.sample(), float(action == -1)
        if self.fault and self.steps == 130:
            obs, reward = self.fault(obs, reward)
        return obs, reward, self.time == self.length, False, {}


class Cue(gymnasium.Env):
    """One step. `show(bit, rng)` hides a bit in the observation, and naming it pays 1."""

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, space=None, show=lambda bit, rng: [bit]):
        self.observation_space, self.show = space or gymnasium.spaces.Box(0, 1, (1,)), show

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit = int(self.np_random.integers(2))
        self.obs = np.asarray(self.show(self.bit, self.np_random), self.observation_space.dtype)
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == self.bit), True, False, {}


def on_cpus(count):
    """The environment of a process that simulates devices, even beside an accelerator."""
    return os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}


def assert_same_run(first, second, exactly=True):
    """The same episodes, evaluations and final weights, or those to rounding."""
    np.testing.assert_array_equal(first.episodes, second.episodes)
    np.testing.assert_array_equal(first.evaluations, second.evaluations)
    for seed in first.config.seeds:
        for pair in zip(
            *(jax.tree.leaves(x.policy(seed).weights) for x in (first, second)), strict=True
        ):
            np.testing.assert_allclose(*pair, rtol=0, atol=0 if exactly else 1e-4)
