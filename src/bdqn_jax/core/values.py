"""Q-values: each head's trained network plus its prior."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from bdqn_jax.core.cells import Cells, CellsState, hashes
from bdqn_jax.core.memory import Memory
from bdqn_jax.core.priors import Prior
from bdqn_jax.core.recall import THINGS, Recall
from bdqn_jax.networks.encoding import FieldStatistics
from bdqn_jax.networks.ensemble import Ensemble, Params
from bdqn_jax.spaces import observations
from bdqn_jax.types import Key, Number, Tree


class Weights(NamedTuple):
    """All that Q-values depend on: what a policy keeps."""

    params: Params
    prior: Tree
    statistics: FieldStatistics
    cells: CellsState | None = None
    unit: Float[Array, ""] | None = None
    """The reward that a value of 1 stands for, if rewards are normalised."""


@dataclasses.dataclass(frozen=True)
class QFunction:
    """An ensemble of Q-functions."""

    network: Ensemble
    prior: Prior | None = None
    cells: Cells | None = None
    has_unit: bool = False
    recall: Recall | None = None

    def init(self, key: Key) -> Weights:
        """Fresh weights."""
        params_key, prior_key = jax.random.split(key)
        prior = self.prior.init(prior_key) if self.prior else None
        params, unit = self.network.init(params_key), jnp.float32(0) if self.has_unit else None
        if self.cells:
            shape = self.cells.fine_rows, self.network.num_actions
            params = params._replace(cell_values=jnp.zeros(shape, jnp.float32))
        cells = self.cells.init() if self.cells else None
        return Weights(params, prior, self.network.encoder.init(), cells, unit)

    def __call__(
        self,
        weights: Weights,
        obs: Tree,
        key: Key | None = None,
        cells: Array | None = None,
        recalled: Array | None = None,
    ) -> Array:
        """[B, K, A] for a batch of observations, in `unit`s. Layers are noisy only with a `key`.

        If nothing is `recalled`, each observation begins its episode.
        """
        if self.recall and recalled is None:
            frames = observations.latest(self.recall.space, obs)
            recalled = self.recall(self.new_memory(len(jax.tree.leaves(obs)[0])), frames)
        inputs = self.network.inputs(weights.params, weights.statistics, obs, recalled)
        return self.network.values(weights.params, inputs, key) + self.added(weights, obs, cells)

    def in_rewards(self, weights: Weights, obs: Tree) -> Float[Array, "B K A"]:
        """The values that users are shown."""
        return self(weights, obs) * unit_of(weights)

    def added(self, weights: Weights, obs: Tree, cells: Array | None = None) -> Array | float:
        """What joins the networks' values: priors, cells' values, and NaN for a bad index."""
        values = self.prior.values(weights.prior, weights.statistics, obs) if self.prior else 0.0
        if self.cells:
            cells = self.find_cells(weights, obs) if cells is None else cells
            rows = weights.params.cell_values.at[cells].get(mode="fill", fill_value=0)
            values += rows.sum(axis=1, keepdims=True)
        if observations.is_index(space := self.network.encoder.space):
            return jnp.where(observations.are_valid(space, obs)[:, None, None], values, jnp.nan)
        return values

    def find_cells(self, weights: Weights, obs: Tree) -> Int[Array, "B F"] | None:
        """The fine cells of each observation's latest frame."""
        if self.cells is None or weights.cells is None:
            return None
        frames = observations.latest(self.cells.encoder.space, obs)
        return self.cells.find(weights.cells, weights.statistics, frames)

    def new_memory(self, count: int) -> Memory:
        """The memory of `count` episodes that are about to begin."""
        return Memory.empty(count, THINGS if self.recall else 0)

    def remember(self, memory: Memory, frames: Tree, action: Int[Array, "E"]) -> Memory:
        """The memory once these actions have been taken at these frames."""
        things = self.recall.things(frames) if self.recall else None
        return memory.after(hashes(frames), action, things)


def unit_of(weights: Weights) -> Number:
    """The reward that a value of 1 stands for. Until there is a reward, any would do."""
    return 1.0 if weights.unit is None else jnp.where(weights.unit > 0, weights.unit, 1)
