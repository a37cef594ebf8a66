"""A sweep's grid as it is typed: NAME=A,B,C."""

import itertools
from typing import Any

from bdqn_jax.settings import arguments


def parse(words: list[str]) -> dict[str, list[Any]]:
    """Each name's values. Raises a ValueError."""
    grid: dict[str, list[Any]] = {}
    for word in words:
        typed, equals, text = word.partition("=")
        name, values = typed.strip("- ").replace("-", "_"), _split(text)
        if not (name and equals and all(values)):
            raise ValueError(f"--grid takes NAME=A,B with no space in it; got {word!r}")
        if name in grid:
            raise ValueError(f"{name} is twice in the grid. Give all its values at once")
        is_argument = name.startswith("env_args.")
        grid[name] = [arguments.parse([f"{name}={x}"])[0][1] if is_argument else x for x in values]
    return grid


def _split(text: str) -> list[str]:
    """At the commas that are outside all brackets."""
    depths = itertools.accumulate((char in "([{") - (char in ")]}") for char in text)
    cuts = [n for n, depth in enumerate(depths) if text[n] == "," and not depth]
    return [text[a + 1 : b].strip() for a, b in itertools.pairwise([-1, *cuts, len(text)])]
