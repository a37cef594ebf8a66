"""A run's tables: structured arrays in memory, and CSV on disk."""

import csv
import io
from pathlib import Path

import numpy as np

from bdqn_jax.errors import BdqnError, file_errors

_PLACE = [("seed", "i8"), ("episode", "i8"), ("step", "i8")]
EPISODES = np.dtype([*_PLACE, ("return", "f8"), ("length", "i8"), ("head", "i8")])
EVALUATIONS = np.dtype([*_PLACE, ("policy", "U16"), ("return", "f8"), ("length", "f8")])


class Table:
    """Rows that grow at a constant cost each."""

    def __init__(self, rows: np.ndarray) -> None:
        self._room, self._count = rows, len(rows)

    @property
    def rows(self) -> np.ndarray:
        """All rows so far."""
        return self._room[: self._count]

    def extend(self, rows: np.ndarray) -> None:
        """Add rows at the end."""
        end = self._count + len(rows)
        if end > len(self._room):
            self._room = np.concatenate([self.rows, np.zeros(end, rows.dtype)])
        self._room[self._count : end] = rows
        self._count = end


def merged(parts: list[np.ndarray]) -> np.ndarray:
    """Several seeds' rows in order of step, and within a step in the order given."""
    rows = np.concatenate(parts)
    return rows[np.argsort(rows["step"], kind="stable")]


def to_csv(rows: np.ndarray, header: bool = False) -> bytes:
    """Lines of CSV. Floats are written so that they read back exactly."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([rows.dtype.names] * header + rows.tolist())
    return text.getvalue().encode()


def read_csv(path: Path, dtype: np.dtype) -> np.ndarray:
    """A table's complete rows. A live or killed run may have left half a line."""
    with file_errors(f"read {path}"):
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    header, *lines = text.split("\n")[:-1] or [""]
    try:
        if header.replace('"', "") != ",".join(dtype.names or ()):
            raise ValueError(f"its first line should be {','.join(dtype.names or ())}")
        if not any(lines):
            return np.zeros(0, dtype)
        return np.loadtxt(lines, dtype, delimiter=",", quotechar='"', ndmin=1)
    except ValueError as error:
        raise BdqnError(f"{path} is not as the run wrote it: {error}. Restore it.") from None
