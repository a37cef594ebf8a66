"""`bdqn compare`: labels against each other, over seeds and tasks."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bdqn_jax.reports import formats, groups, scores, statistics
from bdqn_jax.reports.curves import Measure
from bdqn_jax.reports.scores import Scoring, TaskScores
from bdqn_jax.results import Run
from bdqn_jax.settings.resolution import FEW_EVALUATIONS

FEW_SEEDS = 5
FEW_LABELS = 8
"""So many are compared in all pairs. Of more, the best is compared with each other."""


class Comparison(dict[str, Any]):
    """Rows of `tasks`, `overall` and `improvement`, with the `score` that they hold and `notes`."""

    def format(self, kind: str = "text") -> str:
        """The comparison as text, json, csv, markdown or latex."""
        return formats.comparison(self, kind)

    def _repr_markdown_(self) -> str:
        return self.format("markdown")


def compare(
    runs: Sequence[Run], by: str, threshold: Any, metric: str, source: str | None, smoothing: Any
) -> Comparison:
    """Scores by task, over all tasks and between labels, with notes on what limits them."""
    pooled = groups.pooled(runs)
    measure = Measure.chosen(groups.runs_of(pooled), metric, source, smoothing)
    scoring = Scoring.chosen(measure, by, threshold)
    tasks, column = scoring.of(pooled), f"iqm_{metric if by == 'final' else by}"
    rows = [
        {"task": task, "label": label, "step": own.step, "seeds": len(values)}
        | ({"reached": int((values < scores.NEVER).sum())} if scoring.is_cost else {})
        | _plain(column, scoring.estimate(values))
        | {"normalised_by": own.scale}
        for task, own in tasks.items()
        for label, values in own.raw.items()
    ]
    overall = [
        {"label": label, "tasks": len(x)}
        | _plain("normalised_iqm", statistics.interval(*x, statistic=statistics.interquartile_mean))
        for label, x in scores.normalised(tasks).items()
    ]
    return Comparison(
        score={"column": column, "description": scoring.description, "source": measure.source},
        tasks=rows,
        overall=overall,
        improvement=_improvement([*scores.shared(tasks).values()], overall, scoring.is_cost),
        notes=_notes(runs, tasks) + _on_source(groups.runs_of(pooled), scoring),
    )


def _improvement(tasks: list[TaskScores], overall: list[Any], is_cost: bool) -> list[Any]:
    labels = [*tasks[0].raw] if tasks else []
    better = {label: [(-1) ** is_cost * task.raw[label] for task in tasks] for label in labels}
    pairs = [*itertools.combinations(labels, 2)] if len(labels) <= FEW_LABELS else []
    if overall and not pairs:
        best = max(overall, key=lambda row: row["normalised_iqm"])["label"]
        pairs = [(best, label) for label in labels if label != best]
    return [
        {"label": a, "over": b}
        | _plain("probability", statistics.improvement(better[a], better[b]))
        for a, b in pairs
    ]


def _notes(runs: Sequence[Run], tasks: dict[str, TaskScores]) -> list[str]:
    notes = []
    for run in runs:
        if run.failure:
            notes.append(f"{groups.name(run)} has failed, and is left out. {run.failure}")
        elif not run.summary["finished"]:
            notes.append(f"{groups.name(run)} is unfinished.")
        elif any(seed["steps"] < run.config.total_timesteps for seed in run.summary["seeds"]):
            notes.append(
                f"{groups.name(run)} stopped seeds early. Each keeps the score it had then."
            )
    if any(len(x) < FEW_SEEDS for task in tasks.values() for x in task.raw.values()):
        notes.append(f"With fewer than {FEW_SEEDS} seeds, bootstrap intervals are too narrow.")
    for name, task in tasks.items():
        if name not in scores.shared(tasks):
            notes.append(f"Not every label ran {name}, so it is left out overall.")
        elif not task.normalised:
            notes.append(f"{name} {task.scale}. It is left out overall.")
    return notes


def _on_source(runs: list[Run], scoring: Scoring) -> list[str]:
    if scoring.measure.source == "training":
        explored = "The explorer's training episodes mostly explore. See source evaluation too."
        return [explored] * any(run.config.explorer for run in runs)
    fewest = min(len(np.unique(run.evaluations["step"])) for run in runs)
    coarse = f"A run has only {fewest} evaluation(s), so its score is coarse. Lower eval_every."
    return [coarse] * (scoring.by != "final" and fewest < FEW_EVALUATIONS)


def _plain(name: str, estimate: statistics.Estimate) -> dict[str, Any]:
    """JSON has no infinity: what was never reached is None."""
    value, low, high = (float(x) if math.isfinite(x) else None for x in estimate)
    return {name: value, "interval": None if np.isnan(estimate.low) else [low, high]}
