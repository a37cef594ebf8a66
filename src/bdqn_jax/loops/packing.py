"""A pytree as few arrays, because a call from Python pays for each array that it passes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from bdqn_jax.parallel.placement import on
from bdqn_jax.types import Tree

SMALL = 4_096
"""Up to so many values a seed, copying an array costs less than passing it."""

Leaves = dict[int, Any]
"""Some leaves, by their places in the tree."""


class Packed(NamedTuple):
    """All of a tree's leaves."""

    small: dict[str, Any]
    """For each dtype, its small leaves end to end."""
    large: Leaves


class Packing:
    """Packs trees `like` one whose leaves have the seed axis first. It copies only small leaves."""

    def __init__(self, like: Tree, by_seed: NamedSharding) -> None:
        leaves, self._structure = jax.tree.flatten(like)
        self.small: Leaves = {
            place: leaf
            for place, leaf in enumerate(leaves)
            if math.prod(leaf.shape[1:]) <= SMALL
            and leaf.sharding.is_equivalent_to(by_seed, leaf.ndim)
        }
        self.shapes = self.pack(like, lambda small: on(by_seed, jax.eval_shape(self.join, small)))

    def pack(self, tree: Tree, join: Callable[[Leaves], Any] | None = None) -> Packed:
        """Outside a program, give it a compiled `join`."""
        leaves = dict(enumerate(jax.tree.leaves(tree)))
        small = {place: leaves.pop(place) for place in self.small}
        return Packed((join or self.join)(small), leaves)

    def unpack(self, packed: Packed, split: Callable[[Any], Leaves] | None = None) -> Tree:
        """The inverse of `pack`."""
        leaves = (split or self.split)(packed.small) | packed.large
        return jax.tree.unflatten(self._structure, [leaves[place] for place in sorted(leaves)])

    def join(self, leaves: Leaves) -> dict[str, Any]:
        """The small leaves as one [S, N] for each dtype."""
        rows: dict[str, list[Any]] = {}
        for place, like in self.small.items():
            rows.setdefault(str(like.dtype), []).append(leaves[place].reshape(like.shape[0], -1))
        return {dtype: jnp.concatenate(own, axis=1) for dtype, own in rows.items()}

    def split(self, joined: dict[str, Any]) -> Leaves:
        """The inverse of `join`."""
        leaves, ends = {}, dict.fromkeys(joined, 0)
        for place, like in self.small.items():
            start = ends[dtype := str(like.dtype)]
            ends[dtype] += math.prod(like.shape[1:])
            leaves[place] = joined[dtype][:, start : ends[dtype]].reshape(like.shape)
        return leaves
