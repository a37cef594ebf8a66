"""From a batch of observations to the floats that a network reads."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from bdqn_jax.spaces import Field, Space
from bdqn_jax.types import Tree


def is_grid(field: Field) -> bool:
    """Whether a convolution could run over this field."""
    return not field.sizes and len(field.frame_shape) in (2, 3)


def encode(space: Space, obs: Tree, *, images: list[Field], byte_scale: float) -> list[Array]:
    """The fields in `images` as [B, height, width, channels], then all others as one [B, F]."""
    pictures, vectors = [], []
    for field, array in zip(jax.tree.leaves(space), jax.tree.leaves(obs), strict=True):
        if field.sizes:
            vectors.append(_one_hot(field, array))
            continue
        scaled = array.astype(jnp.float32)
        if field.dtype == "uint8":
            scaled *= 1 / byte_scale
        if field in images:
            pictures.append(_channels_last(field, scaled))
        else:
            vectors.append(scaled.reshape(len(array), -1))
    return pictures + ([jnp.concatenate(vectors, axis=-1)] if vectors else [])


def _one_hot(field: Field, array: Shaped[Array, "B ..."]) -> Float[Array, "B F"]:
    element = np.repeat(np.arange(len(field.sizes)), field.sizes)
    value = np.concatenate(
        [s + np.arange(n) for s, n in zip(field.starts, field.sizes, strict=True)]
    )
    return (array.reshape(len(array), -1)[:, element] == value[None]).astype(jnp.float32)


def _channels_last(field: Field, array: Float[Array, "B ..."]) -> Float[Array, "B H W C"]:
    """The shorter end axis of a frame holds its channels. Stacked frames join the channels."""
    frame = field.frame_shape
    array = array.reshape(len(array), -1, *frame)
    if len(frame) == 2:
        array = array[..., None]
    elif frame[0] < frame[2] and (frame[1] == frame[2] or frame[0] < frame[1]):
        array = jnp.moveaxis(array, 2, -1)
    array = jnp.moveaxis(array, 1, -2)
    return array.reshape(*array.shape[:3], -1)
