"""What the networks are told of the episode so far, where an observation is a partial view.

Without it, one room looks like the next, and a door that was just shut like one never opened.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from bdqn_jax.core.cells import hashes
from bdqn_jax.core.memory import Memory
from bdqn_jax.spaces.observations import Field, Space
from bdqn_jax.types import Tree

THINGS = 127
"""Flags for things. Beyond so many, some share one. A prime keeps clear of categories' sizes."""
AGES = 1, 2, 3, 5, 9, 17, 33
"""Each has a flag, for whether the newest thing was first seen within so many frames."""


@dataclasses.dataclass(frozen=True)
class Recall:
    """A thing is one place's categories in a grid, such as (door, red, open), wherever it is."""

    space: Space
    """Of one frame."""
    num_actions: int

    @property
    def size(self) -> int:
        """How many flags there are."""
        return THINGS + len(AGES) + 2 * self.num_actions + 1

    def things(self, frames: Tree) -> Bool[Array, "E things"]:
        """Those in view."""
        pairs = zip(jax.tree.leaves(self.space), jax.tree.leaves(frames), strict=True)
        numbers = jnp.concatenate([_numbers(f, x) for f, x in pairs if f.is_view], axis=1)
        return jax.nn.one_hot(numbers % THINGS, THINGS, dtype=bool).any(axis=1)

    def __call__(self, memory: Memory, frames: Tree) -> Bool[Array, "E size"]:
        """The things seen, the newest age, the last action, and those tried at this frame."""
        ages = memory.ages_with(self.things(frames))
        newest = ages.min(axis=1, keepdims=True, where=ages > 0, initial=AGES[-1] + 1)
        last = jax.nn.one_hot(memory.last_action, self.num_actions, dtype=bool)
        tried = memory.repeats(hashes(frames), self.num_actions) > 0
        flags = ages > 0, newest <= np.array([AGES]), last, tried, tried.any(axis=1, keepdims=True)
        return jnp.concatenate(flags, axis=1)


def discoveries(recalled: Bool[Array, "E 2 size"]) -> Int[Array, "E"]:
    """How many things a step showed for the first time in its episode."""
    return (recalled[:, 1, :THINGS] & ~recalled[:, 0, :THINGS]).sum(axis=1)


def _numbers(field: Field, frames: Array) -> Int[Array, "E places"]:
    """Each place's categories, read as the digits of one number."""
    depth = field.shape[-1]
    sizes = np.reshape(field.sizes, (-1, depth)).max(axis=0).tolist()
    units = [math.prod(sizes[n + 1 :]) % THINGS for n in range(depth)]
    return frames.reshape(len(frames), -1, depth).astype(jnp.int32) @ np.array(units, np.int32)
