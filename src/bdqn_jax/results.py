"""What a run leaves behind, the same whether it has just ended or is read from its directory."""

import dataclasses
import functools
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from bdqn_jax import storing
from bdqn_jax.errors import BdqnError, file_errors
from bdqn_jax.policy import NETWORK_PARTS, Policy, chosen_seed, load_policy
from bdqn_jax.runs import directory, files, lock, logs, settings, tables
from bdqn_jax.settings.definitions import Config
from bdqn_jax.settings.recipe import Recipe


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Run:
    """A run's settings, tables and policies. The tables are NumPy structured arrays."""

    config: Config
    summary: dict[str, Any]
    episodes: np.ndarray
    """seed, episode, step, return, length, head."""
    evaluations: np.ndarray
    """seed, episode, step, policy, return, length: means over an evaluation's episodes."""
    values: np.ndarray
    """seed, episode, step, head, value, deviation: each head's Q over a replay batch."""
    info: np.ndarray
    """seed, episode, step, name, value: the numbers in each training episode's last `info`."""
    evaluation_info: np.ndarray
    """The same columns: their means over the vote's episodes in an evaluation."""
    probes: list[dict[str, Any]]
    """seed, episode, step, and the probe's value."""
    visits: dict[int, np.ndarray]
    """For index observations: how often each seed acted in each."""
    path: Path | None
    _contents: storing.Contents | None = None
    """The policies and any checkpoint, if the run was trained in this process."""
    _objects: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The Python objects that it was trained or loaded with."""

    def __repr__(self) -> str:
        steps, count = self.summary["steps"], self.config.num_seeds
        return f"<Run {self.label!r} on {self.config.env}: {count} seed(s), {steps:,} steps>"

    @property
    def label(self) -> str:
        """The run's name in plots and comparisons."""
        return self.config.label or self.config.algorithm

    @property
    def cell(self) -> dict[str, Any]:
        """Its place in a sweep's grid: a value for each name that applies to it."""
        return self.summary.get("origin", {}).get("grid", {})

    @property
    def failure(self) -> str | None:
        """Why a sweep's cell could not go on; None if nothing went wrong."""
        return self.summary.get("failure")

    def policy(self, seed: int | None = None, *, best: bool = False) -> Policy:
        """A seed's last policy, or the one that did `best` in evaluation."""
        seed = chosen_seed(self.config, seed)
        if self._contents is None:
            modules = {k: v for k, v in self._objects.items() if k in NETWORK_PARTS}
            policy = load_policy(self.path or "", seed, best=best, **modules)
        elif not (kept := self._contents.policies[seed]):
            raise BdqnError(f"This run failed before it had a policy. {self.failure}")
        elif best and "best" not in kept:
            raise BdqnError("There is no best policy without evaluations. Set eval_every above 0.")
        else:
            policy = kept["best" if best else "last"]
        policy.env = self._objects.get("env")
        return policy

    def returns(self, seed: int | None = None) -> np.ndarray:
        """A seed's training returns, in order."""
        return self.episodes["return"][self.episodes["seed"] == chosen_seed(self.config, seed)]

    def solved_at(self, seed: int | None = None) -> int | None:
        """The episode at which a seed met a built-in task's criterion; None if it has not."""
        return self.summary["seeds"][chosen_seed(self.config, seed) - self.config.seed]["solved_at"]

    def plot(self, output: files.PathLike | None = None, **options: Any) -> Any:
        """Draw the run as `bdqn.plot` does."""
        from bdqn_jax.reports import plots

        return plots.draw([self], output, **options)

    def save(self, path: files.PathLike) -> "Run":
        """Write the run into a new run directory, and give the run that is there."""
        folder = directory.Directory(path)
        if folder.holds_run:
            raise BdqnError(f"{folder.path} already holds a run. Choose a new or empty folder.")
        with folder.locked(resume=False):
            if self.path:
                with file_errors(f"copy {self.path} to {folder.path}"):
                    locks = shutil.ignore_patterns(*lock.NAMES)
                    shutil.copytree(self.path, folder.path, ignore=locks, dirs_exist_ok=True)
            elif self._contents:
                folder.write_recipe(self._contents.recipe)
                written = logs.Logs(folder.path, self._rows, range(0), 0)
                storing.write(folder, self._contents, self.summary | {"logs": written.digests})
        return Run.load(folder.path, **self._objects)

    @property
    def _rows(self) -> logs.Rows:
        return logs.Rows({name: getattr(self, name) for name in tables.DTYPES}, self.probes)

    @classmethod
    def of(
        cls,
        contents: storing.Contents,
        summary: dict[str, Any],
        rows: logs.Rows,
        path: Path | None,
        objects: dict[str, Any],
    ) -> "Run":
        """A run that has just been trained."""
        own: Any = rows.tables | {"probes": rows.probes, "visits": contents.visits, "path": path}
        return cls(contents.recipe.config, summary, **own, _contents=contents, _objects=objects)

    @classmethod
    def load(cls, path: files.PathLike, **objects: Any) -> "Run":
        """Read a run directory. It keeps the Python `objects`, for its policies and to resume."""
        folder = directory.Directory(path)
        recipe, summary = folder.recipe(), folder.summary()
        if not summary:
            raise BdqnError(
                f"{folder.path / directory.SUMMARY} is missing or damaged, and no checkpoint has a "
                "copy. Restore it; or if the run has only just begun, wait."
            )
        rows = logs.read(folder.path, summary["logs"], later_rows=not summary["finished"])
        config = (
            recipe.config if recipe else Config(**settings.read(folder.path / directory.SETTINGS))
        )
        visits = directory.read_visits(folder.path)
        own: Any = rows.tables | {"probes": rows.probes, "visits": visits, "path": folder.path}
        return cls(config, summary, **own, _objects=objects)


class Policies:
    """The policies in whatever a user holds: a run, a policy, or the path of either."""

    of: Callable[[int], Policy]
    """A seed's."""

    def __init__(self, held: Any, best: bool, objects: dict[str, Any]) -> None:
        """No log is read. A path needs any `torso` and `head` among the `objects`."""
        modules = {k: v for k, v in objects.items() if k in NETWORK_PARTS and v is not None}
        if isinstance(held, str | os.PathLike) and not files.local_path(held).is_dir():
            held = load_policy(held, **modules)
        if isinstance(held, Policy):
            if best:
                raise BdqnError("A single policy has no best one. Give its run, or leave best out.")
            self.seeds, self.recipe = range(held.seed, held.seed + 1), held.model.recipe
            self.of = functools.partial(_only, held)
            return
        if isinstance(held, Run):
            own = dataclasses.replace(held, _objects=held._objects | modules)
            self.of = functools.cache(functools.partial(own.policy, best=best))
            config: Config | None = held.config
        elif isinstance(held, str | os.PathLike):
            stored: Recipe | None = directory.Directory(held).recipe()
            self.of = functools.cache(functools.partial(load_policy, held, best=best, **modules))
            config = stored.config if stored else None
        else:
            raise BdqnError(f"Give a run, a policy, or the path of either; got {held!r}.")
        self.seeds = config.seeds if config else range(1)
        recipe = self.first.model.recipe
        self.recipe = dataclasses.replace(recipe, config=config or recipe.config)

    @property
    def first(self) -> Policy:
        """The first seed's."""
        return self.of(self.seeds[0])

    @property
    def env(self) -> Any:
        """The environment, if it was a Python object that is still at hand."""
        return self.first.env


def _only(policy: Policy, seed: int) -> Policy:
    if seed != policy.seed:
        raise BdqnError(f"This policy is that of seed {policy.seed}, not {seed}.")
    return policy
