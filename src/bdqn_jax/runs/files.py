"""Whole files, written so that a crash leaves the old version or the new one."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from bdqn_jax.errors import BdqnError, file_errors

FORMAT = 1
"""The version of everything that a run stores."""

PathLike = str | os.PathLike[str]


def local_path(path: PathLike) -> Path:
    """A path on a mounted file system. `Path` would turn a bucket's URL into a local folder."""
    if re.match(r"[A-Za-z][A-Za-z0-9+]+:/", os.fspath(path)):
        raise BdqnError(
            f"{os.fspath(path)} is a URL, and runs need a file system. "
            "Mount the bucket, or use a folder that every host shares."
        )
    return Path(path).expanduser()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is complete and on disk."""
    partial = path.with_name(f".{path.name}.partial")
    with file_errors(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_json(path: Path, data: dict[str, Any]) -> None:
    """Write a JSON object, with the format's version."""
    with replacing(path) as file:
        file.write(json.dumps({"format": FORMAT} | data, indent=2).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read what `write_json` wrote."""
    with file_errors(f"read {path}"):
        return versioned(path.read_bytes(), path)


def versioned(text: str | bytes, origin: Path) -> dict[str, Any]:
    """A JSON object whose format this release can read."""
    try:
        data = json.loads(text)
        version = data["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise BdqnError(f"{origin} is damaged ({error}). Restore it from a copy.") from None
    if version != FORMAT:
        raise BdqnError(
            f"{origin} has format {version}, and this release reads {FORMAT}. Upgrade bdqn-jax."
        )
    return data
