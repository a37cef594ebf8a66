"""Deep Sea (Osband et al. 2019, as in bsuite): one path in 2^N leads to the treasure."""

import dataclasses
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from bdqn_jax.envs.jax_env import Task
from bdqn_jax.settings.presets import Settings
from bdqn_jax.types import Key, Tree

SOLVED_RETURN = 0.9


@dataclasses.dataclass(frozen=True)
class DeepSea(Task):
    """An N x N grid, descended a row per step. Right costs 0.01/N, and pays 1 in the last column.

    The observation is the cell's index, row * N + column.
    """

    mapping_seed: int | None = None
    """Give every seed bsuite's action map for this value; its sweep uses 42."""
    stochastic: bool = False
    """Right fails with probability 1/N, and the last row's corners add N(0, 1) to the reward."""

    @property
    def observation_space(self) -> gymnasium.Space[Any]:
        """The index of a cell."""
        return gymnasium.spaces.Discrete(self.size**2)

    def layout(self, key: Key) -> Int[Array, "N N"]:
        """The action that moves right, in each cell."""
        shape = (self.size, self.size)
        if self.mapping_seed is None:
            return jax.random.bernoulli(key, 0.5, shape).astype(jnp.int8)
        return jnp.asarray(np.random.RandomState(self.mapping_seed).binomial(1, 0.5, shape), "int8")

    def reset(self, key: Key, layout: Tree) -> tuple[Tree, Tree]:
        """Start at the top left."""
        return (0, 0, False), 0

    def step(self, key: Key, state: Tree, action: Int[Array, ""], layout: Tree) -> Any:
        """Sink one row. Below the last, the observation stays on the last row."""
        row, column, strayed = state
        last = self.size - 1
        right = action == layout[row, column]
        strayed |= ~right & (row == column)
        reward, move = right * ((column == last) - 0.01 / self.size), jnp.where(right, 1, -1)
        if self.stochastic:
            wind_key, noise_key = jax.random.split(key)
            move *= ~right | (jax.random.uniform(wind_key) > 1 / self.size)
            reward += ((row == last) & (column % last == 0)) * jax.random.normal(noise_key)
        column = jnp.clip(column + move, 0, last)
        obs = jnp.minimum(row + 1, last) * self.size + column
        return (row + 1, column, strayed), obs, reward, row == last, False

    def tally(self, state: Tree) -> Any:
        """1 for what bsuite calls a bad episode: it chose left while on the diagonal."""
        return state[2]

    @property
    def protocol(self) -> Settings:
        """50 N episodes of one environment, with an update at each step."""
        lengths = {"total_timesteps": 50 * self.size**2, "eval_every": 10 * self.size}
        return lengths | {"num_envs": 1, "steps_per_update": 1.0, "eval_episodes": 1}

    def solved_at(self, returns: Any, evaluations: Any) -> int | None:
        """The first evaluation at which the vote reaches the treasure. Under noise, none."""
        if self.stochastic:
            return None
        solved = evaluations["episode"][evaluations["return"] > SOLVED_RETURN]
        return int(solved[0]) if len(solved) else None
