"""What the studies share: arguments, a progress bar, saved trials, a table and a figure."""

import argparse
import csv
import hashlib
import json
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import rich.console
import rich.progress
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import bdqn_jax as bdqn

Row = dict[str, Any]


class Study:
    """One run of a study. Finished trials are kept, so an interrupted study carries on."""

    def __init__(self, name: str, question: str | None, **options: dict[str, Any]) -> None:
        parser = argparse.ArgumentParser(f"python -m experiments.{name}", description=question)
        parser.add_argument(
            "--quick", action="store_true", help="A tiny run, to see that it works."
        )
        parser.add_argument("--output", type=Path, default="results", help="Where to write.")
        for option, details in options.items():
            parser.add_argument(f"--{option.replace('_', '-')}", **details)
        self.arguments = parser.parse_args()
        self.quick, self.output = self.arguments.quick, self.arguments.output
        self.name = name + "-quick" * self.quick
        self.scratch = self.output / "trials" / self.name
        self.scratch.mkdir(parents=True, exist_ok=True)
        self.seconds = 0.0
        if not jax.config.jax_compilation_cache_dir:
            jax.config.update("jax_compilation_cache_dir", str(self.output / "trials" / "compiled"))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)

    def run(self, trial: Callable[..., list[Row]], cases: Sequence[Row]) -> list[Row]:
        """Call `trial(**case)` for each case that is not yet saved, and gather the rows."""
        rows: list[Row] = []
        console = rich.console.Console(stderr=True)
        for case in rich.progress.track(cases, self.name, console=console):
            path = self.folder(trial.__name__, case).with_suffix(".json")
            if not path.exists():
                began = time.monotonic()
                saved = {"rows": trial(**case), "seconds": time.monotonic() - began}
                path.with_suffix(".partial").write_text(json.dumps(saved, default=_plain))
                path.with_suffix(".partial").replace(path)
            saved = json.loads(path.read_text())
            self.seconds += saved["seconds"]
            rows += [case | row for row in saved["rows"]]
        return rows

    def sweep(self, env: Any, grid: Any, name: str = "", **settings: Any) -> list[bdqn.Run]:
        """Train a grid from where it was left. A `name` tells two objects of one class apart."""
        folder = self.folder(name, env, [*grid.items()], settings)
        runs = bdqn.sweep(env, grid, run_dir=folder, resume=True, **settings)
        for run in runs:
            if run.failure:  # A sweep goes on without such a cell, and a study's table must not.
                raise bdqn.BdqnError(f"{run.label} on {run.config.env}: {run.failure}")
        self.seconds += sum(run.summary["wall_seconds"] for run in runs)
        return runs

    def folder(self, *identity: Any) -> Path:
        """A place of its own for whatever `identity` describes."""
        digest = hashlib.sha256(json.dumps(identity, default=_plain).encode()).hexdigest()
        return self.scratch / digest[:16]

    def finish(self, rows: list[Row], figure: Figure, answer: Sequence[Row]) -> None:
        """Write the raw rows and the figure, and print the answer as a Markdown table."""
        with (self.output / f"{self.name}.csv").open("w", newline="") as file:
            names = dict.fromkeys(name for row in rows for name in row)
            writer = csv.DictWriter(file, names, lineterminator="\n")
            writer.writeheader()
            writer.writerows({name: _cell(value, 6) for name, value in r.items()} for r in rows)
        figure.savefig(self.output / f"{self.name}.png", dpi=110)
        names = dict.fromkeys(name for row in answer for name in row)
        lines = [list(names), ["---"] * len(names)]
        lines += [[_cell(row.get(name), 3) for name in names] for row in answer]
        print("\n".join(f"| {' | '.join(line)} |" for line in lines))
        print(
            f"{self.seconds:.0f} s. Wrote {self.output / self.name}.csv and .png", file=sys.stderr
        )


def panels(columns: int, rows: int = 1) -> tuple[Figure, list[Axes]]:
    """A figure, and its axes in reading order."""
    figure = Figure(figsize=(4.8 * columns, 3.7 * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).ravel())
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
    return figure, axes


