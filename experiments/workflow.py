"""What does a sweep cost beside plain seeds, and how long do reports take on many runs and rows?"""

import dataclasses
import functools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import bdqn_jax as bdqn
from experiments.study import Row, Study, distinct, panels, select

SMALL = ["DeepSea-10", "--preset=deep-sea", "--total-timesteps=1000", "--buffer-size=1000"]
GRIDS = {18: (3, 2, 3), 500: (25, 10, 2)}
"""For so many runs: the learning rates, the prior scales and the seeds."""


def seconds(work: Callable[[], Any]) -> float:
    """By the clock on the wall."""
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def training(command: str, runs: int) -> list[Row]:
    """A whole process, which compiles afresh and writes its run directories."""
    rates, scales, seeds = GRIDS[runs]
    grid = {"learning_rate": np.geomspace(3e-4, 3e-3, rates), "prior_scale": range(1, scales + 1)}
    words = ["--grid", *(f"{name}={','.join(map(str, values))}" for name, values in grid.items())]
    words = [*words, f"--num-seeds={seeds}"] if command == "sweep" else [f"--num-seeds={runs}"]
    with tempfile.TemporaryDirectory() as folder:
        start = [
            "env",
            f"JAX_COMPILATION_CACHE_DIR={folder}/cache",
            sys.executable,
            "-m",
            "bdqn_jax",
        ]
        whole = [*start, command, *SMALL, *words, f"--run-dir={folder}/run"]
        return [
            {"seconds": seconds(lambda: subprocess.run(whole, check=True, capture_output=True))}
        ]


def reports(runs: int, episodes: int) -> list[Row]:
    """Copies of one run on disk, with made-up returns. Each has a label of its own."""
    run, rng = _trained(), np.random.default_rng(0)
    log = np.zeros(episodes, run.episodes.dtype)
    log["episode"] = np.arange(1, episodes + 1)
    log["step"] = np.linspace(1, run.summary["steps"], episodes)
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, str(n)) for n in range(runs)]
        for path in paths:
            log["return"] = rng.normal(size=episodes)
            dataclasses.replace(run, episodes=log).save(path)
        labels = [f"run {n}" for n in range(runs)]
        works = {
            "plot": lambda: bdqn.plot(paths, labels=labels, output=Path(folder, "figure.png")),
            "compare": lambda: bdqn.compare(paths, labels=labels),
            "evaluate": lambda: bdqn.evaluate(paths),
        }
        return [{"command": name, "seconds": seconds(work)} for name, work in works.items()]


@functools.cache
def _trained() -> bdqn.Run:
    """Every report is made once, so that no timing includes imports or compiling."""
    settings = {"total_timesteps": 1_000, "checkpoint_every": 0}
    run = bdqn.train("DeepSea-10", preset="deep-sea", progress=False, **settings)
    bdqn.plot(run), bdqn.compare(run), bdqn.evaluate(run)
    return run


def main() -> None:
    """Time it all, on a machine that should be idle."""
    study = Study("workflow", __doc__)
    sizes = [(2, 100)] if study.quick else [(10, 100), (1_000, 100), (1, 10_000_000)]
    rows = study.run(reports, [{"runs": runs, "episodes": count} for runs, count in sizes])
    cases = [{"command": name, "runs": runs} for runs in GRIDS for name in ("train", "sweep")]
    rows += study.run(training, [] if study.quick else cases)
    figure, [axes] = panels(1)
    for command in distinct(rows, "command"):
        where = {"command": command} | ({} if command in ("train", "sweep") else {"episodes": 100})
        axes.loglog(*(select(rows, x, **where) for x in ("runs", "seconds")), "o-", label=command)
    axes.set(xlabel="runs", ylabel="seconds")
    axes.legend(frameon=False)
    study.finish(rows, figure, rows)


if __name__ == "__main__":
    main()
