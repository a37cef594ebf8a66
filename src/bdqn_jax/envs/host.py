"""Environments that run on the host, behind one interface in which every step is a real one."""

import abc
from collections.abc import Iterable
from typing import Any

import gymnasium
import jax
import numpy as np

from bdqn_jax.envs.steps import Observation, Step
from bdqn_jax.errors import blamed
from bdqn_jax.settings.definitions import Config
from bdqn_jax.spaces import Spaces
from bdqn_jax.types import Tree


class HostEnvs(abc.ABC):
    """A batch of environments, each seeded from `entropy`, that resets them as they end."""

    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]

    def __init__(self, config: Config, count: int, entropy: list[int]) -> None:
        self.config, self.count = config, count
        self._rng = np.random.default_rng(entropy)
        self._seeds: list[Any] = self._rng.integers(2**31 - 1, size=count).tolist()
        self._sticky, self._limit = config.sticky_actions, config.max_episode_steps

    def reset(self, spaces: Spaces) -> Observation:
        """Begin new episodes. From now on, observations conform to `spaces`."""
        self.spaces = spaces
        self._elapsed, self._last_action = np.zeros((2, self.count), np.int64)
        with blamed(self.config.env):
            self.present = self._reset(np.arange(self.count, dtype=np.int32))
        return self.present

    def step(self, actions: np.ndarray) -> Step:
        """Step every environment. Actions count from 0, and rewards keep their precision."""
        if self._sticky:
            sticks = self._rng.random(self.count) < self._sticky
            if self.present.legal is not None:
                sticks &= self.present.legal[np.arange(self.count), self._last_action]
            actions = self._last_action = np.where(sticks, self._last_action, actions)
        with blamed(self.config.env):
            result, reward, terminal, ended = self._step(self.spaces.actions.decode(actions))
            if self._limit:
                self._elapsed += 1
                ended = ended | (self._elapsed >= self._limit)
            (rows,), self.present = ended.nonzero(), result
            info: dict[str, np.ndarray] = {}
            for row in rows:
                for name, value in self._info(row):
                    info.setdefault(name, np.full(self.count, np.nan))[row] = value
            if len(rows):
                fresh = self._reset(rows.astype(np.int32))
                self.present = jax.tree.map(lambda x, new: _replaced(x, rows, new), result, fresh)
                self._elapsed[rows] = self._last_action[rows] = 0
        return Step(result, reward, terminal, ended, self.present, info)

    def statistics(self) -> list[np.ndarray]:
        """What wrappers have measured, which a run saves."""
        return []

    def set_statistics(self, arrays: list[np.ndarray], frozen: bool) -> None:  # noqa: B027
        """Go on from saved `statistics`; or if `frozen`, stay at them."""

    @abc.abstractmethod
    def first(self) -> tuple[Tree, Any]:
        """Reset an environment, and give its observation and action mask just as they come."""

    @abc.abstractmethod
    def _reset(self, rows: np.ndarray) -> Observation:
        """Reset some environments."""

    @abc.abstractmethod
    def _step(self, actions: np.ndarray) -> tuple[Observation, Any, Any, Any]:
        """(observation, reward, terminal, ended), with no reset."""

    @abc.abstractmethod
    def _info(self, row: int) -> Iterable[tuple[str, Any]]:
        """The named numbers of an environment's latest step."""

    @abc.abstractmethod
    def render(self) -> np.ndarray:
        """A picture of the first environment."""

    @abc.abstractmethod
    def close(self) -> None:
        """Release the environments."""


def _replaced(array: np.ndarray, rows: np.ndarray, new: np.ndarray) -> np.ndarray:
    array = array.copy()
    array[rows] = new
    return array
