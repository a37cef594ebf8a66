"""What an episode has done so far, so that a policy can tell when it is going round in circles."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from bdqn_jax.types import Number

LENGTH = 256


class Memory(NamedTuple):
    """Each environment's latest steps, the newest first. No observation has the hash 0."""

    hashes: UInt32[Array, "E length"]
    actions: Int[Array, "E length"]

    @classmethod
    def empty(cls, *batch: int) -> "Memory":
        """At an episode's start."""
        return cls(*(jnp.zeros((*batch, LENGTH), kind) for kind in (jnp.uint32, jnp.int32)))

    def cleared(self, where: Bool[Array, "E"]) -> "Memory":
        """With some environments' steps forgotten."""
        return self._replace(hashes=jnp.where(where[:, None], 0, self.hashes))

    def repeats(self, hashes: UInt32[Array, "E"], num_actions: int) -> Float[Array, "E A"]:
        """How often each action was taken at these very observations."""
        actions = jnp.where(self.hashes == hashes[:, None], self.actions, -1)
        return jax.nn.one_hot(actions, num_actions, axis=1).sum(axis=2)

    def after(self, hashes: UInt32[Array, "E"], action: Int[Array, "E"]) -> "Memory":
        """With one more step."""
        pairs = zip((hashes, action), self, strict=True)
        return Memory(*(jnp.concatenate([new[:, None], old[:, :-1]], axis=1) for new, old in pairs))


def discouraged(q: Float[Array, "E K A"], repeats: Float[Array, "E A"], penalty: Number) -> Array:
    """Each repeat costs an action a part of the best value, so near ties give way first."""
    return q - penalty * jnp.abs(q.max(axis=2, keepdims=True)) * repeats[:, None]
