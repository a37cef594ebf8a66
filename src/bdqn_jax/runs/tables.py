"""A run's tables: structured arrays in memory, and CSV on disk."""

import csv
import io
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from bdqn_jax.errors import BdqnError, file_errors

_PLACE = [("seed", "i8"), ("episode", "i8"), ("step", "i8")]
DTYPES = {
    "episodes": np.dtype([*_PLACE, ("return", "f8"), ("length", "i8"), ("head", "i8")]),
    "evaluations": np.dtype([*_PLACE, ("policy", "U16"), ("return", "f8"), ("length", "f8")]),
    "values": np.dtype([*_PLACE, ("head", "i8"), ("value", "f8"), ("deviation", "f8")]),
    "info": np.dtype([*_PLACE, ("name", "O"), ("value", "f8")]),
    "evaluation_info": np.dtype([*_PLACE, ("name", "O"), ("value", "f8")]),
}
OPTIONAL = ("info", "evaluation_info")
"""The tables that have a file only once they have a row."""


class Table:
    """Rows that grow at a constant cost each, and remember which of them are new."""

    def __init__(self, dtype: np.dtype) -> None:
        self._room, self._count, self._taken = np.zeros(0, dtype), 0, 0

    def take_new(self) -> np.ndarray:
        """The rows that were added since the last call."""
        rows, self._taken = self.rows[self._taken :], self._count
        return rows

    @property
    def rows(self) -> np.ndarray:
        """All rows so far."""
        return self._room[: self._count]

    def extend(self, rows: Any) -> None:
        """Add rows, or tuples, at the end."""
        rows = np.asarray(rows, self._room.dtype)
        end = self._count + len(rows)
        if end > len(self._room):
            self._room = np.concatenate([self.rows, np.zeros(end, rows.dtype)])
        self._room[self._count : end] = rows
        self._count = end


def to_csv(rows: np.ndarray, header: bool = False) -> bytes:
    """Lines of CSV. Floats are written so that they read back exactly."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([rows.dtype.names] * header + rows.tolist())
    return text.getvalue().encode()


def file_name(table: str) -> str:
    """A table's file in the run directory."""
    return f"{table}.csv"


def checksum(rows: np.ndarray, earlier: int = 0) -> int:
    """A running CRC of rows. It takes floats as float32, so a spreadsheet may drop some digits."""
    kinds = [(x[0], x[1].replace("f8", "f4").replace("|O", "<u4")) for x in rows.dtype.descr]
    coarse = np.zeros(len(rows), kinds)
    with np.errstate(over="ignore"):
        for name in rows.dtype.names or ():
            column = rows[name]
            if column.dtype.kind == "O":
                column = np.array([zlib.crc32(text.encode()) for text in column], np.uint32)
            # A sum of float32s often lies just between two. Times pi, it does not.
            coarse[name] = column * np.pi if column.dtype.kind == "f" else column
    return zlib.crc32(coarse.tobytes(), earlier)


def read(folder: Path, table: str, expected: int) -> np.ndarray:
    """A table's rows. A live or killed run may have left half a line, after those `expected`."""
    path, dtype = folder / file_name(table), DTYPES[table]
    if table in OPTIONAL and not (expected or path.exists()):
        return np.zeros(0, dtype)
    with file_errors(f"read {path}"):
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    header, *lines = [line for line in text.split("\n") if line.strip(", \t")] or [""]
    is_whole = (
        len(lines) == expected and text.rpartition("\n")[2].count(",") == len(dtype.descr) - 1
    )
    if not (text.endswith("\n") or is_whole):
        lines = lines[:-1]
    try:
        if header.replace('"', "") != ",".join(dtype.names or ()):
            raise ValueError(f"its first line should be {','.join(dtype.names or ())}")
        if not lines:
            return np.zeros(0, dtype)
        return np.loadtxt(lines, dtype, delimiter=",", quotechar='"', ndmin=1)
    except ValueError as error:
        raise BdqnError(f"{path} is not as the run wrote it: {error}. Restore it.") from None