def select(rows: Sequence[Row], column: str, **where: Any) -> list[Any]:
    """A column of the rows that match."""
    return [row[column] for row in rows if all(row.get(k) == v for k, v in where.items())]


def distinct(rows: Sequence[Row], column: str, **where: Any) -> list[Any]:
    """A column's values, each once, in order of appearance."""
    return list(dict.fromkeys(select(rows, column, **where)))


def band(
    axes: Axes, x: Any, by_seed: Any, label: str, statistic: Any = np.mean, **style: Any
) -> None:
    """A statistic of [seeds, x] as a line, with its 95% bootstrap interval."""
    value, low, high = bdqn.interval(by_seed, statistic=statistic)
    (line,) = axes.plot(x, value, label=label, **style)
    axes.fill_between(x, low, high, color=line.get_color(), alpha=0.18, lw=0)


def episodes_to_solve(study: Study, tasks: list[str], variants: Row, **settings: Any) -> list[Row]:
    """Train each seed of the paper's agent until it solves a built-in task, or runs out."""
    preset = "chain" if tasks[0].startswith("Chain") else "deep-sea"
    settings |= {"preset": preset, "stop_when_solved": True, "log_every": 10**12}
    return [
        {
            "variant": run.cell["variant"],
            "task": run.config.env,
            "seed": seed["seed"],
            "solved": seed["solved_at"] is not None,
            "episodes": seed["solved_at"] or seed["episodes"],
            "steps_per_second": round(run.summary["steps_per_second"]),
        }
        for run in study.sweep(tasks, {"variant": variants}, **settings)
        for seed in run.summary["seeds"]
    ]


def outcome(rows: Sequence[Row], **where: Any) -> str:
    """The median episodes to solve, and how many seeds did, from `episodes_to_solve`'s rows."""
    solved, episodes = (select(rows, column, **where) for column in ("solved", "episodes"))
    median = f"{np.median(episodes):.0f}" if 2 * sum(solved) > len(solved) else "fails"
    return f"{median} ({sum(solved)}/{len(solved)})" if solved else ""


def dots(axes: Axes, rows: Sequence[Row], column: str, **where: Any) -> None:
    """Episodes to solve for each value of a column: every seed, and the median's interval."""
    names = distinct(rows, column, **where)
    for y, name in enumerate(names):
        episodes, solved = (
            np.array(select(rows, c, **where, **{column: name})) for c in ("episodes", "solved")
        )
        median, low, high = bdqn.interval(episodes, statistic=np.median)
        heights = y + np.linspace(-0.2, 0.2, len(episodes))
        axes.plot([low, high], [y, y], color="C0", lw=8, alpha=0.25, solid_capstyle="butt")
        axes.plot(median, y, "|", color="C0", ms=16, mew=2)
        axes.plot(episodes[solved], heights[solved], ".", color="C0")
        axes.plot(episodes[~solved], heights[~solved], "x", color="C3")
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="episodes to solve (x: never solved)", xlim=0, ylim=(len(names) - 0.5, -0.5))


def variants_on_tasks(
    study: Study, variants: dict[str, Row], tasks: list[str], spare: int = 0
) -> tuple[list[Row], Figure, list[Row]]:
    """Bootstrapped DQN's variants on built-in tasks: rows, a figure with `spare` axes, a table."""
    if study.quick:
        variants, tasks = dict([*variants.items()][:1]), tasks[:1]
    seeds = 2 if study.quick else 4
    rows = [row for x in tasks for row in episodes_to_solve(study, [x], variants, num_seeds=seeds)]
    answer: list[Row] = [{"variant": name} for name in distinct(rows, "variant")]
    figure, axes = panels(len(tasks) + spare)
    for task, panel in zip(distinct(rows, "task"), axes, strict=False):
        dots(panel, rows, "variant", task=task)
        panel.set_title(task)
        for row in answer:
            speed = select(rows, "steps_per_second", task=task, variant=row["variant"])[0]
            row |= {
                task: outcome(rows, task=task, variant=row["variant"]),
                f"{task} steps/s": speed,
            }
    return rows, figure, answer


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def _cell(value: Any, digits: int) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 10**digits else f"{value:.{digits}g}"
    return "" if value is None else str(value)
