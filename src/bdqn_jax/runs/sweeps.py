"""A sweep's directory: a run directory for each cell, and a list of them."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from bdqn_jax.errors import BdqnError
from bdqn_jax.runs import files, lock, schema
from bdqn_jax.settings.recipe import Recipe

LIST = "sweep.json"


def holds_sweep(path: files.PathLike) -> bool:
    """Whether a sweep has started in this folder."""
    return (files.local_path(path) / LIST).is_file()


def folder_name(number: int, recipe: Recipe) -> str:
    """A cell's folder. Its number keeps it apart from the others, whatever its label holds."""
    words = re.sub(r"[^A-Za-z0-9.=-]+", "_", f"{recipe.config.env} {recipe.config.label}")
    return f"{number:03}-{words[:80]}".rstrip("._")


def write(path: Path, cells: list[str], recipes: dict[str, Recipe]) -> None:
    """Record each cell's folder, in the grid's order, and what is to be trained in each folder."""
    encoded = {name: schema.encode_recipe(recipe) for name, recipe in recipes.items()}
    files.write_json(path / LIST, {"cells": cells, "recipes": encoded})


def read(path: Path) -> tuple[list[str], dict[str, Recipe]]:
    """What `write` wrote."""
    if not holds_sweep(path):
        raise BdqnError(f"{path} holds no sweep. Give the folder that bdqn sweep wrote.")
    data = files.read_json(path / LIST)
    return data["cells"], {name: schema.decode_recipe(x) for name, x in data["recipes"].items()}


@contextlib.contextmanager
def locked(path: Path, resume: bool) -> Iterator[None]:
    """Be the only writer of a folder that is empty, or if we `resume` holds a sweep."""
    if any(path.glob("[!.]*")) and not holds_sweep(path):
        raise BdqnError(f"{path} holds other files. Choose a new or empty folder.")
    with lock.held(path):
        if holds_sweep(path) and not resume:
            raise BdqnError(
                f"{path} already holds a sweep. Add --resume to continue it, "
                "or choose another run directory."
            )
        yield
