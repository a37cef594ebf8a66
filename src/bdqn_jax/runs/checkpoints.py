"""Checkpoints: folders that appear whole, by renaming, or not at all.

Each holds the devices' state (Orbax), the caller's own files, and checkpoint.json, which lists
the size of every file so that a truncated one is noticed before anything is loaded.
"""

import errno
import functools
import math
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bdqn_jax.errors import BdqnError, file_errors
from bdqn_jax.runs import arrays, files
from bdqn_jax.sharding import hosts
from bdqn_jax.types import Tree

KEPT = 2
PIECE_BYTES, CHUNK_BYTES = 2**28, 2**22
"""A larger array is saved and restored a piece at a time, so that it is never held twice."""


class DamagedCheckpointError(BdqnError):
    """A checkpoint that cannot be read. An older one may do."""


class Checkpoints:
    """The checkpoints of one run. Every process calls `save` and `restore` together."""

    def __init__(self, run_path: Path) -> None:
        self.root = run_path / "checkpoints"

    def newest_first(self) -> list[Path]:
        """The complete checkpoints, each named by its step."""
        found = [path for path in self.root.glob("*") if path.name.isdigit()]
        return sorted(found, key=lambda path: int(path.name), reverse=True)

    def save(self, step: int, state: Tree, fill: Callable[[Path], dict[str, Any]]) -> None:
        """Add a checkpoint, then drop the oldest. `fill` writes more files and gives a record."""
        partial, final = self.root / "partial", self.root / str(step)
        with hosts.together(), file_errors(f"write {self.root}"):
            if hosts.is_first():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir(parents=True)
        try:
            with file_errors(f"write a checkpoint in {self.root}"):
                try:
                    _write_state(partial, state)
                except ValueError as error:
                    _raise_system_error(error)
                    raise
            with hosts.together(), file_errors(f"write a checkpoint in {self.root}"):
                if hosts.is_first():
                    for marker in partial.glob("*/commit_success.txt"):
                        marker.write_bytes(b"")  # Orbax puts the absolute path in it.
                    record = fill(partial) | {"files": _sizes(partial)}
                    files.write_json(partial / "checkpoint.json", record)
                    self.remove(final)
                    partial.rename(final)
                    for old in self.newest_first()[KEPT:]:
                        self.remove(old)
        finally:
            if hosts.is_first():
                shutil.rmtree(partial, ignore_errors=True)

    def set_aside(self, path: Path) -> None:
        """Keep a checkpoint that could not be read, under a name that is never loaded."""
        shutil.rmtree(aside := path.with_name(f"damaged-{path.name}"), ignore_errors=True)
        path.rename(aside)

    def remove(self, path: Path) -> None:
        """Delete a checkpoint, so that no half of it is ever seen under its name."""
        if path.exists():
            shutil.rmtree(self.root / "removed", ignore_errors=True)
            shutil.rmtree(path.rename(self.root / "removed"))


def record(path: Path) -> dict[str, Any]:
    """A checkpoint's record, once all of its files are seen to be whole."""
    try:
        data = files.read_json(path / "checkpoint.json")
    except BdqnError as error:
        raise DamagedCheckpointError(str(error)) from None
    sizes = _sizes(path)
    for name, size in data["files"].items():
        if sizes.get(name) != size:
            raise DamagedCheckpointError(
                f"The checkpoint {path} is damaged: "
                f"{name} has {sizes.get(name, 0)} of {size} bytes."
            )
    return data


def restore(path: Path, shapes: Tree) -> Tree:
    """The saved state, with the shardings of `shapes`."""
    leaves = arrays.flatten(shapes)
    state = _read(path / "state", {name: x for name, x in leaves.items() if _is_whole(x)})
    for name, like in leaves.items():
        if not _is_whole(like):
            zeros = functools.partial(jnp.zeros, like.shape, like.dtype)
            state[name] = jax.jit(zeros, out_shardings=like.sharding)()
            axis, size, starts = _pieces(like)
            shape = (*like.shape[:axis], size, *like.shape[axis + 1 :])
            wanted = {name: jax.ShapeDtypeStruct(shape, like.dtype, sharding=like.sharding)}
            for start in starts:
                piece = _read(path / f"{name}.{start}", wanted)[name]
                state[name] = jax.block_until_ready(_paste(state[name], piece, start, axis))
    return arrays.unflatten(shapes, state)


def _write_state(path: Path, state: Tree) -> None:
    leaves = arrays.flatten(state)
    _write(path / "state", {name: array for name, array in leaves.items() if _is_whole(array)})
    for name, array in leaves.items():
        if not _is_whole(array):
            axis, size, starts = _pieces(array)
            for start in starts:
                _write(path / f"{name}.{start}", {name: _cut(array, start, size, axis)})


def _is_whole(array: Any) -> bool:
    """Whether Orbax is given this array as it is. It refuses one without elements."""
    return 0 < _bytes_per_device(array) <= PIECE_BYTES


def _bytes_per_device(array: Any) -> int:
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


def _pieces(array: Any) -> tuple[int, int, range]:
    """The axis, length and starts of an array's pieces. The last may overlap the one before."""
    axis, count = int(np.argmax(array.shape)), -(-_bytes_per_device(array) // PIECE_BYTES)
    size = -(-array.shape[axis] // count) if count else 1
    return axis, size, range(0, array.shape[axis] if count else 0, size)


_cut = jax.jit(jax.lax.dynamic_slice_in_dim, static_argnums=(2, 3))
_paste = jax.jit(jax.lax.dynamic_update_slice_in_dim, static_argnums=3, donate_argnums=0)


def _write(path: Path, state: dict[str, jax.Array]) -> None:
    import orbax.checkpoint as ocp

    options = dict.fromkeys(state, ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES))
    with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as writer:
        writer.save(path, args=ocp.args.StandardSave(state, save_args=options))


def _read(path: Path, wanted: dict[str, Any]) -> dict[str, jax.Array]:
    import orbax.checkpoint as ocp

    try:
        with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as reader:
            tree = reader.metadata(path).item_metadata.tree if path.exists() else {}
            found = {name: tuple(item.shape) for name, item in tree.items()}
            if difference := arrays.mismatch({k: v.shape for k, v in wanted.items()}, found):
                raise BdqnError(
                    f"The checkpoint does not fit this run: {difference}. Restore config.toml, "
                    "and pass the same Python objects as before."
                )
            return reader.restore(path, args=ocp.args.StandardRestore(wanted))
    except (BdqnError, MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Orbax raises Exception itself when an array cannot be read.
        cause = error.__cause__ or error
        with file_errors(f"read {path}"):
            _raise_system_error(cause)
        reason = f"{cause}\n".splitlines()[0][:200]
        raise DamagedCheckpointError(
            f"The checkpoint {path.parent} is damaged: {reason}"
        ) from error


def _sizes(folder: Path) -> dict[str, int]:
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in found}


def _raise_system_error(error: BaseException) -> None:
    """Orbax's storage layer reports the system's errors as ValueErrors that quote them."""
    for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.EIO):
        if os.strerror(code) in str(error):
            raise OSError(code, os.strerror(code)) from error
