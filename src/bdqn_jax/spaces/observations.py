"""The structure of an observation, and arrays that conform to it."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from bdqn_jax.errors import BdqnError
from bdqn_jax.types import Tree

MIN_IMAGE_SIDE = 32
MAX_CHANNELS = 16
WIDE = ("float64", "int64", "uint64", "int32", "uint32")
"""The dtypes whose values float32 cannot all hold."""


@dataclasses.dataclass(frozen=True)
class Field:
    """One array of an observation: quantities, or categories if `sizes` is given."""

    shape: tuple[int, ...]
    dtype: str
    sizes: tuple[int, ...] = ()
    """How many values each element can take, in flattened order."""
    starts: tuple[int, ...] = ()
    """The lowest value of each element."""
    frame_axes: int = 0
    """How many of the first axes run over consecutive frames."""
    origin: tuple[float, ...] = ()
    """Subtracted from a frame before it is narrowed to float32, so that an offset costs nothing."""

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """The shape of a single frame."""
        return self.shape[self.frame_axes :]

    @property
    def is_grid(self) -> bool:
        """Whether a convolution could run over this field."""
        return not self.sizes and len(self.frame_shape) in (2, 3)

    @property
    def is_image(self) -> bool:
        """Whether this looks like a picture large enough for strided convolutions."""
        if not self.is_grid:
            return False
        *channels, height, _ = sorted(self.frame_shape)
        return height >= MIN_IMAGE_SIDE and all(count <= MAX_CHANNELS for count in channels)

    @property
    def is_view(self) -> bool:
        """Whether this is a grid whose places have several categories each."""
        return bool(self.sizes) and len(self.frame_shape) >= 3

    @functools.cached_property
    def origin_array(self) -> np.ndarray:
        """`origin`, in the shape of a frame."""
        return np.reshape(self.origin, self.frame_shape)


Space = Any
"""A `Field`, or tuples and dictionaries of them: the structure of an observation."""


def describe(space: gymnasium.Space[Any], first: Tree = None) -> Space:
    """The fields of a gymnasium space. A `first` observation becomes the origin of wide ones."""
    kinds = gymnasium.spaces
    if isinstance(space, kinds.Discrete):
        return Field((), "int32", (int(space.n),), (int(space.start),))
    if isinstance(space, kinds.MultiDiscrete):
        sizes, starts = (tuple(part.ravel().tolist()) for part in (space.nvec, space.start))
        return Field(space.shape, "int32", sizes, starts)
    if isinstance(space, kinds.Box | kinds.MultiBinary):
        return _quantities(tuple(map(int, space.shape)), np.dtype(space.dtype).name, first)
    if isinstance(space, kinds.Tuple) and len(space):
        firsts = first if isinstance(first, tuple | list) and len(first) == len(space) else None
        return tuple(map(describe, space, firsts or [None] * len(space), strict=True))
    if isinstance(space, kinds.Dict):
        named = first if isinstance(first, Mapping) else {}
        if parts := {k: describe(v, named.get(k)) for k, v in space.items() if not _is_text(v)}:
            return parts
    raise BdqnError(
        f"The observation space {space} is not supported. Wrap the environment so that it gives "
        "Box, Discrete, MultiDiscrete or MultiBinary observations, or a Tuple or Dict of them."
    )


def _quantities(shape: tuple[int, ...], dtype: str, first: Any) -> Field:
    field = Field(shape, "float32" if dtype in WIDE else dtype)
    frames = dataclasses.replace(field, frame_axes=1)
    if field.is_image or frames.is_image:
        return field if field.is_image else frames
    if dtype in WIDE and first is not None and _array(field, first).shape == shape:
        origin = np.asarray(first, dtype).ravel()
        return dataclasses.replace(field, origin=tuple(origin.tolist()) if origin.any() else ())
    return field


def _is_text(space: gymnasium.Space[Any]) -> bool:
    return space.dtype is not None and np.dtype(space.dtype).kind not in "biuf"


def is_index(space: Space) -> bool:
    """Whether an observation is a single category, as a `Discrete` space gives."""
    return isinstance(space, Field) and bool(space.sizes) and not space.shape


def holds(space: Space, stored: Space) -> bool:
    """Whether observations from `space` have all the parts of a `stored` one, in its shapes."""
    if isinstance(stored, Field):
        if not isinstance(space, Field) or space.shape != stored.shape:
            return False
        return not stored.sizes or (space.sizes, space.starts) == (stored.sizes, stored.starts)
    if isinstance(stored, dict):
        return isinstance(space, dict) and all(holds(space.get(k), v) for k, v in stored.items())
    return (
        isinstance(space, tuple)
        and len(space) == len(stored)
        and all(map(holds, space, stored, strict=True))
    )


def stack(space: Space, frames: int) -> Space:
    """The space of `frames` consecutive observations."""

    def stacked(f: Field) -> Field:
        sizes, starts = f.sizes * frames, f.starts * frames
        return Field((frames, *f.shape), f.dtype, sizes, starts, f.frame_axes + 1, f.origin)

    return jax.tree.map(stacked, space) if frames > 1 else space


def latest(frame: Space, obs: Tree) -> Tree:
    """The last frame of each of a batch of observations, which may be single frames."""
    return jax.tree.map(lambda f, x: x[:, -1] if x.ndim > 1 + len(f.shape) else x, frame, obs)


def zeros(space: Space, *leading: int) -> Tree:
    """Blank observations, with `leading` batch axes."""
    return jax.tree.map(lambda f: jnp.zeros((*leading, *f.shape), f.dtype), space)


def example(space: Space) -> Tree:
    """An arbitrary observation that is not blank."""

    def fill(field: Field) -> np.ndarray:
        count = np.arange(1, 1 + math.prod(field.shape))
        values: Any = (
            np.mod(count, field.sizes) + np.array(field.starts) if field.sizes else count * 0.37 % 2
        )
        return values.reshape(field.shape).astype(field.dtype)

    return jax.tree.map(fill, space)


def are_valid(space: Space, obs: Tree, unread: Any = False) -> jax.Array:
    """For each of a batch: whether its quantities are finite, and its categories in range.

    An `unread` category may be out of range: many tasks step off their grid to end.
    """

    def check(field: Field, array: jax.Array) -> jax.Array:
        values = array.reshape(len(array), -1)
        if not field.sizes:
            return jnp.isfinite(values).all(axis=1)
        values = values - np.array([field.starts])
        return ((values >= 0) & (values < np.array([field.sizes]))).all(axis=1) | unread

    return jax.tree.reduce(jnp.logical_and, jax.tree.map(check, space, obs))


def conform(space: Space, obs: Tree) -> Tree:
    """Observations as the agent keeps them: only the space's parts, and in its dtypes."""
    if isinstance(space, Field):
        return _array(space, obs)
    if isinstance(space, dict):
        if not isinstance(obs, Mapping) or not space.keys() <= obs.keys():
            raise BdqnError(
                f"An observation must be a dictionary with the keys {list(space)}. "
                "A batch is one such dictionary, of stacked arrays."
            )
        return {name: conform(part, obs[name]) for name, part in space.items()}
    if not hasattr(obs, "__len__") or len(obs) != len(space):
        raise BdqnError(f"An observation must be a tuple of {len(space)} parts.")
    return tuple(map(conform, space, obs, strict=True))


