"""Objectives: the loss that an update descends."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bdqn_jax.networks.ensemble import Params
from bdqn_jax.spaces import Sizes
from bdqn_jax.types import Batch, Key, Number, Tree


class Estimates(NamedTuple):
    """All heads' outputs for a batch, priors included. Gradients flow through all but targets."""

    td_loss: Float[Array, ""]
    """The masked loss of Bootstrapped DQN."""
    td_error: Float[Array, "B K"]
    q_taken: Float[Array, "B K"]
    target: Float[Array, "B K"]
    """`reward + gamma * discount * value`, with no gradient."""
    gamma: Number
    q: Float[Array, "B K A"]
    """At `batch.obs`."""
    params: Params
    q_values: Callable[[Tree], Float[Array, "B K A"]]
    """At any other observations. With `recall`, each is read as its episode's first."""
    target_values: Callable[[Tree], Float[Array, "B K A"]]
    """The target networks', likewise."""


class Objective:
    """The masked TD loss. Override any method; each is a pure function of the objective's state."""

    def init(self, key: Key, sizes: Sizes) -> Tree:
        """The first state."""
        return None

    def loss(
        self, state: Tree, key: Key, batch: Batch, estimates: Estimates
    ) -> tuple[Tree, Float[Array, ""], dict[str, Float[Array, ""]]]:
        """The next state, the loss to minimise, and any named numbers to log."""
        return state, estimates.td_loss, {}


@dataclasses.dataclass(frozen=True)
class Conservative(Objective):
    """Adds the penalty of conservative Q-learning (Kumar et al. 2020) to another objective."""

    inner: Objective
    weight: Number

    def init(self, key: Key, sizes: Sizes) -> Tree:
        """The other objective's state."""
        return self.inner.init(key, sizes)

    def loss(
        self, state: Tree, key: Key, batch: Batch, estimates: Estimates
    ) -> tuple[Tree, Float[Array, ""], dict[str, Float[Array, ""]]]:
        """Each head pays for how far its legal actions' values stand above the logged one's."""
        state, loss, extra = self.inner.loss(state, key, batch, estimates)
        legal = None if batch.action_mask is None else batch.action_mask[:, None]
        gap = jax.nn.logsumexp(estimates.q, axis=-1, where=legal) - estimates.q_taken
        penalty = jnp.where(batch.mask == 0, 0, batch.mask * gap).mean(axis=0).sum()
        return state, loss + self.weight * penalty, extra
