"""The named optimisers, and the step that applies one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from bdqn_jax.config import Config
from bdqn_jax.networks.ensemble import Params


class RowGradient(NamedTuple):
    """The gradient of a look-up table, which is zero outside the rows that a batch read."""

    rows: Int[Array, "B"]
    values: Float[Array, "B ..."]

    def dense(self, table: Array) -> Array:
        """The same gradient in the table's shape."""
        return jnp.zeros_like(table).at[self.rows].add(self.values, mode="promise_in_bounds")


def named(config: Config) -> optax.GradientTransformation:
    """The optimiser that the settings choose."""
    rate, eps = config.learning_rate, config.optimizer_eps
    if config.optimizer == "adam":
        return optax.adam(rate, eps=eps)
    return optax.rmsprop(rate, decay=0.95, eps=eps, centered=True)


class Optimizer:
    """An optax transformation applied to an ensemble. Row-sparse gradients end here."""

    def __init__(self, config: Config, given: optax.GradientTransformation | None) -> None:
        self.transformation = given or named(config)
        if config.max_grad_norm:
            clip = optax.clip_by_global_norm(config.max_grad_norm)
            self.transformation = optax.chain(clip, self.transformation)

    def init(self, params: Params) -> optax.OptState:
        """The optimiser's first state."""
        return self.transformation.init(params)

    def step(
        self, params: Params, state: optax.OptState, grads: Params, rows: RowGradient | None
    ) -> tuple[Params, optax.OptState]:
        """Move the parameters against `grads`, and the table against `rows`."""
        if rows is not None and params.table is not None:
            grads = grads._replace(table=rows.dense(params.table))
        updates, state = self.transformation.update(grads, state, params)
        return optax.apply_updates(params, _after(grads, updates)), state


def _after(grads: Params, updates: Params) -> Params:
    """The same updates, but on the CPU made to wait for every gradient.

    The backward pass reads the old parameters. Unless it visibly ends before they are
    overwritten, XLA's CPU backend copies them all first, in every update.
    """

    def one_unless_nan(corners: list[Array]) -> Array:
        total = jnp.stack(corners).sum()
        return jnp.where(jnp.isnan(total), total, 1.0)

    corners = [grad[(0,) * grad.ndim].astype(jnp.float32) for grad in jax.tree.leaves(grads)]
    one = lax.platform_dependent(corners, cpu=one_unless_nan, default=lambda _: jnp.float32(1))
    return jax.tree.map(lambda update: update * one, updates)
