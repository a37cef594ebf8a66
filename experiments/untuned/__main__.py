"""What does the default agent solve with no tuning, beside other agents, and which parts matter?"""

import ast
import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from experiments.study import Row, Study, distinct, select
from experiments.untuned import bsuite, suites
from experiments.untuned.suites import ABLATIONS, BASELINES, GRID_ABLATIONS, SUITES, Task

PARTS = [*SUITES, "baselines", "ablation", "bsuite", "montezuma"]
COMPARED = {
    "seas": suites.SEAS,
    "sparse": ["key-and-door", "costly-car", "corridor", "safe", "windy-rooms"],
}
TUNED_ON = ["sea-index", "key-and-door", "costly-car"]
"""The tasks on which the baselines are tuned, with seed 100."""
ABLATED = {
    "seas": ["sea-noisy-coordinates"],
    "sparse": ["key-and-door", "costly-car"],
    "minigrid": ["MiniGrid-DoorKey-8x8-v0"],
}
FEW_SEEDS = 3


class Untuned:
    """The study's parts, each of which gives rows."""

    def __init__(self) -> None:
        self.study = Study(
            "untuned",
            __doc__,
            parts={"nargs": "*", "choices": PARTS, "default": PARTS},
            only={"nargs": "+", "metavar": "TEXT", "help": "Only tasks whose names hold one."},
        )

    def wanted(self, name: str) -> bool:
        """Whether a task passes `--only`."""
        return any(text in name for text in self.study.arguments.only or [""])

    def run(self, suite: str, task: Task, agents: dict[str, Row]) -> list[Row]:
        """Some agents' seeds on a task."""
        if self.study.quick:
            task = task._replace(seeds=1, steps=600)
        return suites.trial(self.study, suite, task, agents)

    def tasks(self, names: dict[str, list[str]]) -> Iterator[tuple[str, Task]]:
        """Some tasks of some suites, with few seeds."""
        for suite, own in names.items():
            for task in SUITES[suite]:
                if task.name in own and self.wanted(task.name):
                    yield suite, task._replace(seeds=FEW_SEEDS)

    def baselines(self) -> Iterator[Row]:
        """Each with whichever of its candidates solves the most in tuning; the first, in a tie."""
        tuning = [task._replace(seeds=1) for task in SUITES["sparse"] if task.name in TUNED_ON]
        chosen = {}
        for name, candidates in BASELINES.items():
            own = {str(n): {"algorithm": name} | each for n, each in enumerate(candidates)}
            tuned = {number: settings | {"seed": 100} for number, settings in own.items()}
            rows = [row for task in tuning for row in self.run("sparse", task, tuned)]
            chosen[name] = own[max(own, key=lambda n: sum(select(rows, "solved", agent=n)))]
            yield from (row | {"suite": "tuning", "agent": name} for row in rows)
        for suite, task in self.tasks(COMPARED):
            yield from self.run(suite, task, chosen)

    def ablation(self) -> Iterator[Row]:
        """On MiniGrid, of the parts that only a grid of categories gets."""
        for suite, task in self.tasks(ABLATED):
            yield from self.run(suite, task, GRID_ABLATIONS if suite == "minigrid" else ABLATIONS)

    def bsuite(self) -> Iterator[Row]:
        """Each setting's score."""
        for name in filter(self.wanted, bsuite.EXPERIMENTS):
            cases = [{"experiment": name, "number": n} for n in bsuite.settings(name)]
            for row in self.study.run(bsuite.trial, cases):
                own = {"suite": "bsuite", "task": name, "agent": "explorer"}
                yield own | {"seed": row["number"], "value": row["score"]}

    def montezuma(self) -> Iterator[Row]:
        """Two seeds."""
        for row in suites.montezuma(self.study):
            yield row | {"suite": "montezuma", "task": "MontezumaRevenge-v5", "agent": "explorer"}

    def part(self, name: str) -> Iterator[Row]:
        """The rows of any part."""
        if name not in SUITES:
            yield from getattr(self, name)()
        for task in SUITES.get(name, ()):
            if self.wanted(task.name):
                yield from self.run(name, task, {"explorer": {}})


