"""Observation and action spaces, reduced to what the learner needs and a file can hold."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import gymnasium
import jax
import numpy as np

from bdqn_jax.errors import BdqnError
from bdqn_jax.types import Tree

MIN_IMAGE_SIDE = 32
MAX_CHANNELS = 16


@dataclasses.dataclass(frozen=True)
class Field:
    """One array of an observation: quantities, or categories if `sizes` is given."""

    shape: tuple[int, ...]
    dtype: str
    sizes: tuple[int, ...] = ()
    """How many values each element can take, in flattened order."""
    starts: tuple[int, ...] = ()
    """The lowest value of each element."""
    stacked: bool = False
    """Whether the first axis runs over consecutive frames."""

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """The shape of a single frame."""
        return self.shape[self.stacked :]

    @property
    def is_index(self) -> bool:
        """Whether this is a single category, as a `Discrete` space gives."""
        return bool(self.sizes) and not self.shape

    @property
    def is_image(self) -> bool:
        """Whether this looks like a picture large enough for strided convolutions."""
        if self.sizes or len(self.frame_shape) not in (2, 3):
            return False
        *channels, height, _ = sorted(self.frame_shape)
        return height >= MIN_IMAGE_SIDE and all(count <= MAX_CHANNELS for count in channels)

    def stack(self, frames: int) -> "Field":
        """This field over several consecutive frames."""
        if frames == 1:
            return self
        shape = (frames, *self.shape)
        return Field(shape, self.dtype, self.sizes * frames, self.starts * frames, stacked=True)


Space = Any
"""A `Field`, or tuples and dictionaries of them: the structure of an observation."""


def observations(space: gymnasium.Space[Any]) -> Space:
    """Describe a gymnasium observation space. Text inside a `Dict` is left out."""
    kinds = gymnasium.spaces
    if isinstance(space, kinds.Discrete):
        return Field((), "int32", (int(space.n),), (int(space.start),))
    if isinstance(space, kinds.MultiDiscrete):
        sizes, starts = (tuple(part.ravel().tolist()) for part in (space.nvec, space.start))
        return Field(space.shape, "int32", sizes, starts)
    if isinstance(space, kinds.Box | kinds.MultiBinary):
        dtype = jax.dtypes.canonicalize_dtype(space.dtype)
        return Field(tuple(map(int, space.shape)), dtype.name)
    if isinstance(space, kinds.Tuple) and len(space):
        return tuple(map(observations, space))
    if isinstance(space, kinds.Dict):
        parts = {name: part for name, part in space.items() if part.dtype is None or _numeric(part)}
        if parts:
            return {name: observations(part) for name, part in parts.items()}
    raise BdqnError(
        f"The observation space {space} is not supported. Wrap the environment so that it gives "
        "Box, Discrete, MultiDiscrete or MultiBinary observations, or a Tuple or Dict of them."
    )


def _numeric(space: gymnasium.Space[Any]) -> bool:
    return np.dtype(space.dtype).kind in "biuf"


def actions(space: gymnasium.Space[Any]) -> range:
    """The actions of a gymnasium space, which must be `Discrete`."""
    if isinstance(space, gymnasium.spaces.Discrete):
        return range(int(space.start), int(space.start) + int(space.n))
    kind = "continuous" if isinstance(space, gymnasium.spaces.Box) else "not one Discrete choice"
    raise BdqnError(
        f"The action space {space} is {kind}, and Q-learning picks among finitely many actions. "
        "Choose an environment with Discrete actions, or wrap this one to offer them."
    )


def stack(space: Space, frames: int) -> Space:
    """The space of `frames` consecutive observations."""
    return jax.tree.map(lambda field: field.stack(frames), space)


def zeros(space: Space, *leading: int) -> Tree:
    """Blank observations, with `leading` batch axes."""
    return jax.tree.map(lambda f: jax.numpy.zeros((*leading, *f.shape), f.dtype), space)


def example(space: Space) -> Tree:
    """An arbitrary observation that is not blank."""

    def fill(field: Field) -> np.ndarray:
        count = np.arange(1, 1 + math.prod(field.shape))
        values: Any = (
            np.mod(count, field.sizes) + np.array(field.starts) if field.sizes else count * 0.37 % 2
        )
        return values.reshape(field.shape).astype(field.dtype)

    return jax.tree.map(fill, space)


def conform(space: Space, obs: Tree, xp: Any = np) -> Tree:
    """An observation as arrays of the space's dtypes, without what the space leaves out."""
    if isinstance(space, Field):
        return _array(space, obs, xp)
    if isinstance(space, dict):
        if not isinstance(obs, Mapping) or not space.keys() <= obs.keys():
            raise BdqnError(f"An observation must be a dictionary with the keys {list(space)}.")
        return {name: conform(part, obs[name], xp) for name, part in space.items()}
    if len(obs) != len(space):
        raise BdqnError(f"An observation must be a tuple of {len(space)} parts, not {len(obs)}.")
    return tuple(conform(part, item, xp) for part, item in zip(space, obs, strict=True))


def _array(field: Field, obs: Any, xp: Any) -> Any:
    try:
        given = xp.asarray(obs)
        array = given if given.dtype == field.dtype else given.astype(field.dtype)
    except (ValueError, TypeError) as error:
        raise BdqnError(
            f"An observation must be an array of shape {field.shape}: {error} "
            "Note that gymnasium's reset() returns (observation, info)."
        ) from None
    if given.dtype.kind == "f" and array.dtype.kind in "iu":
        # Traced values cannot be looked at. Of those, only bits are plausibly kept as floats.
        lossy = (given != array).any() if xp is np else field.dtype != "int8"
        if lossy:
            raise BdqnError(
                f"An observation holds {given.dtype}, but its space says {field.dtype}, which "
                "would cut off its fractions. Give unscaled integers, or a float space."
            )
    return array


def to_json(space: Space) -> Any:
    """The space as plain data."""
    if isinstance(space, Field):
        return {"field": dataclasses.asdict(space)}
    if isinstance(space, dict):
        return {"dict": {name: to_json(part) for name, part in space.items()}}
    return {"tuple": [to_json(part) for part in space]}


def from_json(data: Any) -> Space:
    """The inverse of `to_json`."""
    if "dict" in data:
        return {name: from_json(part) for name, part in data["dict"].items()}
    if "tuple" in data:
        return tuple(map(from_json, data["tuple"]))
    field = data["field"]
    return Field(**field | {name: tuple(field[name]) for name in ("shape", "sizes", "starts")})
