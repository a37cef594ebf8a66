"""Tables of named arrays, as .npz files that need no pickle."""

import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from bdqn_jax.errors import file_errors
from bdqn_jax.runs import files


def mismatch(wanted: dict[str, tuple[int, ...]], found: dict[str, tuple[int, ...]]) -> str:
    """A phrase for the first difference between two tables of shapes; empty if there is none."""
    for name in wanted | found:
        if wanted.get(name) != found.get(name):
            stored, here = found.get(name, "absent"), wanted.get(name, "absent")
            return f"{name} is {stored} in the file, but {here} here"
    return ""


def write(path: Path, arrays: dict[str, Any], header: dict[str, Any]) -> None:
    """Write arrays, and a JSON header that carries the format's version."""
    with files.replacing(path) as file:
        np.savez(file, header=json.dumps({"format": files.FORMAT} | header), **arrays)


def read(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Read what `write` wrote."""
    try:
        with file_errors(f"read {path}"), path.open("rb") as file:
            arrays = dict(np.load(file, allow_pickle=False))
        header = str(arrays.pop("header"))
    except zipfile.BadZipFile, ValueError, KeyError, EOFError, TypeError, NotImplementedError:
        raise files.DamagedError(f"{path} is damaged, or is no file of bdqn_jax.") from None
    return arrays, files.versioned(header, path)
