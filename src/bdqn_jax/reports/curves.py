"""Each seed's learning curve: a metric against steps, episodes or seconds."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bdqn_jax.errors import BdqnError, suggestion
from bdqn_jax.results import Run
from bdqn_jax.settings.parsing import number
from bdqn_jax.settings.resolution import FEW_EVALUATIONS

AXES = {
    "steps": "environment steps",
    "episodes": "training episodes",
    "seconds": "training seconds",
}
SMOOTHING = {"training": 20, "evaluation": 1}
"""By source, how many of the latest episodes or evaluations make up a value."""
_COLUMNS = ("return", "length")


@dataclasses.dataclass(frozen=True)
class Curve:
    """One seed's episodes or evaluations, in order."""

    values: np.ndarray
    steps: np.ndarray
    episodes: np.ndarray
    smoothing: int
    last: dict[str, int]
    """The steps and the episodes that the seed has come to."""
    is_stopped: bool
    """Whether a stop rule ended it. It then keeps its last value."""
    timeline: np.ndarray
    """Steps, and the training seconds up to each."""

    def positions(self, x: str) -> np.ndarray:
        """Where on an axis each value lies."""
        return np.interp(self.steps, *self.timeline) if x == "seconds" else getattr(self, x)

    def end(self, x: str) -> float:
        """How far along an axis the seed has come."""
        return np.interp(self.last["steps"], *self.timeline) if x == "seconds" else self.last[x]

    def at(self, x: str, points: Any) -> np.ndarray:
        """The smoothed value at some points of an axis; NaN before the first."""
        ends = np.searchsorted(self.positions(x), points, side="right")
        if not len(self.values):
            return np.full(len(ends), np.nan)
        rows = ends[:, None] - 1 - np.arange(min(self.smoothing, len(self.values)))
        totals = np.where(rows >= 0, self.values[np.maximum(rows, 0)], 0).sum(axis=1)
        return np.where(ends > 0, totals / np.clip(ends, 1, self.smoothing), np.nan)

    def line(self, x: str, points: np.ndarray) -> np.ndarray:
        """The same, once the window is full. The episodes that end first are not typical."""
        first = self.positions(x)[: self.smoothing].max(initial=0)
        return np.where(points >= first, self.at(x, points), np.nan)

    def area(self, last_step: float) -> float:
        """The line's mean over steps. A value stands for the steps since the one before it."""
        if not (count := int(np.searchsorted(self.steps, last_step, side="right"))):
            return np.nan
        window, sums = min(self.smoothing, count), np.cumsum(np.r_[0, self.values[:count]])
        widths = np.diff(np.r_[0, self.steps[window - 1 : count - 1], last_step])
        return float((sums[window:] - sums[:-window]) @ widths / (window * last_step))

    def reaches(self, threshold: float, x: str) -> float:
        """Where the mean of a full window is first at `threshold` or above; infinite if nowhere."""
        sums = np.cumsum(np.r_[0, self.values - threshold])
        rounding = 1e-7 * self.smoothing * abs(threshold)
        (found,) = np.nonzero(sums[self.smoothing :] - sums[: -self.smoothing] >= -rounding)
        return self.positions(x)[found[0] + self.smoothing - 1] if len(found) else np.inf


@dataclasses.dataclass(frozen=True)
class Measure:
    """What the curves show."""

    metric: str
    source: str
    smoothing: int

    @classmethod
    def chosen(
        cls, runs: Sequence[Run], metric: str, source: str | None, smoothing: Any
    ) -> "Measure":
        """Most of the explorer's training episodes explore, so it is judged by its evaluations."""
        if source is None:
            counts = (len(np.unique(run.evaluations["step"])) for run in runs)
            explores = any(run.config.explorer for run in runs)
            is_offline = any(run.config.offline for run in runs)
            evaluated = is_offline or (explores and min(counts) >= FEW_EVALUATIONS)
            source = "evaluation" if evaluated else "training"
        require_choice("source", source, SMOOTHING)
        try:
            smoothing = SMOOTHING[source] if smoothing is None else smoothing
            measure = cls(metric, source, number(smoothing, whole=True, at_least=1))
        except ValueError as expected:
            raise BdqnError(f"smoothing must be {expected}; got {smoothing!r}.") from None
        if metric not in _COLUMNS and not any(metric in measure._info(x)["name"] for x in runs):
            names = [*_COLUMNS, *sorted({n for run in runs for n in measure._info(run)["name"]})]
            known = f" In {source} they have {', '.join(names)}."
            raise BdqnError(
                f"No run has the metric {metric!r}.{suggestion(metric, names) or known}"
            )
        return measure

    @property
    def description(self) -> str:
        """Such as "training return, mean of 20 episodes"."""
        unit = "episodes" if self.source == "training" else "evaluations"
        mean = f", mean of {self.smoothing:,} {unit}" if self.smoothing > 1 else ""
        return f"{self.source} {self.metric}{mean}"

    def curves(self, run: Run) -> list[Curve]:
        """One for each seed."""
        rows, column = self._rows(run)
        summary, config = run.summary, run.config
        order = np.argsort(rows["seed"], kind="stable")
        bounds = np.searchsorted(rows["seed"][order], [*config.seeds, config.seeds.stop])
        whole = [
            [0, 0],
            *summary.get("timeline", ()),
            [summary["steps"], summary["training_seconds"]],
        ]
        curves = []
        for record, own in zip(summary["seeds"], np.split(order, bounds)[1:-1], strict=True):
            values, steps, episodes = (rows[name][own] for name in (column, "step", "episode"))
            last = {  # A live run's logs go further than its summary.
                "steps": max(record["steps"], int(steps.max(initial=0))),
                "episodes": max(record.get("episodes", 0), int(episodes.max(initial=0))),
            }
            is_stopped = summary["finished"] and record["steps"] < config.total_timesteps
            timeline = np.transpose(whole)
            curves.append(
                Curve(values, steps, episodes, self.smoothing, last, is_stopped, timeline)
            )
        return curves

    def _info(self, run: Run) -> np.ndarray:
        return run.info if self.source == "training" else run.evaluation_info

    def _rows(self, run: Run) -> tuple[np.ndarray, str]:
        if self.metric not in _COLUMNS:
            return self._info(run)[self._info(run)["name"] == self.metric], "value"
        if self.source == "training":
            return run.episodes, self.metric
        return run.evaluations[run.evaluations["policy"] == "vote"], self.metric


def common_end(curves: Sequence[Curve], x: str) -> float:
    """The point that all seeds have reached, but for those that a rule stopped."""
    running = [curve.end(x) for curve in curves if not curve.is_stopped]
    return min(running) if running else max(curve.end(x) for curve in curves)


def require_choice(name: str, value: Any, choices: Iterable[str]) -> None:
    """Refuse a value that is none of some words."""
    if value not in (choices := list(choices)):
        raise BdqnError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")
