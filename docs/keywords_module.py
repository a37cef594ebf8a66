"""Prints settings/keywords.py from the settings' one definition. `make docs` runs it."""

from bdqn_jax.settings import definitions
from bdqn_jax.settings.arguments import Arguments
from bdqn_jax.settings.recipe import Parts

INTRODUCTION = """\
\"""The settings as keywords, for editors to complete. `make docs` writes this from `Config`.\"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict


class Keywords(TypedDict, total=False):
    \"""A whole number may be written as a float, such as 1e6.\"""
"""
TYPES = {int: "float", float: "float", bool: "bool", str: "str"}
TYPES |= {tuple[int, ...]: "Sequence[int] | int", Arguments: "Mapping[str, Any]"}
OBJECTS = [*vars(Parts()), "init_from", "dataset"]


def annotation(name: str) -> str:
    """A setting's type as users may give it."""
    if name not in definitions.SETTINGS:
        return "Any"
    choices = ", ".join(f'"{choice}"' for choice in definitions.choices(name))
    kind = f"Literal[{choices}]" if choices else TYPES[definitions.SETTINGS[name].type]
    return f"{kind} | Any" if name in OBJECTS else kind


if __name__ == "__main__":
    names = dict.fromkeys([*definitions.SETTINGS, *OBJECTS])
    lines = [f"    {x}: {annotation(x)}" for x in names if x not in ("env", "python_objects")]
    print(INTRODUCTION, *lines, sep="\n")
