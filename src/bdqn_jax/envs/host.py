"""Environments that run on the host, behind one interface in which every step is a real one."""

import abc
import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import jax
import numpy as np

from bdqn_jax import spaces
from bdqn_jax.config import Config
from bdqn_jax.errors import BdqnError
from bdqn_jax.types import Step, Tree


class HostEnvs(abc.ABC):
    """A batch of environments, each seeded from `entropy`, that resets them as they end."""

    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]

    def __init__(self, config: Config, count: int, entropy: list[int]) -> None:
        self.config, self.count = config, count
        self._rng = np.random.default_rng(entropy)
        self._seeds = self._rng.integers(2**31 - 1, size=count).tolist()
        self._sticky = config.sticky_actions
        self._elapsed = np.zeros(count, np.int64)

    def reset(self) -> Tree:
        """Begin the first episodes."""
        self._space = spaces.observations(self.observation_space)
        self._first_action = spaces.actions(self.action_space).start
        self._last_action = np.full(self.count, self._first_action, np.int32)
        with blamed(self.config.env):
            return spaces.conform(self._space, self._reset(np.arange(self.count, dtype=np.int32)))

    def step(self, actions: np.ndarray) -> Step:
        """Step every environment. The reward keeps the environment's own precision."""
        if self._sticky:
            sticks = self._rng.random(self.count) < self._sticky
            actions = self._last_action = np.where(sticks, self._last_action, actions)
        with blamed(self.config.env):
            obs, reward, terminal, ended = self._step(actions)
            obs = first_obs = spaces.conform(self._space, obs)
            if self.config.max_episode_steps:
                self._elapsed += 1
                ended = ended | (self._elapsed >= self.config.max_episode_steps)
            (rows,) = ended.nonzero()
            if len(rows):
                first_obs = jax.tree.map(np.copy, obs)
                fresh = spaces.conform(self._space, self._reset(rows.astype(np.int32)))
                jax.tree.map(lambda all_, new: all_.__setitem__(rows, new), first_obs, fresh)
                self._elapsed[rows], self._last_action[rows] = 0, self._first_action
        return Step(obs, reward, terminal, ended, first_obs)

    @abc.abstractmethod
    def _reset(self, rows: np.ndarray) -> Tree:
        """Reset some environments, and return their observations."""

    @abc.abstractmethod
    def _step(self, actions: np.ndarray) -> tuple[Tree, Any, Any, Any]:
        """(observation, reward, terminal, ended), with no reset."""

    @abc.abstractmethod
    def render(self) -> np.ndarray:
        """A picture of the first environment."""

    @abc.abstractmethod
    def close(self) -> None:
        """Release the environments."""


@contextlib.contextmanager
def blamed(name: str) -> Iterator[None]:
    """Report an exception inside an environment as that environment's."""
    try:
        yield
    except BdqnError:
        raise
    except Exception as error:
        raise BdqnError(f"The environment {name} raised {type(error).__name__}: {error}") from error


