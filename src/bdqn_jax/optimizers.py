"""The named optimisers, and the step that applies one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from bdqn_jax.config import Config
from bdqn_jax.errors import BdqnError
from bdqn_jax.networks.ensemble import Ensemble, Params
from bdqn_jax.types import Tree

ADAM_DECAYS = 0.9, 0.999


class RowGradient(NamedTuple):
    """The gradient of a look-up table, which is zero outside the rows that a batch read."""

    rows: Int[Array, "B"]
    values: Float[Array, "B ..."]

    def added_to(self, table: Array) -> Array:
        """The table plus this gradient."""
        return table.at[self.rows].add(self.values, mode="promise_in_bounds")

    def whole_rows(self) -> Float[Array, "B ..."]:
        """For each entry, the sum over all entries that read the same row."""
        first = (self.rows[:, None] == self.rows[None]).argmax(axis=1)
        return self._replace(rows=first).added_to(jnp.zeros_like(self.values))[first]


class Reading(NamedTuple):
    """What the network read in a batch."""

    inputs: Tree
    used: Bool[Array, "B"]
    """Whether any head weighs the row."""


def named(config: Config) -> optax.GradientTransformation:
    """The optimiser that the settings choose."""
    rate, eps = config.learning_rate, config.optimizer_eps
    if config.optimizer == "adam":
        return optax.adam(rate, *ADAM_DECAYS, eps=eps)
    return optax.rmsprop(rate, decay=0.95, eps=eps, centered=True)


class Optimizer:
    """An optax transformation of all parameters, which sees dense gradients."""

    def __init__(self, config: Config, given: optax.GradientTransformation | None) -> None:
        self.config, self._transformation = config, given or named(config)
        if config.max_grad_norm:
            clip = optax.clip_by_global_norm(config.max_grad_norm)
            self._transformation = optax.chain(clip, self._transformation)

    def init(self, params: Params) -> Tree:
        """The optimiser's first state."""
        return self._transformation.init(params)

    def step(
        self, params: Params, state: Tree, grads: Params, read: Reading
    ) -> tuple[Params, Tree]:
        """Move against `grads`, whose table is a `RowGradient`."""
        if params.table is not None:
            grads = grads._replace(table=_rows(grads).added_to(jnp.zeros_like(params.table)))
        updates, state = self._transformation.update(grads, state, params)
        return optax.apply_updates(params, _after(grads, updates)), state


class Moments(NamedTuple):
    """Adam's state for a table. A row's moments are as they were when it was last read."""

    mean: Array
    root_mean_square: Array
    idle: Int[Array, "N"]
    """Updates since each row was read."""
    updates: Int[Array, ""]


class RowAdam(Optimizer):
    """Adam, to rounding, in one pass over the table: an idle row's moments only decay."""

    def init(self, params: Params) -> Tree:
        """The table's moments stand beside the other parameters' state."""
        zeros, idle = jnp.zeros_like(params.table), jnp.zeros(len(params.table), jnp.int32)
        moments = Moments(zeros, jnp.copy(zeros), idle, jnp.int32(0))
        return super().init(_without_table(params)), moments

    def step(
        self, params: Params, state: Tree, grads: Params, read: Reading
    ) -> tuple[Params, Tree]:
        """Bring the rows that were read up to date, and then move every row."""
        (b1, b2), (mean, rms, idle, count) = ADAM_DECAYS, state[1]
        rows, gradient = _rows(grads).rows, _rows(grads).whole_rows()
        idle, count = jnp.minimum(idle, 2**30) + 1, optax.safe_increment(count)

        def decay(factor: float, steps: Array) -> Array:
            return jnp.expand_dims(factor**steps, range(1, mean.ndim))

        squares = decay(b2, idle[rows]) * rms[rows] ** 2 + (1 - b2) * gradient**2
        mean = mean.at[rows].set(decay(b1, idle[rows]) * mean[rows] + (1 - b1) * gradient)
        rms, idle = rms.at[rows].set(jnp.sqrt(squares)), idle.at[rows].set(0)
        root = jnp.sqrt(1 - b2**count)
        rate = _after(grads, self.config.learning_rate * root / (1 - b1**count))
        scale = decay(b2**0.5, idle) * rms + self.config.optimizer_eps * root
        table = params.table - rate * decay(b1, idle) * mean / scale
        rest, others = super().step(_without_table(params), state[0], _without_table(grads), read)
        return rest._replace(table=table), (others, Moments(mean, rms, idle, jnp.asarray(count)))


class InputSteps(Optimizer):
    """Gradient descent on the first layer, with each input's step divided by its use in the batch.

    So a rare input is fitted as fast as a common one, and a fitted one is left in peace.
    """

    def init(self, params: Params) -> Tree:
        """The first layer needs no state."""
        return super().init(_without_first_layer(params))

    def step(
        self, params: Params, state: Tree, grads: Params, read: Reading
    ) -> tuple[Params, Tree]:
        """The other layers follow the usual optimiser."""
        others = _without_first_layer(params), state, _without_first_layer(grads)
        rest, state = super().step(*others, read)
        rate = _after(grads, self.config.input_rate)
        if params.table is not None:
            rows = _rows(grads)
            use = ((rows.rows[:, None] == rows.rows[None]) & read.used[None]).mean(axis=1)
            steps = jax.vmap(jnp.multiply)(rows.values, jnp.where(use > 0, -rate / use, 0))
            return rest._replace(table=rows._replace(values=steps).added_to(params.table)), state
        # Weighted by each example's size, so that inputs which move together do not overshoot.
        sizes = jnp.abs(read.inputs) * read.used[:, None]
        use = (sizes * sizes.sum(axis=1, keepdims=True)).mean(axis=0)
        kernel = params.heads.kernel - grads.heads.kernel * jnp.where(use > 0, rate / use, 0)
        return rest._replace(heads=rest.heads._replace(kernel=kernel)), state


def choose(config: Config, given: optax.GradientTransformation | None, net: Ensemble) -> Optimizer:
    """The way of stepping that suits the settings. A user's optimiser steps every parameter."""
    if given is not None:
        return Optimizer(config, given)
    if config.input_rate:
        if not net.starts_with_heads:
            raise BdqnError("input_rate is for built-in heads without a torso. Set it to 0.")
        return InputSteps(config, None)
    plain_adam = config.optimizer == "adam" and not config.max_grad_norm
    return (RowAdam if net.looks_up and plain_adam else Optimizer)(config, None)


def _rows(grads: Params) -> RowGradient:
    assert isinstance(grads.table, RowGradient)
    return grads.table


def _without_table(params: Params) -> Params:
    return params._replace(table=None)


def _without_first_layer(params: Params) -> Params:
    return params._replace(table=None, heads=params.heads._replace(kernel=None))


def _after(grads: Params, updates: Tree) -> Tree:
    """The same updates, but on the CPU made to wait for every gradient.

    The backward pass reads the old parameters. Unless it visibly ends before they are
    overwritten, XLA's CPU backend copies them all first, in every update.
    """

    def one_unless_nan(corners: list[Array]) -> Array:
        total = jnp.array(corners).sum()
        return jnp.where(jnp.isnan(total), total, 1.0)

    corners = [g[(0,) * g.ndim].astype(jnp.float32) for g in jax.tree.leaves(grads) if g.size]
    one = lax.platform_dependent(corners, cpu=one_unless_nan, default=lambda _: jnp.float32(1))
    return jax.tree.map(lambda update: update * one, updates)
