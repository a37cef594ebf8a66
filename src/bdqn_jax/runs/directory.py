"""A run directory: where each file lives, and which of them say what the run is."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bdqn_jax.errors import BdqnError, file_errors
from bdqn_jax.runs import arrays, files, lock, migrations, schema, settings, sweeps
from bdqn_jax.runs.checkpoints import Checkpoints
from bdqn_jax.settings.recipe import Recipe

RECIPE, SETTINGS, SUMMARY, VISITS = "run.json", "config.toml", "summary.json", "visits.npz"
INCIDENTAL = ("label", "time_limit", "checkpoint_every")
"""Settings that change no result, and so may differ when a run is resumed."""


def policy_name(seed: int, which: str) -> str:
    """A seed's last or best policy."""
    return f"policies/seed-{seed}-{which}.npz"


def read_visits(folder: Path) -> dict[int, np.ndarray]:
    """The visit counts in a run directory or a checkpoint."""
    stored = arrays.read(folder / VISITS)[0] if (folder / VISITS).exists() else {}
    return {int(seed): counts for seed, counts in stored.items()}


class Directory:
    """The folder of one run. It records no absolute path, so it can be moved."""

    def __init__(self, path: files.PathLike) -> None:
        self.path = files.local_path(path).absolute()
        self.checkpoints = Checkpoints(self.path)

    @property
    def holds_run(self) -> bool:
        """Whether a run has started here."""
        names = (RECIPE,), (SETTINGS, SUMMARY), (SETTINGS, "episodes.csv", "values.csv")
        has_files = any(all((self.path / name).exists() for name in each) for each in names)
        return has_files or bool(self.checkpoints.newest_first())

    @property
    def has_results(self) -> bool:
        """Whether that run ever saved anything."""
        return any(self.path.glob("policies/*.npz")) or bool(self.checkpoints.newest_first())

    def recipe(self) -> Recipe | None:
        """The run as it was made, with any edits of `INCIDENTAL` settings in its config.toml.

        None for a run from format 1 that never saved, of which only config.toml tells.
        """
        if not self.holds_run:
            if sweeps.holds_sweep(self.path):
                raise BdqnError(f"{self.path} holds a sweep. Give the folder of one of its cells.")
            raise BdqnError(f"{self.path} holds no run. Give the folder that bdqn train wrote.")
        data = self._read(RECIPE, "recipe")
        editable = INCIDENTAL if data and data.get("format") else (*INCIDENTAL, "total_timesteps")
        if not (data := data or migrations.run_recipe(self.path)):
            return None
        recipe = schema.decode_recipe(data)
        typed = settings.read(self.path / SETTINGS) if (self.path / SETTINGS).exists() else {}
        if changes := differences(vars(recipe.config), typed, ignored=editable):
            raise BdqnError(
                f"{self.path / SETTINGS} was edited: {changes}. A run keeps its settings: undo "
                "that, or delete the file. To train with others, pass a copy as --config."
            )
        return recipe.with_settings(**{name: typed[name] for name in editable if name in typed})

    def summary(self) -> dict[str, Any]:
        """The run's summary as of its last save; empty if it is lost."""
        data = self._read(SUMMARY, "summary") or {}
        return migrations.summary(data, self.path) if data.get("format") == 1 else data

    def write_recipe(self, recipe: Recipe) -> None:
        """Write it for the library and for people. The two are never there and at odds."""
        with file_errors(f"write {self.path / SETTINGS}"):
            (self.path / SETTINGS).unlink(missing_ok=True)
        files.write_json(self.path / RECIPE, schema.encode_recipe(recipe))
        settings.write(self.path / SETTINGS, recipe.config)

    def write_summary(self, summary: dict[str, Any]) -> None:
        """Write what the run has come to."""
        files.write_json(self.path / SUMMARY, summary)

    @contextlib.contextmanager
    def locked(self, resume: bool) -> Iterator[None]:
        """Be the only writer of a folder that is empty, or if we `resume` holds a run."""
        with file_errors(f"use {self.path} as a run directory"):
            names = os.listdir(self.path) if self.path.exists() else []
        if any(not name.startswith(".") for name in names) and not self.holds_run:
            raise BdqnError(f"{self.path} holds other files. Choose a new or empty folder.")
        with lock.held(self.path):
            if self.holds_run and not resume:
                raise BdqnError(
                    f"{self.path} already holds a run. Add --resume to continue it, "
                    "or choose another run directory."
                )
            yield

    def require_space(self, needed: int) -> None:
        """Refuse a run whose checkpoints cannot fit beside those that are there."""
        kept = sum(f.stat().st_size for f in self.path.glob("checkpoints/**/*") if f.is_file())
        free = shutil.disk_usage(self.path).free + kept
        if needed > free:
            raise BdqnError(
                f"Checkpoints may need {needed / 1e9:.2f} GB, but {self.path} has "
                f"{free / 1e9:.2f} GB free. Free some space, lower buffer_size, "
                "or set checkpoint_every to 0."
            )

    def _read(self, name: str, part: str) -> dict[str, Any] | None:
        """A file, or if that is lost or damaged, the copy in the newest checkpoint."""
        with contextlib.suppress(files.DamagedError):
            if (self.path / name).exists():
                return files.read_json(self.path / name)
        return next((record[part] for record in self.checkpoints.records()), None)


def differences(stored: dict[str, Any], asked: dict[str, Any], ignored: Any) -> str:
    """A phrase for the settings that are asked for, and that a run does not have."""
    names = [name for name in asked if name not in ignored and stored[name] != asked[name]]
    return "; ".join(f"{name} was {stored[name]!r}, now {asked[name]!r}" for name in names)