class Envpool(HostEnvs):
    """An envpool task. Atari gives single frames: replay stacks them."""

    def __init__(self, config: Config, count: int, entropy: list[int], render: bool) -> None:
        import envpool

        super().__init__(config, count, entropy)
        self._atari = is_atari(config.env)
        arguments: dict[str, Any] = {"render_mode": "rgb_array"} if render else {}
        if self._atari:
            self._sticky = 0.0  # The emulator repeats actions itself, frame by frame.
            arguments |= {
                "stack_num": 1,
                "repeat_action_probability": config.sticky_actions,
                "full_action_space": config.full_action_space,
                "noop_max": config.noop_max,
            }
        elif family(config.env) in ("classic_control", "toy_text"):
            arguments["num_threads"] = 1  # These steps cost less than waking a second thread.
        if config.max_episode_steps:
            arguments["max_episode_steps"] = config.max_episode_steps
        with blamed(config.env), warnings.catch_warnings(action="ignore", category=UserWarning):
            self._pool = envpool.make_gymnasium(
                config.env, num_envs=count, seed=self._seeds, **arguments | dict(config.env_args)
            )
            self.observation_space = self._pool.observation_space
            self.action_space = self._pool.action_space
        self._lives = np.zeros(count, np.int32)
        shape: Any = self.observation_space.shape
        self._grey = self._atari and shape[0] == 1
        if self._grey:
            self.observation_space = gymnasium.spaces.Box(0, 255, shape[1:], np.uint8)

    def _reset(self, rows: np.ndarray) -> Tree:
        obs, info = self._pool.reset(rows)
        if self._atari:
            self._lives[rows] = info["lives"]
        return obs[:, 0] if self._grey else obs

    def _step(self, actions: np.ndarray) -> tuple[Tree, Any, Any, Any]:
        obs, reward, terminated, truncated, info = self._pool.step(actions)
        ended = terminated | truncated
        if self._atari and self.config.terminal_on_life_loss:
            terminated = terminated | (info["lives"] < self._lives)
            self._lives = info["lives"].copy()
        return obs[:, 0] if self._grey else obs, reward, terminated, ended

    def render(self) -> np.ndarray:
        """A picture of the first environment."""
        with blamed(self.config.env):
            return np.asarray(self._pool.render())[0]

    def close(self) -> None:
        """Release the environments."""
        self._pool.close()


def family(name: str) -> str:
    """The envpool package that registers a task, such as atari."""
    from envpool.registration import registry

    return registry.specs[name][0].split(".")[1]


def is_atari(name: str) -> bool:
    """Whether an envpool task is an Atari game."""
    return family(name) == "atari"


class Gymnasium(HostEnvs):
    """Copies of a gymnasium environment, stepped in turn."""

    def __init__(
        self, make: Callable[[], Any], config: Config, count: int, entropy: list[int]
    ) -> None:
        super().__init__(config, count, entropy)
        with blamed(config.env):
            self._envs = [make() for _ in range(count)]
        if not isinstance(self._envs[0], gymnasium.Env):
            raise BdqnError(f"The function made {self._envs[0]!r}, which is no gymnasium.Env.")
        if len({id(env.unwrapped) for env in self._envs}) < count:
            raise BdqnError("The function returns one environment twice. Make a new one each call.")
        self.observation_space = self._envs[0].observation_space
        self.action_space = self._envs[0].action_space
        spec = self._envs[0].spec
        self.name = spec.id if spec else type(self._envs[0].unwrapped).__name__

    def _reset(self, rows: np.ndarray) -> Tree:
        results = [self._envs[row].reset(seed=self._seeds[row]) for row in rows]
        for row in rows:
            self._seeds[row] = None  # From now on the environment continues its own stream.
        return self._batch([obs for obs, _ in results])

    def _step(self, actions: np.ndarray) -> tuple[Tree, Any, Any, Any]:
        results = (env.step(a) for env, a in zip(self._envs, actions.tolist(), strict=True))
        obs, reward, terminated, truncated, _ = zip(*results, strict=True)
        terminal = np.array(terminated, bool)
        rewards = np.array(reward, np.float64).reshape(self.count)
        return self._batch(obs), rewards, terminal, terminal | np.array(truncated, bool)

    def _batch(self, observations: Any) -> Tree:
        def stack(field: spaces.Field, *arrays: np.ndarray) -> np.ndarray:
            if arrays[0].shape != field.shape:
                raise BdqnError(
                    f"The environment {self.config.env} gave an observation of shape "
                    f"{arrays[0].shape}, but its observation_space says {field.shape}."
                )
            return np.array(arrays)

        conformed = (spaces.conform(self._space, obs) for obs in observations)
        return jax.tree.map(stack, self._space, *conformed)

    def render(self) -> np.ndarray:
        """A picture of the first environment."""
        with blamed(self.config.env):
            return np.asarray(self._envs[0].render())

    def close(self) -> None:
        """Release the environments."""
        for env in self._envs:
            env.close()
