"""`bdqn plot`: learning curves and performance profiles, and the way to the other kinds."""

from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from bdqn_jax.errors import BdqnError
from bdqn_jax.reports import diagnostics, figures, groups, heatmap, scores
from bdqn_jax.reports.curves import AXES, Curve, Measure, common_end, require_choice
from bdqn_jax.reports.figures import Lines
from bdqn_jax.reports.groups import Group
from bdqn_jax.results import Run
from bdqn_jax.runs import files

POINTS = 200


def draw(
    runs: Sequence[Run],
    output: files.PathLike | None,
    *,
    kind: str = "curves",
    metric: str = "return",
    source: str | None = None,
    x: str = "steps",
    smoothing: int | None = None,
    by: str = "final",
    threshold: float | None = None,
) -> Figure:
    """The figure, which is saved if `output` is given."""
    require_choice("kind", kind, ("curves", "diagnostics", "heatmap", "profile"))
    require_choice("x", x, AXES)
    pooled = groups.pooled(runs)
    measure = Measure.chosen(groups.runs_of(pooled), metric, source, smoothing)
    scoring = scores.Scoring.chosen(measure, by, threshold)
    if x != "steps" if kind in ("heatmap", "profile") else by != "final":
        raise BdqnError("x is for curves and diagnostics, and by is for a heatmap or a profile.")
    with mpl.rc_context(figures.STYLE):
        if kind == "heatmap":
            figure = heatmap.draw(runs, pooled, scoring)
        elif kind == "profile":
            figure = _profile(pooled, scoring)
        else:
            figure = _curves(pooled, measure, x, with_diagnostics=kind == "diagnostics")
        if failed := sum(bool(run.failure) for run in runs):
            figure.suptitle(
                f"Left out: {failed} failed run{'s' * (failed > 1)}", fontsize=9, x=1, ha="right"
            )
        if output is not None:
            figures.save(figure, output)
    return figure


def _curves(pooled: list[Group], measure: Measure, x: str, with_diagnostics: bool) -> Figure:
    curves = {(group.task, group.label): group.curves(measure) for group in pooled}
    if not any(len(curve.values) for own in curves.values() for curve in own):
        raise BdqnError(
            f"No run has any {measure.source} {measure.metric} yet. Train for longer, or choose "
            "another source."
        )
    lines, tasks = (
        Lines([*dict.fromkeys(g.label for g in pooled)], _ranked(curves)),
        groups.by_task(pooled),
    )

    def panel(task: str, axes: Axes) -> None:
        everyone = [curve for group in tasks[task] for curve in curves[task, group.label]]
        furthest = max(curve.end(x) for curve in everyone)
        for group in tasks[task]:
            own = curves[task, group.label]
            end = furthest if all(curve.is_stopped for curve in own) else common_end(own, x)
            points = _points(own, x, end)
            lines.draw(
                axes, group.label, points, np.array([curve.line(x, points) for curve in own])
            )
        figures.title(axes, task)
        is_offline = x == "steps" and all(run.config.offline for run in groups.runs_of(tasks[task]))
        axes.set(
            xlabel="offline steps" if is_offline else AXES[x],
            ylabel=measure.description.replace(", ", ",\n"),
            xlim=0,
        )
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if x != "seconds" else "{x:g}")

    if with_diagnostics:
        figure = diagnostics.draw(tasks, lines, panel)
    else:
        figure, panels = figures.panels(len(tasks))
        for task, axes in zip(tasks, panels, strict=True):
            panel(task, axes)
    lines.add_legend(figure, _seeds([len(own) for own in curves.values()], "Means of"))
    return figure


def _points(curves: list[Curve], x: str, end: float) -> np.ndarray:
    """Where the values lie, if they are few, so that a line joins them; otherwise evenly spread."""
    if sum(len(curve.values) for curve in curves) <= POINTS * len(curves):
        own = np.unique(np.concatenate([[end], *(curve.positions(x) for curve in curves)]))
        if len(own) <= POINTS:
            return own[own <= end]
    return np.linspace(0, end, POINTS)


def _ranked(curves: dict[tuple[str, str], list[Curve]]) -> list[str]:
    """The labels by the mean of their last values, from the highest."""
    last: dict[str, list[float]] = {label: [] for _, label in curves}
    for (_, label), own in curves.items():
        last[label] += [curve.at("steps", [np.inf])[0] for curve in own if len(curve.values)]
    return sorted(last, key=lambda label: -np.mean(last[label] or -np.inf))


def _profile(pooled: list[Group], scoring: scores.Scoring) -> Figure:
    """The share of seeds above each normalised score, with tasks weighed alike."""
    tasks = scoring.of(pooled)
    if not (by_label := scores.normalised(tasks)):
        why = next(iter(scores.shared(tasks).items()), None)
        cause = f"{why[0]} {why[1].scale}" if why else "no task was run by every label"
        raise BdqnError(f"There is no profile to draw: {cause}. Plot the curves.")
    everyone = np.concatenate([x for own in by_label.values() for x in own])
    levels = np.linspace(min(0, everyone.min()), max(1, everyone.max()), POINTS)
    ranked = sorted(by_label, key=lambda label: -np.concatenate(by_label[label]).mean())
    (figure, (axes,)), lines = figures.panels(1), Lines([*by_label], ranked)

    def share(*each: np.ndarray, axis: int) -> Any:
        return np.mean([task.mean(axis=axis) for task in each], axis=0)

    for label, own in by_label.items():
        lines.draw(axes, label, levels, *(x[:, None] >= levels for x in own), statistic=share)
    figures.title(axes, f"Profile over {len(own)} task{'s' * (len(own) > 1)}")
    axes.set(xlabel=f"normalised score\n({scoring.description})", ylim=(0, 1.02))
    axes.set_ylabel("share of seeds with that score or more")
    lines.add_legend(
        figure, _seeds([len(x) for each in by_label.values() for x in each], "Each task has")
    )
    return figure


def _seeds(counts: list[int], opening: str) -> str:
    number = " to ".join(map(str, dict.fromkeys((min(counts), max(counts)))))
    return f"{opening} {number} seeds" if max(counts) > 1 else "One seed each"
