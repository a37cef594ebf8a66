"""Deep Sea (Osband et al. 2019, as in bsuite): one path in 2^N leads to the treasure."""

import dataclasses
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from bdqn_jax.envs.pure import Task
from bdqn_jax.errors import BdqnError
from bdqn_jax.types import Key, Tree

MAX_SIZE = 2**15
SOLVED_RETURN = 0.9


@dataclasses.dataclass(frozen=True)
class DeepSea(Task):
    """An N x N grid, descended a row per step. Right costs 0.01/N, and pays 1 in the last column.

    The observation is the cell's index, row * N + column.
    """

    mapping_seed: int | None = None
    """Give every seed bsuite's action map for this value; its sweep uses 42."""

    def __post_init__(self) -> None:
        if self.size > MAX_SIZE:
            raise BdqnError(f"Deep Sea's cells are indexed in 32 bits: keep N within {MAX_SIZE}.")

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
        return (0, 0), 0

    def step(self, key: Key, state: Tree, action: Int[Array, ""], layout: Tree) -> Any:
        """Sink one row. Below the last, the observation stays on the last row."""
        row, column = state
        last = self.size - 1
        right = action == layout[row, column]
        reward = right * ((column == last) - 0.01 / self.size)
        column = jnp.clip(column + jnp.where(right, 1, -1), 0, last)
        obs = jnp.minimum(row + 1, last) * self.size + column
        return (row + 1, column), obs, reward, row == last, False

    def suggested(self) -> dict[str, Any]:
        """50 N episodes, and an evaluation after every tenth."""
        steps = 50 * self.size**2
        return {"preset": "deep-sea", "total_timesteps": steps, "eval_every": 10 * self.size}

    def solved_at(self, returns: Any, evaluations: Any) -> int | None:
        """The first evaluation at which the vote reaches the treasure."""
        solved = evaluations["episode"][evaluations["return"] > SOLVED_RETURN]
        return int(solved[0]) if len(solved) else None
