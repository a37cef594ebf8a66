"""A sweep's scores on its grid: the last name across, and the others down."""

import itertools
import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bdqn_jax.errors import BdqnError
from bdqn_jax.reports import figures, groups, statistics
from bdqn_jax.reports.groups import Group
from bdqn_jax.reports.scores import Scoring, or_never
from bdqn_jax.results import Run
from bdqn_jax.settings import labels
from bdqn_jax.settings.definitions import TASK

MAX_WRITTEN = 150
"""With more cells than this, their scores are only colours."""
MAX_TICKS = 25


def draw(runs: Sequence[Run], pooled: list[Group], scoring: Scoring) -> Figure:
    """A panel for each task, of interquartile means over seeds."""
    places = [_place(run) for run in runs]
    names = dict.fromkeys(name for place in sorted(places, key=len, reverse=True) for name in place)
    values = {name: [*dict.fromkeys(x[name] for x in places if name in x)] for name in names}
    if not (values := {name: own for name, own in values.items() if len(own) > 1}):
        raise BdqnError("A heatmap shows a sweep's grid. Give a sweep, with two cells on a task.")
    *down, across = values
    rows = [*itertools.product(*(values[name] for name in down))]
    ticks = [", ".join(row) for row in rows], values[across]
    width = 2.2 + 0.08 * max(map(len, ticks[0])) + min(8, max(2.4, 0.8 * len(ticks[1])))
    size = width, 1.4 + min(8, max(1.2, 0.45 * len(rows)))
    tasks = scoring.of(pooled)
    figure, panels = figures.panels(len(tasks), size)
    for (task, rivals), axes in zip(groups.by_task(pooled).items(), panels, strict=True):
        grid = np.full([len(own) for own in values.values()], np.nan)
        for group in rivals:  # A cell to which a name does not apply stands for all its values.
            place = _place(group.runs[0])
            at = tuple(
                own.index(place[x]) if x in place else slice(None) for x, own in values.items()
            )
            grid[at] = or_never(statistics.interquartile_mean(tasks[task].raw[group.label]))
        _fill(axes, grid.reshape(len(rows), -1), scoring)
        for axis, own in zip((axes.yaxis, axes.xaxis), ticks, strict=True):
            every = -(-len(own) // MAX_TICKS)
            axis.set_ticks(range(0, len(own), every), own[::every], parse_math=False)
        if sum(map(len, ticks[1])) > 8 * min(10, len(ticks[1])):
            axes.tick_params("x", labelrotation=45, labelrotation_mode="xtick")
        axes.set(xlabel=across, ylabel=", ".join(down))
        figures.title(axes, task)
    return figure


def _place(run: Run) -> dict[str, str]:
    own = {k: v for k, v in run.cell.items() if k.partition(".")[0] not in (*TASK, "seed")}
    return {name: labels.text(value) for name, value in own.items()}


def _fill(axes: Axes, grid: np.ndarray, scoring: Scoring) -> None:
    """Brighter is better."""
    shown = np.ma.masked_invalid(grid)
    image = axes.imshow(shown, cmap="viridis_r" if scoring.is_cost else "viridis", aspect="auto")
    axes.figure.colorbar(image, ax=axes, label=textwrap.fill(scoring.description, 28))
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    for (y, x), score in np.ndenumerate(grid if grid.size <= MAX_WRITTEN else np.zeros((0, 0))):
        text, colour = "no result" if np.isnan(score) else "not reached", "black"
        if shown[y, x] is not np.ma.masked:
            text = f"{score:,.0f}" if abs(score) >= 100 else f"{score:.3g}"
            colour = "black" if image.to_rgba(grid)[y, x, 1] > 0.6 else "white"
        axes.text(x, y, text, ha="center", va="center", color=colour, fontsize=9)
