"""The chain of Osband et al. (2016): a crumb nearby, and the real reward far away."""

import dataclasses
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from bdqn_jax.envs.jax_env import Task
from bdqn_jax.errors import BdqnError
from bdqn_jax.settings.presets import Settings
from bdqn_jax.types import Key, Tree

BEST_RETURN = 10
EPISODES_TO_SOLVE = 100


@dataclasses.dataclass(frozen=True)
class Chain(Task):
    """States 1 to N, from state 2. Left in state 1 pays 0.001, and right in state N pays 1."""

    features: str = "thermometer"
    """thermometer (1 for every index up to the state) or one-hot."""
    shuffle_actions: bool = False
    """Which action is "right" is random per state, and fixed for the seed."""

    def __post_init__(self) -> None:
        if self.features not in ("thermometer", "one-hot"):
            raise BdqnError(f"features must be thermometer or one-hot; got {self.features!r}.")

    @property
    def horizon(self) -> int:
        """Actions in an episode."""
        return self.size + 8

    @property
    def observation_space(self) -> gymnasium.Space[Any]:
        """An index for one-hot features, otherwise N bits."""
        if self.features == "one-hot":
            return gymnasium.spaces.Discrete(self.size)
        return gymnasium.spaces.MultiBinary(self.size)

    def layout(self, key: Key) -> Int[Array, "N"]:
        """The action that moves right, in each state."""
        if self.shuffle_actions:
            return jax.random.bernoulli(key, 0.5, (self.size,)).astype(jnp.int8)
        return jnp.ones(self.size, jnp.int8)

    def reset(self, key: Key, layout: Tree) -> tuple[Tree, Tree]:
        """Start in state 2."""
        return (1, 0), self.observe(jnp.int32(1))

    def step(self, key: Key, state: Tree, action: Int[Array, ""], layout: Tree) -> Any:
        """Move, clamped at the ends. The episode is truncated, never terminated."""
        position, time = state
        right = action == layout[position]
        reward = jnp.where(right, 1.0 * (position == self.size - 1), 0.001 * (position == 0))
        position = jnp.clip(position + jnp.where(right, 1, -1), 0, self.size - 1)
        return (position, time + 1), self.observe(position), reward, False, time + 1 >= self.horizon

    def observe(self, position: Int[Array, ""]) -> Array:
        """The features of a state, counted from 0."""
        return position if self.features == "one-hot" else jnp.arange(self.size) <= position

    @property
    def protocol(self) -> Settings:
        """2,000 episodes of one environment."""
        lengths = {"total_timesteps": 2_000 * self.horizon, "eval_every": 50 * self.horizon}
        return lengths | {"num_envs": 1, "eval_episodes": 1}

    def solved_at(self, returns: Any, evaluations: Any) -> int | None:
        """The 100th training episode with the best return."""
        best = np.flatnonzero(returns >= BEST_RETURN)
        return int(best[EPISODES_TO_SOLVE - 1]) + 1 if len(best) >= EPISODES_TO_SOLVE else None
