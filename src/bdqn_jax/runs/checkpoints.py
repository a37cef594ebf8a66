"""Checkpoints: folders that appear whole, by renaming, or not at all.

Each holds the devices' state (Orbax), the caller's own files, and checkpoint.json, which lists
the size of every file so that a truncated one is noticed before anything is loaded.
"""

import contextlib
import errno
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bdqn_jax.errors import BdqnError, file_errors
from bdqn_jax.runs import arrays, files
from bdqn_jax.sharding import hosts
from bdqn_jax.types import Tree

KEPT = 2
CHUNK_BYTES = 2**26
"""Large arrays are stored in pieces, so that writing one never holds a second copy of it."""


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
            with file_errors(f"write a checkpoint in {self.root}"), _as_os_errors():
                _write_state(partial / "state", _stored(state))
            with hosts.together(), file_errors(f"write a checkpoint in {self.root}"):
                if hosts.is_first():
                    record = fill(partial) | {"files": _sizes(partial)}
                    files.write_json(partial / "checkpoint.json", record)
                    self.remove(final)
                    partial.rename(final)
                    for old in self.newest_first()[KEPT:]:
                        self.remove(old)
        finally:
            if hosts.is_first():
                shutil.rmtree(partial, ignore_errors=True)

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
    import orbax.checkpoint as ocp

    wanted = _stored(shapes)
    try:
        with ocp.Checkpointer(ocp.StandardCheckpointHandler(restore_concurrent_gb=None)) as reader:
            tree = reader.metadata(path / "state").item_metadata.tree
            found = {name: tuple(item.shape) for name, item in tree.items()}
            if difference := arrays.mismatch({k: v.shape for k, v in wanted.items()}, found):
                raise BdqnError(
                    f"The checkpoint does not fit this run: {difference}. Restore config.toml, "
                    "and pass the same Python objects as before."
                )
            loaded = reader.restore(path / "state", args=ocp.args.StandardRestore(wanted))
    except BdqnError:
        raise
    except Exception as error:  # Orbax raises Exception itself when an array cannot be read.
        reason = str(error.__cause__ or error).splitlines()[0][:200]
        raise DamagedCheckpointError(f"The checkpoint {path} is damaged: {reason}") from error
    empty = {
        name: jax.device_put(np.zeros(array.shape, array.dtype), array.sharding)
        for name, array in arrays.flatten(shapes).items()
        if not array.size
    }
    return arrays.unflatten(shapes, loaded | empty)


def _write_state(path: Path, state: dict[str, jax.Array]) -> None:
    import orbax.checkpoint as ocp

    options = dict.fromkeys(state, ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES))
    with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as writer:
        writer.save(path, args=ocp.args.StandardSave(state, save_args=options))


def _stored(state: Tree) -> dict[str, Any]:
    """Orbax refuses arrays without elements."""
    return {name: array for name, array in arrays.flatten(state).items() if array.size}


def _sizes(folder: Path) -> dict[str, int]:
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in found}


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    """Orbax's storage layer reports the system's errors as ValueErrors that quote them."""
    try:
        yield
    except ValueError as error:
        for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.EIO):
            if os.strerror(code) in str(error):
                raise OSError(code, os.strerror(code)) from error
        raise
