"""Counts of the values that a frame's single elements have had.

A frame may be new in every episode while its parts are not. Their counts carry over from one
layout to the next: an open door stays rare until doors have been opened.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from bdqn_jax.networks.encoding import one_hot
from bdqn_jax.spaces.observations import Field, Space, zeros
from bdqn_jax.types import Number, Tree

PIXELS, SHADES = 1_024, 8
"""So many of an image's bytes are looked at, each as one of so many shades."""
GOLDEN_RATIO = (1 + 5**0.5) / 2


class ElementCounts(NamedTuple):
    """V is the number of values, over all elements."""

    seen: Float[Array, "V"]
    tried: Float[Array, "V A"]


@dataclasses.dataclass(frozen=True)
class Elements:
    """Counts the categories in a frame that has several, and the pixels of images of bytes."""

    space: Space
    num_actions: int

    @staticmethod
    def counts(field: Field) -> bool:
        """Whether a field has elements to count."""
        return len(field.sizes) > 1 or (field.is_image and field.dtype == "uint8")

    def init(self) -> ElementCounts:
        """No counts."""
        size = self._present(zeros(self.space, 1)).shape[1]
        return ElementCounts(*(jnp.zeros(x, jnp.float32) for x in (size, (size, self.num_actions))))

    def observe(
        self,
        state: ElementCounts,
        obs: Tree,
        action: Int[Array, "E"],
        next_obs: Tree,
        steps: Number,
    ) -> tuple[ElementCounts, Float[Array, "E"]]:
        """The next counts, and each next frame's rarity. Its square averages 1 over all `steps`."""
        present, taken = self._present(next_obs), jax.nn.one_hot(action, self.num_actions)
        seen = state.seen + present.sum(axis=0)
        rarity = jnp.sqrt(present @ (1 / jnp.maximum(seen, 1)) * steps / (seen > 0).sum())
        return ElementCounts(seen, state.tried + self._present(obs).T @ taken), rarity

    def doubt(self, state: ElementCounts, obs: Tree) -> Float[Array, "E A"]:
        """High for an action that has seldom been tried beside something in the frame."""
        return jnp.sqrt(self._present(obs) @ (1 / (1 + state.tried)))

    def _present(self, obs: Tree) -> Float[Array, "E V"]:
        pairs = zip(jax.tree.leaves(self.space), jax.tree.leaves(obs), strict=True)
        parts = [(one_hot if f.sizes else _shades)(f, x) for f, x in pairs if self.counts(f)]
        return jnp.concatenate(parts, axis=1)


def _shades(field: Field, images: Array) -> Float[Array, "E V"]:
    """Multiples of the golden ratio spread evenly, and line up with no row or column."""
    places = (np.arange(PIXELS) * GOLDEN_RATIO % 1 * math.prod(field.shape)).astype(np.int32)
    shades = images.reshape(len(images), -1)[:, places] // (256 // SHADES)
    return jax.nn.one_hot(shades, SHADES, axis=1).reshape(len(images), -1)
