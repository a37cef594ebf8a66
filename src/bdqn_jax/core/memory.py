"""What an episode has seen and done so far, for `recall` and the penalty on repeats."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from bdqn_jax.types import Number

LENGTH = 256


class Memory(NamedTuple):
    """Each environment's latest steps, the newest first. No frame has the hash 0."""

    hashes: UInt32[Array, "E length"]
    actions: Int[Array, "E length"]
    ages: Any = None
    """With `recall`, the frames since each thing was first seen, that one included; else 0."""

    @classmethod
    def empty(cls, count: int, things: int = 0) -> "Memory":
        """At the start of `count` episodes."""
        steps = (jnp.zeros((count, LENGTH), kind) for kind in (jnp.uint32, jnp.int32))
        return cls(*steps, jnp.zeros((count, things), jnp.int32) if things else None)  # type: ignore[call-arg]

    @property
    def last_action(self) -> Int[Array, "E"]:
        """-1 before the first."""
        return jnp.where(self.hashes[:, 0] == 0, -1, self.actions[:, 0])

    def ages_with(self, things: Bool[Array, "E things"]) -> Int[Array, "E things"]:
        """At the next frame, if it shows these things."""
        return jnp.where(self.ages > 0, self.ages + 1, things)

    def cleared(self, where: Bool[Array, "E"]) -> "Memory":
        """With some environments' steps forgotten."""
        return jax.tree.map(lambda x: jnp.where(where[:, None], jnp.zeros_like(x), x), self)

    def repeats(self, hashes: UInt32[Array, "E"], num_actions: int) -> Float[Array, "E A"]:
        """How often each action was taken at these very frames."""
        actions = jnp.where(self.hashes == hashes[:, None], self.actions, -1)
        return jax.nn.one_hot(actions, num_actions, axis=1).sum(axis=2)

    def after(
        self, hashes: UInt32[Array, "E"], action: Int[Array, "E"], things: Array | None = None
    ) -> "Memory":
        """With one more step, at a frame that showed these `things`."""
        pairs = (hashes, self.hashes), (action, self.actions)
        steps = (jnp.concatenate([new[:, None], old[:, :-1]], axis=1) for new, old in pairs)
        return Memory(*steps, None if things is None else self.ages_with(things))  # type: ignore[call-arg]


def discouraged(q: Float[Array, "E K A"], repeats: Float[Array, "E A"], penalty: Number) -> Array:
    """Each repeat costs an action a part of the best value, so near ties give way first."""
    return q - penalty * jnp.abs(q.max(axis=2, keepdims=True)) * repeats[:, None]
