"""From a batch of observations to the floats that a network reads."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from bdqn_jax.networks.normalization import Statistics
from bdqn_jax.spaces.observations import Field, Space, restore
from bdqn_jax.types import Tree

FieldStatistics = dict[int, Statistics]
"""For each field that is normalised, by its place among the fields."""


@dataclasses.dataclass(frozen=True)
class Encoder:
    """Categories become one-hot. Quantities are normalised: images by channel, else by element."""

    space: Space
    keeps_images: bool = False
    """Whether images stay images. Without a large one, any grid counts as one."""
    normalize: bool = True
    byte_scale: float = 0.0
    """If not 0, bytes are divided by this and not normalised."""

    @functools.cached_property
    def fields(self) -> list[Field]:
        """The space's arrays, in order."""
        return jax.tree.leaves(self.space)

    @functools.cached_property
    def images(self) -> list[Field]:
        """The fields that are given to the network as [B, height, width, channels]."""
        grids = [field for field in self.fields if field.is_grid and self.keeps_images]
        return [field for field in grids if field.is_image] or grids

    def init(self) -> FieldStatistics:
        """The statistics of no observations."""
        return {
            place: Statistics.empty(self._frames(field, jnp.zeros((1, *field.shape))).shape[-1])
            for place, field in enumerate(self.fields)
            if self.normalize
            and not field.sizes
            and not (field.dtype == "uint8" and self.byte_scale)
        }

    def update(self, statistics: FieldStatistics, obs: Tree) -> FieldStatistics:
        """The statistics with a batch of observations, or of their single frames."""
        arrays, updated = jax.tree.leaves(obs), {}
        for place, old in statistics.items():
            x = self._frames(self.fields[place], arrays[place]).reshape(-1, len(old.low))
            updated[place] = (old.widened if self.fields[place] in self.images else old.updated)(x)
        return updated

    def __call__(self, statistics: FieldStatistics, obs: Tree) -> Array | list[Array]:
        """Each image, then all other fields as one [B, F]; a list, if that makes several."""
        pictures, vectors = [], []
        for place, (field, array) in enumerate(zip(self.fields, jax.tree.leaves(obs), strict=True)):
            if field.sizes:
                vectors.append(one_hot(field, array))
                continue
            x = self._scaled(field, statistics.get(place), array)
            if field in self.images:  # Stacked frames join the channels.
                pictures.append(jnp.moveaxis(x, 1, -2).reshape(len(x), *x.shape[2:4], -1))
            else:
                vectors.append(x.reshape(len(x), -1))
        parts = pictures + ([jnp.concatenate(vectors, axis=-1)] if vectors else [])
        if not pictures and len(statistics) == len(self.fields):
            # A network whose inputs are all 0, as a bandit's would be, has no priors or gradients.
            varied = jnp.array([(s.high > s.low).any() for s in statistics.values()]).any()
            return parts[0] + ~varied
        return parts[0] if len(parts) == 1 else parts

    def _scaled(self, field: Field, statistics: Statistics | None, array: Array) -> Array:
        if statistics is None:
            x = self._frames(field, array if field in self.images else restore(field, array))
            return x * (1 / (self.byte_scale or 255)) if field.dtype == "uint8" else x
        x = self._frames(field, array)
        scale = statistics.within_range if field in self.images else statistics.standardized
        return scale(x.reshape(-1, x.shape[-1])).reshape(x.shape)

    def _frames(self, field: Field, array: Array) -> Float[Array, "B frames ... F"]:
        """Floats whose last axis runs over an image's channels, or else a frame's elements."""
        frame = field.frame_shape
        if field not in self.images:
            return array.astype(jnp.float32).reshape(len(array), -1, math.prod(frame))
        array = restore(field, array).astype(jnp.float32).reshape(len(array), -1, *frame)
        if len(frame) == 2:
            return array[..., None]
        channels_first = frame[0] < frame[2] and (frame[1] == frame[2] or frame[0] < frame[1])
        return jnp.moveaxis(array, 2, -1) if channels_first else array


def one_hot(field: Field, array: Shaped[Array, "B ..."]) -> Float[Array, "B F"]:
    """A field of categories, with an input for each value of each element."""
    element = np.repeat(np.arange(len(field.sizes)), field.sizes)
    value = np.concatenate(
        [s + np.arange(n) for s, n in zip(field.starts, field.sizes, strict=True)]
    )
    return (array.reshape(len(array), -1)[:, element] == value[None]).astype(jnp.float32)
