"""What all figures share: their style, their panels, a legend outside them, and their files."""

import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from bdqn_jax.errors import BdqnError, file_errors
from bdqn_jax.reports import statistics
from bdqn_jax.runs import files

# Labels are users' text: a dollar sign in one is no formula. Publishers ask for TrueType fonts.
STYLE: Any = {"text.parse_math": False, "pdf.fonttype": 42, "font.size": 10, "axes.titlesize": 11}
STYLE |= {"axes.spines.top": False, "axes.spines.right": False}
COLUMNS = 3
FEW_POINTS = 6
MAX_NAMED, MAX_BANDS = 20, 10
"""With more labels than the first, only so many as the second are named, and the rest are grey."""
_CHARACTERS_PER_INCH, _LINE_INCHES = 13, 0.2


class NotebookFigure(Figure):
    """A figure that a notebook shows without pyplot, whose global state we leave alone."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


class Lines:
    """Each label's colour and dashes, which it keeps in every panel."""

    def __init__(self, labels: Sequence[str], best_first: Sequence[str]) -> None:
        shown = {*labels} if len(labels) <= MAX_NAMED else {*best_first[:MAX_BANDS]}
        self.named = {
            label: {"color": f"C{n % 10}", "linestyle": "--" if n >= 10 else "-", "linewidth": 1.5}
            for n, label in enumerate(label for label in labels if label in shown)
        }
        self._others = len(labels) - len(shown)

    def style(self, label: str) -> dict[str, Any]:
        """The keywords for a label's line."""
        return self.named.get(label) or {"color": "0.8", "linewidth": 0.6, "zorder": 1}

    def draw(self, axes: Axes, label: str, x: Any, *by_seed: np.ndarray, **options: Any) -> None:
        """A statistic of samples of [seeds, x], with its 95% interval unless there are many."""
        style, statistic = self.style(label), options.get("statistic", np.mean)
        known = np.isfinite(np.concatenate(by_seed)).all(axis=0)
        samples = [sample[:, known] for sample in by_seed]
        if known.any() and label in self.named and len(self.named) <= MAX_BANDS:
            _, low, high = statistics.interval(*samples, statistic=statistic)
            axes.fill_between(x[known], low, high, color=style["color"], alpha=0.15, lw=0)
        dots: Any = {"marker": "o", "markersize": 4} if known.sum() <= FEW_POINTS else {}
        axes.plot(x[known], statistic(*(x.T for x in samples), axis=-1), **style | dots)

    def add_legend(self, figure: Figure, title: str) -> None:
        """Put the legend below the panels, in room that is added for it."""
        width, height = figure.get_size_inches()
        width = max(width, 7.5 if len(self.named) > MAX_BANDS else 6.5)
        room = int(width * _CHARACTERS_PER_INCH)
        entries = [
            *self.named.items(),
            *[(f"{self._others} others", self.style(""))] * bool(self._others),
        ]
        names = [textwrap.fill(name, room - 8) for name, _ in entries]
        longest = max(len(line) for name in names for line in name.split("\n"))
        columns = max(1, min(len(names), room // (longest + 8)))
        rows = math.ceil(len(names) / columns) + sum(name.count("\n") for name in names)
        figure.set_size_inches(width, height + _LINE_INCHES * (rows + 1.5))
        handles = [Line2D([], [], **style) for _, style in entries]
        options: Any = {"fontsize": 9, "title_fontsize": 9, "frameon": False, "ncols": columns}
        figure.legend(handles, names, loc="outside lower center", title=title, **options)


def panels(count: int, size: tuple[float, float] | None = None) -> tuple[Figure, list[Axes]]:
    """A figure and so many panels, in reading order."""
    columns = 2 if count == 4 else min(count, COLUMNS)
    rows, (width, height) = (
        math.ceil(count / columns),
        size or ((6, 3.8) if count == 1 else (4.2, 3.1)),
    )
    figure = NotebookFigure(figsize=(width * columns, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, n + 1) for n in range(count)]


def title(axes: Axes, text: str) -> None:
    """Name a panel, on as many lines as that takes."""
    axes.set_title(textwrap.fill(text, 42))


def save(figure: Figure, output: files.PathLike) -> None:
    """Write a figure in the format that its name ends in."""
    path = files.local_path(output)
    kind = path.suffix[1:].lower()
    if kind not in figure.canvas.get_supported_filetypes():
        raise BdqnError(f"Cannot write a figure named {path.name}. End it in .png, .pdf or .svg.")
    with file_errors(f"write {path}"), files.replacing(path) as file:
        figure.savefig(file, format=kind, dpi=150)
