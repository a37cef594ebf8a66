"""The numbers in an environment's `info`, which are logged for each episode's last step."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_RECORDED_ALREADY = ("episode", "TimeLimit.truncated")


def numbers(info: Any, shape: tuple[int, ...] = (), prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each number or flag of a `shape`, under a name that is safe in a table and a file."""
    for key, value in info.items() if isinstance(info, Mapping) else ():
        name = prefix + re.sub(r"[^\w./]+", "_", str(key))
        if name in _RECORDED_ALREADY:
            continue
        if isinstance(value, Mapping):
            yield from numbers(value, shape, f"{name}/")
        elif isinstance(value, int | float) or hasattr(value, "dtype"):
            kind = getattr(getattr(value, "dtype", np.dtype(float)), "kind", "O")
            if kind in "biuf" and np.shape(value) == shape:
                yield name, value
