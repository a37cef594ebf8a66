"""Priors and optimisers for a network whose first layer is a look-up table.

Each equals its general form to rounding. A batch reads few rows, so the table's gradient is
taken for those rows alone, and never made dense.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from bdqn_jax.core.optimizers import InputSteps, LossOfParams, Optimizer, once_computed
from bdqn_jax.core.priors import Prior
from bdqn_jax.core.rows import RowsRead, changed
from bdqn_jax.core.values import Weights
from bdqn_jax.networks.encoding import FieldStatistics
from bdqn_jax.networks.ensemble import Params
from bdqn_jax.types import Batch, Key, Number, Tree

ADAM_DECAYS = 0.9, 0.999


class TabulatedPrior(Prior):
    """Priors that are computed once for every observation."""

    def init(self, key: Key) -> Tree:
        """Their values, [N, K, A]."""
        space = self.network.encoder.space
        every = space.starts[0] + jnp.arange(space.sizes[0])
        return {"values": super().values(super().init(key), {}, every)}

    def values(self, weights: Tree, statistics: FieldStatistics, obs: Tree) -> Array:
        """[B, K, A], scaled."""
        return weights["values"][self.network.rows(obs)]


class Moments(NamedTuple):
    """Adam's state for a table. A row's moments are as they were when it was last read."""

    mean: Array
    root_mean_square: Array
    idle: Int[Array, "N"]
    """Updates since each row was read."""
    updates: Int[Array, ""]
    read: RowsRead | None


@dataclasses.dataclass(frozen=True)
class RowAdam(Optimizer):
    """Adam in one pass over the table: an idle row's moments only decay."""

    rate: Number = 1e-3
    eps: Number = 1e-8

    def transformed(self, params: Params) -> Params:
        """All but the table."""
        return params._replace(table=None)

    def init(self, params: Params) -> Tree:
        """The table's moments stand beside the other parameters' state."""
        zeros, idle = jnp.zeros_like(params.table), jnp.zeros(len(params.table), jnp.int32)
        moments = Moments(zeros, jnp.copy(zeros), idle, jnp.int32(0), RowsRead.empty(zeros))
        return super().init(params), moments

    def followed(
        self, state: Tree, rule: Callable[[Array, Array], Array], copy: Params, params: Params
    ) -> Params:
        """A row that was never read is still the same in both."""
        rest = super().followed(state, rule, self.transformed(copy), self.transformed(params))
        return rest._replace(table=changed(state[1].read, rule, copy.table, params.table))

    def step(
        self, weights: Weights, state: Tree, loss: LossOfParams, batch: Batch
    ) -> tuple[Params, Tree, Tree]:
        """Bring the rows that were read up to date, and then move all that ever were."""
        (b1, b2), (mean, rms, idle, count, read) = ADAM_DECAYS, state[1]
        params, rows = weights.params, self.network.rows(batch.obs)
        grads, found = _row_gradients(params, rows, loss)
        gradient = _totals(rows, grads.table)
        read, count = read and read.including(rows), optax.safe_increment(count)
        idle = changed(read, lambda own: jnp.minimum(own, 2**30) + 1, idle)

        def decay(factor: float, steps: Array) -> Array:
            return jnp.expand_dims(factor**steps, range(1, mean.ndim))

        squares = decay(b2, idle[rows]) * rms[rows] ** 2 + (1 - b2) * gradient**2
        mean = mean.at[rows].set(decay(b1, idle[rows]) * mean[rows] + (1 - b1) * gradient)
        rms, idle = rms.at[rows].set(jnp.sqrt(squares)), idle.at[rows].set(0)
        root = jnp.sqrt(1 - b2**count)
        rate = once_computed(grads, self.rate * root / (1 - b1**count))

        def moved(table: Array, mean: Array, rms: Array, idle: Array) -> Array:
            scale = decay(b2**0.5, idle) * rms + self.eps * root
            return table - rate * decay(b1, idle) * mean / scale

        table = changed(read, moved, params.table, mean, rms, idle)
        rest, others = self.transform(params, state[0], grads)
        moments = Moments(mean, rms, idle, jnp.asarray(count), read)
        return rest._replace(table=table), (others, moments), found


class SparseAdam(RowAdam):
    """Adam on the rows that were read, so that the others cost nothing."""

    def step(
        self, weights: Weights, state: Tree, loss: LossOfParams, batch: Batch
    ) -> tuple[Params, Tree, Tree]:
        """A row that is read twice gets the same new values twice."""
        (b1, b2), (mean, rms, idle, count, read) = ADAM_DECAYS, state[1]
        params, rows = weights.params, self.network.rows(batch.obs)
        grads, found = _row_gradients(params, rows, loss)
        gradient, count = _totals(rows, grads.table), optax.safe_increment(count)
        mean = mean.at[rows].set(b1 * mean[rows] + (1 - b1) * gradient)
        rms = rms.at[rows].set(jnp.sqrt(b2 * rms[rows] ** 2 + (1 - b2) * gradient**2))
        root = jnp.sqrt(1 - b2**count)
        rate = once_computed(grads, self.rate * root / (1 - b1**count))
        moved = params.table[rows] - rate * mean[rows] / (rms[rows] + self.eps * root)
        rest, others = self.transform(params, state[0], grads)
        moments = Moments(mean, rms, idle, jnp.asarray(count), read and read.including(rows))
        return rest._replace(table=params.table.at[rows].set(moved)), (others, moments), found


class RowInputSteps(InputSteps):
    """`InputSteps` on the rows that were read. A row's use is its frequency in the batch."""

    def step(
        self, weights: Weights, state: Tree, loss: LossOfParams, batch: Batch
    ) -> tuple[Params, Tree, Tree]:
        """The other layers follow the transformation."""
        params, rows = weights.params, self.network.rows(batch.obs)
        grads, found = _row_gradients(params, rows, loss)
        rest, state = self.transform(params, state, grads)
        use = ((rows[:, None] == rows[None]) & batch.mask.any(axis=1)[None]).mean(axis=1)
        rates = jnp.where(use > 0, once_computed(grads, self.rate) / use, 0)
        table = _add(params.table, rows, -rates[:, None, None] * grads.table)
        return rest._replace(table=table), state, found


def _row_gradients(params: Params, rows: Int[Array, "B"], loss: LossOfParams) -> Tree:
    """Gradients whose table has a row for each of the batch, and whatever else the loss gave."""
    read = params._replace(table=params.table[rows])
    return jax.grad(lambda own: loss(own, own.table), has_aux=True)(read)


def _totals(rows: Int[Array, "B"], values: Float[Array, "B ..."]) -> Array:
    """For each of the batch, the sum of the values of all that share its row."""
    first = (rows[:, None] == rows[None]).argmax(axis=1)
    return _add(jnp.zeros_like(values), first, values)[first]


def _add(table: Array, rows: Int[Array, "B"], values: Float[Array, "B ..."]) -> Array:
    return table.at[rows].add(values, mode="promise_in_bounds")
