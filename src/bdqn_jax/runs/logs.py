"""A run's growing files, and the digests by which a summary or a checkpoint vouches for them."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bdqn_jax.errors import BdqnError, file_errors
from bdqn_jax.runs import files, tables, tensorboard

PROBES = "probes.jsonl"
_HEADERS = {
    tables.file_name(name): tables.to_csv(np.zeros(0, dtype), header=True)
    for name, dtype in tables.DTYPES.items()
}

Digests = dict[str, list[Any]]
"""For each log: its number of rows, and their checksum if there is one."""


class Rows(NamedTuple):
    """Some of each log."""

    tables: dict[str, np.ndarray]
    probes: list[dict[str, Any]]

    @classmethod
    def none(cls) -> "Rows":
        """No rows."""
        return cls({name: np.zeros(0, dtype) for name, dtype in tables.DTYPES.items()}, [])

    @classmethod
    def merged(cls, parts: list["Rows"]) -> "Rows":
        """Several seeds' rows in order of step, and within a step in the order given."""
        joined = {k: np.concatenate([part.tables[k] for part in parts]) for k in tables.DTYPES}
        probes = [probe for part in parts for probe in part.probes]
        return cls(
            {name: rows[np.argsort(rows["step"], kind="stable")] for name, rows in joined.items()},
            sorted(probes, key=lambda probe: probe["step"]),
        )


def read(folder: Path, digests: Digests, later_rows: bool) -> Rows:
    """The rows that `digests` vouch for, and if asked any that were written after them."""

    def checked(name: str, file: str, rows: Any) -> Any:
        count, checksum = digests.get(name, (0, None))
        if len(rows) < count:
            raise BdqnError(f"{folder / file} is cut short: the run wrote more rows. Restore it.")
        if checksum is not None and tables.checksum(rows[:count]) != checksum:
            raise BdqnError(
                f"{folder / file} holds other values than the run wrote: they were edited, "
                "sorted, rounded or damaged. Restore it."
            )
        return rows if later_rows else rows[:count]

    found = {}
    for name in tables.DTYPES:
        rows = tables.read(folder, name, digests.get(name, [0])[0])
        found[name] = checked(name, tables.file_name(name), rows)
    return Rows(found, checked("probes", PROBES, _read_probes(folder / PROBES)))


def _read_probes(path: Path) -> list[dict[str, Any]]:
    """A live or killed run may have left half a line."""
    try:
        with file_errors(f"read {path}"):
            return list(
                map(json.loads, path.read_bytes().split(b"\n")[:-1] if path.exists() else ())
            )
    except ValueError as error:
        raise BdqnError(f"{path} is not as the run wrote it: {error}. Restore it.") from None


class Logs:
    """Writes the logs, from the rows that a run has so far."""

    def __init__(self, folder: Path, kept: Rows, seeds: range, step: int) -> None:
        """TensorBoard gets new files, because an open one follows only those that grow."""
        self._folder = folder
        self.digests = digests(kept, {})
        required = [tables.file_name(name) for name in {*tables.DTYPES} - {*tables.OPTIONAL}]
        for name, text in _texts(kept).items():
            if text or name in required or (folder / name).exists():
                with files.replacing(folder / name) as file:
                    file.write(_HEADERS.get(name, b"") + text)
        older = (path.suffix[1:] for path in folder.glob("tensorboard/*/events.out.tfevents.*"))
        self._number = 1 + max((int(each) for each in older if each.isdigit()), default=0)
        for seed in seeds:
            self.add_events(seed, tensorboard.header(step))

    def add(self, rows: Rows) -> None:
        """Append some rows."""
        for name, text in _texts(rows).items():
            if text:
                header = b"" if (self._folder / name).exists() else _HEADERS.get(name, b"")
                self._append(self._folder / name, header + text)
        self.digests = digests(rows, self.digests)

    def add_events(self, seed: int, events: bytes) -> None:
        """Append to a seed's TensorBoard log."""
        path = self._folder / f"tensorboard/seed-{seed}/events.out.tfevents.{self._number:06}"
        with file_errors(f"write {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)
        self._append(path, events)

    def sync(self) -> None:
        """Put the rows on disk, before anything vouches for them."""
        for path in (self._folder / name for name in (*_HEADERS, PROBES)):
            if path.exists():
                with file_errors(f"write {path}"), path.open("ab") as file:
                    os.fsync(file.fileno())

    def _append(self, path: Path, data: bytes) -> None:
        with file_errors(f"write {path}"), path.open("ab") as file:
            file.write(data)


def digests(rows: Rows, earlier: Digests) -> Digests:
    """The digests of some `earlier` rows and then these."""
    new: Digests = {"probes": [earlier.get("probes", [0])[0] + len(rows.probes), None]}
    for name, added in rows.tables.items():
        count, checksum = earlier.get(name, (0, 0))
        new[name] = [count + len(added), tables.checksum(added, checksum)]
    return new


def _texts(rows: Rows) -> dict[str, bytes]:
    texts = {tables.file_name(k): tables.to_csv(v) for k, v in rows.tables.items()}
    return texts | {PROBES: b"".join(json.dumps(probe).encode() + b"\n" for probe in rows.probes)}
