"""A state's arrays in zip files, one for each process, which writes its own shards unaided.

An entry is a piece of a shard, compressed. So no array is ever held twice, saving or restoring.
"""

import contextlib
import math
import zipfile
from pathlib import Path
from typing import IO, Any

import jax
import jax.numpy as jnp
import numpy as np
import zstandard
from jax import lax

from bdqn_jax.runs import files

PIECE_BYTES = 2**26


def write(path: Path, arrays: dict[str, jax.Array]) -> None:
    """Write the shards that this process holds the first copy of."""
    with files.replacing(path) as file:
        pack(file, arrays)


def pack(file: IO[bytes], arrays: dict[str, jax.Array]) -> None:
    """The same, into an open file."""
    compress = zstandard.ZstdCompressor(level=1).compress
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            for shard in (each for each in array.addressable_shards if each.replica_id == 0):
                axis, size, starts = _pieces(shard.data.shape, array.dtype)
                for start in starts:
                    piece = _cut(shard.data, start, size, axis) if len(starts) > 1 else shard.data
                    entry = zipfile.ZipInfo(_entry(name, shard.index, start))
                    archive.writestr(
                        entry, compress(np.array(piece).reshape(-1).view(np.uint8).data)
                    )


def read(paths: list[Any], like: dict[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
    """The arrays in all processes' files, with the shapes and shardings of `like`."""
    decompress = zstandard.ZstdDecompressor().decompress

    def shard(name: str, device: Any, index: Any) -> jax.Array:
        dtype, shape = like[name].dtype, like[name].sharding.shard_shape(like[name].shape)
        axis, size, starts = _pieces(shape, dtype)
        whole = jnp.zeros(shape, dtype, device=device) if len(starts) > 1 else None
        for start in starts:
            entry = _entry(name, index, start)
            data = np.frombuffer(decompress(homes[entry].read(entry)), dtype)
            if whole is None:
                return jax.device_put(data.reshape(shape), device, may_alias=False)
            piece = data.reshape(*shape[:axis], size, *shape[axis + 1 :])
            whole = jax.block_until_ready(_paste(whole, piece, start, axis))
        return jnp.asarray(whole)

    def array(name: str) -> jax.Array:
        shape, sharding = like[name].shape, like[name].sharding
        places = sharding.addressable_devices_indices_map(shape).items()
        shards = [shard(name, *place) for place in places]
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)

    with contextlib.ExitStack() as stack:
        archives = [stack.enter_context(zipfile.ZipFile(path)) for path in paths]
        homes = {entry: archive for archive in archives for entry in archive.namelist()}
        return {name: array(name) for name in like}


def resized(array: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    """An array with the ends of its axes cut off, or filled up with zeros."""
    if array.shape == like.shape:
        return array
    ends = [(0, new - old, 0) for old, new in zip(array.shape, like.shape, strict=True)]
    pad = jax.jit(lambda x: lax.pad(x, jnp.zeros((), x.dtype), ends), out_shardings=like.sharding)
    return pad(array)


def _entry(name: str, index: tuple[slice, ...], start: int) -> str:
    """An array's name, where the shard begins in it, and where the piece begins in the shard."""
    return f"{name}@{','.join(str(axis.start or 0) for axis in index)}+{start}"


def _pieces(shape: tuple[int, ...], dtype: Any) -> tuple[int, int, range]:
    """The axis, length and starts of a shard's pieces. The last may overlap the one before."""
    count = -(-math.prod(shape) * dtype.itemsize // PIECE_BYTES)
    if count < 2:
        return 0, 0, range(1)
    axis = int(np.argmax(shape))
    size = -(-shape[axis] // count)
    return axis, size, range(0, shape[axis], size)


_cut = jax.jit(lax.dynamic_slice_in_dim, static_argnums=(2, 3))
_paste = jax.jit(lax.dynamic_update_slice_in_dim, static_argnums=3, donate_argnums=0)