def cell(rows: list[Row], suite: str, task: str, agent: str) -> str:
    """The suite's measure, and how many seeds solved the task."""
    own = {"suite": suite, "task": task, "agent": agent}
    if not (values := select(rows, "value", **own)):
        return ""
    if suite == "bsuite":
        return f"{bsuite.experiment_score(task, values):.2f}"
    if suite == "classic":
        return ", ".join(f"{value:.3g}" for value in values)
    solved = select(rows, "solved", **own)
    count = f"{sum(solved)}/{len(solved)}"
    if suite == "minigrid":
        median = np.median(np.where(solved, values, np.inf))
        return f"{median:,.0f} ({count})" if np.isfinite(median) else count
    if suite == "sparse" or not any(solved):
        return count
    return f"{np.mean(values, where=solved):,.0f} ({count})"


def draw(rows: list[Row]) -> Figure:
    """The share of seeds that solved each task, for each agent that ran on them all."""
    shown = [row for row in rows if row["task"] in COMPARED.get(row["suite"], ())]
    agents = [name for name in distinct(shown, "agent") if name not in ABLATIONS]
    tasks = list(dict.fromkeys((row["suite"], row["task"]) for row in shown))
    figure = Figure(figsize=(7.5, 1.4 + 0.3 * len(tasks)), layout="constrained")
    axes = figure.subplots()
    for y, (suite, task) in enumerate(tasks):
        for x, agent in enumerate(agents):
            if solved := select(rows, "solved", suite=suite, task=task, agent=agent):
                axes.barh(y, 0.96, 0.9, x - 0.48, color="C0", alpha=0.06 + 0.5 * np.mean(solved))
                axes.text(x, y, cell(rows, suite, task, agent), ha="center", va="center")
    axes.set_xticks(range(len(agents)), agents)
    axes.set_yticks(range(len(tasks)), [task for _, task in tasks])
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
    axes.invert_yaxis()
    axes.margins(0.01)
    axes.set_title("Mean episodes to solve a sea, and seeds that solved each task\nBlank: not run")
    return figure


def with_earlier(rows: list[Row], path: Path) -> list[Row]:
    """The whole study takes hours, so a table keeps the rows that were not measured again."""

    def place(row: Row) -> tuple[str, str, str]:
        return row["suite"], row["task"], row["agent"]

    def value(text: str) -> Any:
        try:
            return ast.literal_eval(text)
        except ValueError, SyntaxError:
            return text or None

    lines = path.read_text().splitlines() if path.exists() else []
    earlier = [{name: value(text) for name, text in row.items()} for row in csv.DictReader(lines)]
    measured = {*map(place, rows)}
    rows = [row for row in earlier if place(row) not in measured] + rows
    tasks = [(suite, task.name) for suite, own in SUITES.items() for task in own]
    order = {task: number for number, task in enumerate(tasks)}
    return sorted(
        rows, key=lambda x: (order.get(place(x)[:2], len(order)), x["agent"] != "explorer")
    )


def main() -> None:
    """Run the parts that were asked for."""
    untuned = Untuned()
    arguments = untuned.study.arguments
    if arguments.quick:
        arguments.parts, arguments.only = ["seas"], ["sea-index"]
    rows = [row for name in arguments.parts for row in untuned.part(name)]
    rows = with_earlier(rows, untuned.study.output / f"{untuned.study.name}.csv")
    pairs = dict.fromkeys((row["suite"], row["task"]) for row in rows if row["suite"] != "tuning")
    answer = [
        {"suite": suite, "task": task}
        | {agent: cell(rows, suite, task, agent) for agent in distinct(rows, "agent")}
        for suite, task in pairs
    ]
    scores = [float(row["explorer"]) for row in answer if row["task"] in bsuite.SCORED]
    if len(scores) == len(bsuite.SCORED):
        answer.append({"suite": "bsuite", "task": "mean of 18", "explorer": np.mean(scores)})
    untuned.study.finish(rows, draw(rows), answer)


if __name__ == "__main__":
    main()
