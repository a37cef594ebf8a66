"""How the parameters move against a loss's gradient."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float

from bdqn_jax.core.values import Weights
from bdqn_jax.networks.ensemble import Ensemble, Params
from bdqn_jax.types import Batch, Number, Tree

LossOfParams = Callable[[Params, Tree], tuple[Float[Array, ""], Tree]]
"""(parameters, the network's inputs) -> (loss, anything else)."""


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """An optax transformation of all parameters, which sees dense gradients."""

    network: Ensemble
    transformation: optax.GradientTransformation
    max_grad_norm: Number = None

    def init(self, params: Params) -> Tree:
        """The optimiser's first state."""
        return self.transformation.init(self.transformed(params))

    def transformed(self, params: Params) -> Params:
        """The parameters that are the transformation's to move."""
        return params

    def step(
        self, weights: Weights, state: Tree, loss: LossOfParams, batch: Batch
    ) -> tuple[Params, Tree, Tree]:
        """The next parameters and state, and whatever else the loss gave."""
        grads, found = self.gradients(weights, loss, batch)
        return *self.transform(weights.params, state, grads), found

    def followed(
        self, state: Tree, rule: Callable[[Array, Array], Array], copy: Params, params: Params
    ) -> Params:
        """A copy of the parameters, after `rule` has moved each of its values towards theirs."""
        return jax.tree.map(rule, copy, params)

    def gradients(self, weights: Weights, loss: LossOfParams, batch: Batch) -> tuple[Params, Tree]:
        """The gradient of every parameter, clipped if asked."""

        def whole(params: Params) -> Tree:
            seen = weights.statistics, batch.obs, batch.recalled_at(0)
            return loss(params, self.network.inputs(params, *seen))

        grads, found = jax.grad(whole, has_aux=True)(weights.params)
        if self.max_grad_norm is not None:
            grads, _ = optax.clip_by_global_norm(self.max_grad_norm).update(grads, ())
        return grads, found

    def transform(self, params: Params, state: Tree, grads: Tree) -> tuple[Params, Tree]:
        """Move the `transformed` parameters, and give those alone."""
        params, own = self.transformed(params), self.transformed(grads)
        updates, state = self.transformation.update(own, state, params)
        return optax.apply_updates(params, once_computed(own, updates)), state


@dataclasses.dataclass(frozen=True)
class InputSteps(Optimizer):
    """Gradient descent on the first layer, with each input's step divided by its use in the batch.

    So a rare input is fitted as fast as a common one, and a fitted one is left in peace.
    """

    rate: Number = 0.1

    def transformed(self, params: Params) -> Params:
        """All but the first layer."""
        return params._replace(table=None, heads=params.heads._replace(kernel=None))

    def step(
        self, weights: Weights, state: Tree, loss: LossOfParams, batch: Batch
    ) -> tuple[Params, Tree, Tree]:
        """The other layers follow the transformation."""
        params, (grads, found) = weights.params, self.gradients(weights, loss, batch)
        rest, state = self.transform(params, state, grads)
        # Weighted by each example's size, so that inputs which move together do not overshoot.
        sizes = jnp.abs(self.network.encoded(weights.statistics, batch.obs, batch.recalled_at(0)))
        sizes *= batch.mask.any(axis=1, keepdims=True)
        use = (sizes * sizes.sum(axis=1, keepdims=True)).mean(axis=0)
        rates = once_computed(grads, self.rate) / jnp.where(use > 0, use, 1)
        if self.network.looks_up:
            table = params.table - grads.table * rates[:, None, None]
            return rest._replace(table=table), state, found
        kernel = params.heads.kernel - grads.heads.kernel * rates[None, None]
        return rest._replace(heads=rest.heads._replace(kernel=kernel)), state, found


def once_computed(grads: Tree, updates: Tree) -> Tree:
    """The same updates, but on the CPU made to wait for every gradient.

    The backward pass reads the old parameters. Unless it visibly ends before they are
    overwritten, XLA's CPU backend copies them all first, in every update.
    """

    def always_one(corners: list[Array]) -> Array:
        total = jnp.array(corners).sum()
        return jnp.where((total < 0) & (total > 0), 0.0, 1.0).astype(jnp.float32)

    corners = [g[(0,) * g.ndim].astype(jnp.float32) for g in jax.tree.leaves(grads) if g.size]
    one = lax.platform_dependent(corners, cpu=always_one, default=lambda _: jnp.float32(1))
    return jax.tree.map(lambda update: update * one, updates)
