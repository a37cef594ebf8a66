"""The ensemble's diagnostics: the heads' values, their spread, and Deep Sea's visits."""

import math
import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from bdqn_jax.reports import figures
from bdqn_jax.reports.figures import Lines
from bdqn_jax.reports.groups import Group

POINTS = 100
MAPS_IN_A_ROW = 5


def draw(
    tasks: dict[str, list[Group]], lines: Lines, curves: Callable[[str, Axes], None]
) -> Figure:
    """For each task, a row with its `curves` and the heads' values, and rows of any visits."""
    maps = {
        k: [g for g in own if _is_deep_sea(g) and g.label in lines.named]
        for k, own in tasks.items()
    }
    heights = {task: (3.2, 2.6 * math.ceil(len(maps[task]) / MAPS_IN_A_ROW)) for task in tasks}
    parts = [height for pair in heights.values() for height in pair if height]
    figure = figures.NotebookFigure(figsize=(12.6, sum(parts)), layout="constrained")
    rows = iter(figure.add_gridspec(len(parts), 1, height_ratios=parts))
    for task, rivals in tasks.items():
        row = next(rows).subgridspec(1, 3)
        first, second, third = (figure.add_subplot(row[n]) for n in range(3))
        curves(task, first)
        _values(rivals, lines, second)
        _spread(rivals, lines, third)
        if count := len(maps[task]):
            grid = next(rows).subgridspec(
                math.ceil(count / MAPS_IN_A_ROW), min(count, MAPS_IN_A_ROW)
            )
            _visits(maps[task], [figure.add_subplot(grid[n]) for n in range(count)])
    return figure


def _values(rivals: list[Group], lines: Lines, axes: Axes) -> None:
    for group in (group for group in rivals if group.label in lines.named):
        values = group.runs[0].values
        values = values[values["seed"] == group.runs[0].config.seed]
        style: Any = lines.style(group.label) | {"linewidth": 0.6, "alpha": 0.7}
        for head in np.unique(values["head"]):
            own = values[values["head"] == head]
            axes.plot(own["step"], own["value"], **style)
    _label(axes, "Each head's value (first seed)", "mean Q of a replay batch")


def _spread(rivals: list[Group], lines: Lines, axes: Axes) -> None:
    for group in rivals:
        each = [run.values[run.values["seed"] == x] for run in group.runs for x in run.config.seeds]
        if each := [own for own in each if len(own)]:
            steps, curves = np.linspace(0, max(own["step"][-1] for own in each), POINTS), []
            for own in each:
                at, which = np.unique(own["step"], return_inverse=True)
                spread = np.sqrt(np.bincount(which, own["deviation"] ** 2) / np.bincount(which))
                curves.append(np.interp(steps, at, spread, left=np.nan))
            lines.draw(axes, group.label, steps, np.array(curves))
    _label(axes, "Spread of the heads", "standard deviation of Q across heads")


def _is_deep_sea(group: Group) -> bool:
    return group.env.startswith("DeepSea-") and all(run.visits for run in group.runs)


def _visits(rivals: list[Group], panels: list[Axes]) -> None:
    """All of a task's maps are on one colour scale."""
    means = np.array(
        [np.mean([x for run in g.runs for x in run.visits.values()], 0) for g in rivals]
    )
    scale = LogNorm(means[means > 0].min(), means.max())
    for group, counts, axes in zip(rivals, means, panels, strict=True):
        grid = counts.reshape(math.isqrt(len(counts)), -1)
        image = axes.imshow(np.ma.masked_equal(grid, 0), norm=scale)
        axes.set_title(textwrap.fill(group.label, 28), fontsize=9)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(4, integer=True))
    panels[0].set(xlabel="column", ylabel="row")
    panels[0].figure.colorbar(
        image, ax=panels, label="visits per seed", format="%g", pad=0.01, panchor=False
    )


def _label(axes: Axes, title: str, quantity: str) -> None:
    axes.set(title=title, xlabel="environment steps", ylabel=quantity, xlim=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
