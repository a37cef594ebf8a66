"""What a run leaves behind, the same whether it has just ended or is read from its directory."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from bdqn_jax.config import Config
from bdqn_jax.policy import Policy, chosen_seed, load_policy
from bdqn_jax.runs import arrays, directory, files, tables


@dataclasses.dataclass(frozen=True)
class Results:
    """A run's settings, tables and policies. The tables are NumPy structured arrays."""

    config: Config
    summary: dict[str, Any] = dataclasses.field(repr=False)
    episodes: np.ndarray = dataclasses.field(repr=False)
    """seed, episode, step, return, length, head."""
    evaluations: np.ndarray = dataclasses.field(repr=False)
    """seed, episode, step, policy, return, length: means over an evaluation's episodes."""
    values: np.ndarray = dataclasses.field(repr=False)
    """seed, episode, step, head, value, deviation: each head's Q over a replay batch."""
    probes: list[dict[str, Any]] = dataclasses.field(repr=False)
    """seed, episode, step, and the probe's value."""
    visits: dict[int, np.ndarray] = dataclasses.field(repr=False)
    """For index observations: how often each seed acted in each."""
    path: Path | None
    _policy: Callable[[int, bool], Policy] = dataclasses.field(repr=False)

    @property
    def label(self) -> str:
        """The run's name in plots and comparisons."""
        return self.config.label or self.config.algorithm

    def policy(self, seed: int | None = None, *, best: bool = False) -> Policy:
        """A seed's last policy, or the one that did `best` in evaluation."""
        return self._policy(chosen_seed(self.config, seed), best)

    def returns(self, seed: int | None = None) -> np.ndarray:
        """A seed's training returns, in order."""
        return self.episodes["return"][self.episodes["seed"] == chosen_seed(self.config, seed)]

    def solved_at(self, seed: int | None = None) -> int | None:
        """The episode at which a seed met a built-in task's criterion; None if it has not."""
        return self.summary["seeds"][chosen_seed(self.config, seed) - self.config.seed]["solved_at"]

    @classmethod
    def load(cls, path: files.PathLike, **objects: Any) -> Any:
        """Read a run directory. `objects` are for `load_policy`."""
        folder = directory.Directory(path)
        return cls(
            config=folder.config(),
            summary=folder.summary(),
            **tables.read_all(folder.path),
            probes=read_probes(folder.path),
            visits=read_visits(folder.path),
            path=folder.path,
            _policy=lambda seed, best: load_policy(folder.path, seed, best=best, **objects),
        )


def read_probes(path: Path) -> list[dict[str, Any]]:
    """A run's probe records. A live or killed run may have left half a line."""
    if not (path / directory.PROBES).exists():
        return []
    return [json.loads(line) for line in (path / directory.PROBES).read_bytes().split(b"\n")[:-1]]


def read_visits(path: Path) -> dict[int, np.ndarray]:
    """The visit counts in a run directory or a checkpoint."""
    if not (path / directory.VISITS).exists():
        return {}
    return {int(seed): counts for seed, counts in arrays.read(path / directory.VISITS)[0].items()}
