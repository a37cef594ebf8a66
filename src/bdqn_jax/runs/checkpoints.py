"""Checkpoints: a folder for each, which counts once its checkpoint.json is there.

That record is written last, and has every other file's checksum. No folder is ever renamed,
which a mounted bucket may not allow.
"""

import io
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bdqn_jax.errors import BdqnError, file_errors
from bdqn_jax.parallel import hosts
from bdqn_jax.parallel.placement import broadcast
from bdqn_jax.runs import arrays, files, migrations, schema, states
from bdqn_jax.types import Tree

KEPT = 2
RECORD = "checkpoint.json"
_RINGS = re.compile(r"agent\.replay\.storage\.(frames|records)")

Record = dict[str, Any]


class Packed(NamedTuple):
    """A state as a checkpoint's file holds it, in memory."""

    data: bytes
    shapes: dict[str, tuple[int, ...]]

    @classmethod
    def of(cls, state: Tree) -> "Packed":
        """Compress a state, all of which this process must hold."""
        states.pack(file := io.BytesIO(), named := schema.flatten(state))
        return cls(file.getvalue(), {name: array.shape for name, array in named.items()})

    def unpacked(self, shapes: Tree) -> Tree:
        """The state, with the shardings of `shapes`."""
        return _read([io.BytesIO(self.data)], self.shapes, shapes)


class Checkpoints:
    """The checkpoints of one run. Every process calls `save` and `restore` together."""

    def __init__(self, run_path: Path) -> None:
        self.root = run_path / "checkpoints"

    def newest_first(self) -> list[Path]:
        """The complete checkpoints, each named by its step."""
        found = [
            path.parent for path in self.root.glob(f"*/{RECORD}") if path.parent.name.isdigit()
        ]
        return sorted(found, key=lambda path: int(path.name), reverse=True)

    def records(self) -> Iterator[Record]:
        """The records that can be read, newest first. Their files are not checked."""
        for path in self.newest_first():
            try:
                yield read_record(path)
            except files.DamagedError:
                continue

    def save(self, step: int, state: Tree | Packed, fill: Callable[[Path], Record]) -> None:
        """Add a checkpoint, then drop the oldest. `fill` writes more files and gives a record."""
        path, is_packed = self.root / str(step), isinstance(state, Packed)
        named = {} if is_packed else schema.flatten(state)
        shapes = state.shapes if is_packed else {name: x.shape for name, x in named.items()}

        def write_state(process: int) -> tuple[str, str]:
            file = path / f"state-{process}.zip"
            if is_packed:
                with files.replacing(file) as opened:
                    opened.write(state.data)
            else:
                states.write(file, named)
            return file.name, files.checksum(file)

        def complete(checksums: dict[str, str]) -> None:
            record = fill(path) | {"shapes": shapes}
            for file in path.rglob("*.npz"):
                checksums[file.relative_to(path).as_posix()] = files.checksum(file)
            files.write_json(path / RECORD, record | {"files": checksums})
            self._remove_all_but(self.newest_first()[:KEPT])

        hosts.on_first(lambda: self._remove_all_but({*self.newest_first()} - {path}))
        try:
            checksums = dict(hosts.on_each(write_state))
            hosts.on_first(lambda: complete(checksums))
        except BdqnError:
            if not (path / RECORD).exists():
                shutil.rmtree(path, ignore_errors=True)
            raise

    def set_aside(self, path: Path) -> None:
        """Keep a checkpoint that could not be read, under a name that is never loaded."""
        shutil.rmtree(aside := path.with_name(f"damaged-{path.name}"), ignore_errors=True)
        with file_errors(f"move {path}"):
            shutil.move(path, aside)

    def _remove_all_but(self, kept: Any) -> None:
        """A record goes first, so that no half of a checkpoint ever counts."""
        with file_errors(f"write {self.root}"):
            for path in self.root.glob("*"):
                if path.is_dir() and path.name.isdigit() and path not in kept:
                    (path / RECORD).unlink(missing_ok=True)
                    shutil.rmtree(path)


def read_record(path: Path) -> Record:
    """A checkpoint's record. Its "policies" is the folder, within the run's, that holds them."""
    record = files.read_json(path / RECORD)
    return (
        migrations.checkpoint(record, path)
        if record["format"] == 1
        else record | {"policies": f"checkpoints/{path.name}"}
    )


def verified_record(path: Path) -> Record:
    """A checkpoint's record, once all of its files are seen to be as they were written."""

    def check() -> Record | str:
        try:
            record = read_record(path)
        except files.DamagedError as error:
            return str(error)
        wrong = (
            name for name, own in record["files"].items() if files.checksum(path / name) != own
        )
        return next((f"The checkpoint {path} is damaged: {x} has changed." for x in wrong), record)

    if isinstance(found := hosts.on_first(check), str):
        raise files.DamagedError(found)
    return found


def restore(path: Path, record: Record, shapes: Tree, numbers: dict[str, float]) -> Tree:
    """The saved state, with the shardings of `shapes`. Format 1 did not hold the `numbers`."""
    if record["format"] > 1:
        with hosts.together(), file_errors(f"read {path}"):
            return _read(sorted(path.glob("state-*.zip")), record["shapes"], shapes)
    old = migrations.state(path, record, like := schema.flatten(shapes), numbers)
    _require_shapes(like, {name: array.shape for name, array in old.items()})
    return schema.unflatten(shapes, {name: broadcast(old.pop(name), like[name]) for name in like})


def _read(zips: list[Any], found: dict[str, Any], shapes: Tree) -> Tree:
    """A short run has less room for replay, and never fills it. Its rows are kept as it grows."""
    like, stored = schema.flatten(shapes), schema.flatten(shapes)
    for name in filter(_RINGS.search, like.keys() & found.keys()):
        if np.count_nonzero(np.subtract(found[name], like[name].shape)) == 1:
            stored[name] = like[name].update(shape=tuple(found[name]))
    _require_shapes(stored, found)
    read = states.read(zips, stored)
    return schema.unflatten(shapes, {k: states.resized(read.pop(k), like[k]) for k in like})


def _require_shapes(like: dict[str, Any], found: dict[str, Any]) -> None:
    wanted = {name: array.shape for name, array in like.items()}
    if difference := arrays.mismatch(wanted, {k: tuple(v) for k, v in found.items()}):
        raise BdqnError(
            f"The checkpoint does not fit this run: {difference}. "
            "Pass the same environment and Python objects as before."
        )
