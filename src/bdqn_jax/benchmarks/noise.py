"""An environment of random observations, with which to time the learner alone."""

from typing import Any

import gymnasium
import jax
import numpy as np

from bdqn_jax.envs.pure import JaxEnv
from bdqn_jax.types import Key, Tree


class Noise(JaxEnv):
    """Bytes if the observation is an image, and otherwise floats. Rewards are random too."""

    def __init__(self, shape: tuple[int, ...], num_actions: int) -> None:
        self._shape, self._num_actions = shape, num_actions
        self._dtype: Any = np.uint8 if len(shape) > 1 else np.float32

    @property
    def observation_space(self) -> gymnasium.Space[Any]:
        """A box of the given shape."""
        return gymnasium.spaces.Box(0, 255, self._shape, self._dtype)

    @property
    def action_space(self) -> gymnasium.Space[Any]:
        """Actions that change nothing."""
        return gymnasium.spaces.Discrete(self._num_actions)

    def reset(self, key: Key, layout: Tree) -> tuple[Tree, Tree]:
        """Any observation."""
        draw: Any = jax.random.bits if self._dtype == np.uint8 else jax.random.uniform
        return (), draw(key, self._shape, self._dtype)

    def step(self, key: Key, state: Tree, action: Any, layout: Tree) -> Any:
        """Any observation and reward."""
        return *self.reset(key, layout), jax.random.normal(key), False, False