def restore(space: Space, obs: Tree) -> Tree:
    """Conformed observations as the environment gave them, to float32's precision."""
    return jax.tree.map(
        lambda f, x: x + jnp.broadcast_to(f.origin_array.astype("f"), x.shape) if f.origin else x,
        space,
        obs,
    )


def restore_both(space: Space, transitions: Any) -> Any:
    """A `Transition` or `Batch` with its observations restored, for a component to read."""
    obs, next_obs = restore(space, transitions.obs), restore(space, transitions.next_obs)
    return transitions._replace(obs=obs, next_obs=next_obs)


def as_array(value: Any) -> Any:
    """A NumPy array, which keeps 64 bits, unless the value holds JAX's."""
    if isinstance(value, np.ndarray | jax.Array):
        return value
    on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
    return jnp.asarray(value) if on_device else np.asarray(value)


def _array(field: Field, obs: Any) -> Any:
    try:
        given = as_array(obs)
        if field.origin and given.shape[given.ndim - len(field.shape) :] == field.shape:
            given = _distance(given, field.origin_array)
        if given.dtype == field.dtype:
            return given
        array = given.astype(field.dtype)
    except (ValueError, TypeError) as error:
        raise BdqnError(
            f"An observation must be an array of shape {field.shape}: {error} "
            "Note that gymnasium's reset() returns (observation, info)."
        ) from None
    if array.dtype.kind in "iu":
        # Traced values cannot be looked at. Of those, only bits are plausibly kept as floats.
        traced = isinstance(given, jax.core.Tracer)
        if given.dtype.kind == "f" and field.dtype != "int8" if traced else (given != array).any():
            raise BdqnError(
                f"An observation holds {given.dtype}, but its space says {field.dtype}, which "
                "would cut off its fractions or wrap it around. Give integers that fit, or "
                "declare a float space."
            )
    return array


def _distance(given: Any, origin: np.ndarray) -> Any:
    """`given - origin`. Even float64 lacks digits for the largest integers, so they stay whole."""
    rough = given - origin.astype(float)
    if not (
        isinstance(given, np.ndarray) and given.dtype.kind in "iu" and origin.dtype.kind in "iu"
    ):
        return rough
    exact = np.subtract(given, origin, dtype=np.int64, casting="unsafe")
    return np.where(np.abs(rough) < 2**62, exact, rough)
