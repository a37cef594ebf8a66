"""One score for each seed, by task and label, and the same on a scale that all tasks share."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bdqn_jax.errors import BdqnError
from bdqn_jax.reports import atari, statistics
from bdqn_jax.reports.curves import AXES, Curve, Measure, common_end, require_choice
from bdqn_jax.reports.groups import Group, by_task
from bdqn_jax.settings.parsing import number

NEVER = 1e100
"""The score of a seed that did not reach a threshold. Unlike infinity, it can be resampled."""


class TaskScores(NamedTuple):
    """The seeds' scores on one task, by label."""

    step: int
    raw: dict[str, np.ndarray]
    normalised: dict[str, np.ndarray]
    """Higher is better. It is empty if nothing gives the task a scale."""
    scale: str
    """What they are normalised by, or why they are not."""


@dataclasses.dataclass(frozen=True)
class Scoring:
    """How a curve becomes a score."""

    measure: Measure
    by: str
    threshold: float | None

    @classmethod
    def chosen(cls, measure: Measure, by: str, threshold: Any) -> "Scoring":
        """From arguments as users type them."""
        require_choice("by", by, ("final", "area", *AXES))
        if by in AXES and threshold is None:
            raise BdqnError(
                f"A score by {by} needs the threshold that a seed is to reach. Give one."
            )
        if by not in AXES and threshold is not None:
            raise BdqnError("A threshold applies to a score by steps, episodes or seconds. Set by.")
        try:
            return cls(measure, by, None if threshold is None else number(threshold, whole=False))
        except ValueError as expected:
            raise BdqnError(f"threshold must be {expected}; got {threshold!r}.") from None

    @property
    def is_cost(self) -> bool:
        """Whether lower scores are better."""
        return self.by in AXES

    @property
    def description(self) -> str:
        """A phrase for a caption or an axis."""
        measure = self.measure
        if self.by == "area":
            return f"{measure.source} {measure.metric}, averaged over the run"
        if self.is_cost:
            return f"{self.by} to reach {self.threshold:g} in {measure.description}"
        return f"final {measure.description}"

    def of(self, groups: Sequence[Group]) -> dict[str, TaskScores]:
        """Each task's, at the last step that all its seeds have reached."""
        return {task: self._task(task, rivals) for task, rivals in by_task(groups).items()}

    def estimate(self, scores: np.ndarray) -> statistics.Estimate:
        """The interquartile mean and its interval; infinite where that needs a `NEVER`."""
        found = statistics.interval(scores, statistic=statistics.interquartile_mean)
        return statistics.Estimate(*map(or_never, found))

    def _task(self, task: str, rivals: list[Group]) -> TaskScores:
        curves = {group.label: group.curves(self.measure) for group in rivals}
        everyone = [curve for own in curves.values() for curve in own]
        step = int(common_end(everyone, "steps"))
        raw = {k: np.array([self._score(x, step) for x in own]) for k, own in curves.items()}
        if lacking := [label for label, scores in raw.items() if np.isnan(scores).any()]:
            raise BdqnError(
                f"On {task}, not every seed of {lacking[0]} has its {self.measure.source} "
                f"{self.measure.metric} by step {step:,}, the last that all have reached. "
                "Train for longer, lower eval_every, leave out the shortest run, or change source."
            )
        scores = np.concatenate([*raw.values()])
        published = self.measure.metric == "return" and atari.random_and_human(rivals[0].env)
        if self.is_cost and scores.min() < NEVER:
            least = scores.min() or 1
            scaled = {k: (x < NEVER) * least / np.maximum(x, least) for k, x in raw.items()}
            return TaskScores(step, raw, scaled, "the fastest seed")
        if self.is_cost:
            return TaskScores(step, raw, {}, "cannot be normalised: no seed reached the threshold")
        if published:
            (low, high), scale = published, "random and human"
        elif len(raw) == 1 or np.isclose(scores.min(), scores.max(), rtol=1e-9, atol=0):
            why = "it has one label" if len(raw) == 1 else "all its seeds have one score"
            return TaskScores(step, raw, {}, f"cannot be normalised: {why}")
        else:
            low, high, scale = scores.min(), scores.max(), "worst and best seed"
        return TaskScores(step, raw, {k: (x - low) / (high - low) for k, x in raw.items()}, scale)

    def _score(self, curve: Curve, step: int) -> float:
        if self.threshold is None:
            return curve.area(step) if self.by == "area" else curve.at("steps", [step])[0]
        if not len(curve.values):
            return np.nan
        in_time = curve.reaches(self.threshold, "steps") <= step
        return curve.reaches(self.threshold, self.by) if in_time else NEVER


def or_never(mean: float) -> float:
    """A mean of scores; infinite if a `NEVER` has a part in it."""
    return np.inf if mean > NEVER**0.5 else float(mean)


def shared(tasks: dict[str, TaskScores]) -> dict[str, TaskScores]:
    """The tasks that every label ran."""
    labels = {label for scores in tasks.values() for label in scores.raw}
    return {task: scores for task, scores in tasks.items() if scores.raw.keys() == labels}


def normalised(tasks: dict[str, TaskScores]) -> dict[str, list[np.ndarray]]:
    """Each label's normalised scores on each task that all ran, and that has a scale."""
    usable = [scores.normalised for scores in shared(tasks).values() if scores.normalised]
    return {label: [each[label] for each in usable] for label in (usable[0] if usable else ())}
