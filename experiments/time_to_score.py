"""How many seconds of training does it take to reach a score, here and in the fastest peers?"""

import collections
import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

import bdqn_jax as bdqn
from experiments import peers
from experiments.peers.settings import CANDIDATES, PQN
from experiments.study import Row, Study, distinct, panels, select

SEEDS, EPISODES, HELD = 8, 16, 3
EVALUATIONS = 100
"""The most that any agent gets."""
PATIENCE = 3
"""A peer gets so many times our seconds, and the default agent so many times the best peer's."""
OURS: dict[str, Row] = {
    "quick": {"preset": "quick"},
    "default": {"num_envs": 32, "steps_per_update": 8},
}


class Task(NamedTuple):
    """A score to reach, the steps between evaluations, and the most seconds that we get."""

    score: float
    every: int
    settings: Row
    longest: float = 60


_GYMNAX = {"backend": "gymnax"}
_MINATAR = {"sticky_actions": 0}  # As in gymnax, and so in rejax.
TASKS = {
    "CartPole-v1": Task(475, 4_096, _GYMNAX),
    "Acrobot-v1": Task(-100, 4_096, _GYMNAX),
    "LunarLander-v3": Task(200, 8_192, {}, 110),
    "Breakout-MinAtar": Task(10, 16_384, _MINATAR),
    "Asterix-MinAtar": Task(17, 32_768, _MINATAR),
}


def has_held(scores: list[list[float]], task: Task) -> bool:
    """Whether the seeds' median has been at the task's score in the last few evaluations."""
    return len(scores) >= HELD and bool(np.median(scores[-HELD:], axis=1).min() >= task.score)


def point(number: int, task: Task, seconds: float, scores: list[list[float]]) -> Row:
    """The row of one evaluation."""
    row = {"step": number * task.every, "seconds": seconds, "median": np.median(scores[-1])}
    return row | {
        "held": has_held(scores, task),
        "scores": " ".join(f"{x:.4g}" for x in scores[-1]),
    }


def ours(env: str, settings: Row, task: Task, evaluations: int = EVALUATIONS) -> list[Row]:
    """Each evaluation until the score has held. All seeds train at once, on every core."""
    seen: dict[int, list[float]] = collections.defaultdict(list)

    def stop(history: Any) -> bool:
        seen[history.step].append(history.votes["return"][-1])
        return has_held([scores for step, scores in seen.items() if step < history.step], task)

    lengths = {"total_timesteps": evaluations * task.every, "eval_every": task.every}
    lengths |= {"num_seeds": SEEDS, "eval_episodes": EPISODES, "checkpoint_every": 0}
    run = bdqn.train(env, stop=stop, progress=False, **lengths | task.settings | settings)
    if not seen:
        return []
    seconds = np.interp([*seen], *np.transpose(run.summary["timeline"]))
    rows = [point(n, task, x, [*seen.values()][:n]) for n, x in enumerate(seconds, 1)]
    count = next((n for n, row in enumerate(rows, 1) if row["held"]), len(rows))
    return [row | {"compile_seconds": run.summary["compile_seconds"]} for row in rows[:count]]


def theirs(env: str, candidate: Row, task: Task, patience: float) -> Iterator[Row]:
    """The same for a peer, whose seeds are shared among a process on each core."""
    is_sbx, cores = candidate["library"] == "SBX", sorted(os.sched_getaffinity(0))[:SEEDS]
    script = ("torch", "sbx_curve.py") if is_sbx else ("rejax", "rejax_curve.py")
    settings = candidate | {"env": env, "every": task.every, "episodes": EPISODES}
    with contextlib.ExitStack() as stack:
        outputs, scores = [], []
        for core, seeds in zip(cores, np.array_split(range(SEEDS), len(cores)), strict=True):
            words = peers.command(*script, settings | {"seeds": seeds.tolist()})
            process = subprocess.Popen(["taskset", "-c", str(core), *words], stdout=subprocess.PIPE)
            outputs.append(stack.enter_context(process).stdout)
            stack.callback(process.kill)
        for number in range(1, 10 * EVALUATIONS):
            seconds, each = zip(*(json.loads(next(output)) for output in outputs), strict=True)
            scores.append([score for own in each for score in own])
            yield (row := point(number, task, max(seconds), scores))
            if row["held"] or row["seconds"] > patience:
                return


def race(env: str) -> list[Row]:
    """Each agent in turn. A peer that another peer has beaten is not waited for."""
    task = TASKS[env]
    quick = ours(env, OURS["quick"] | {"time_limit": task.longest}, task)
    curves, patience = {"quick": quick}, min(PATIENCE * quick[-1]["seconds"], 2 * task.longest)
    for name, candidate in CANDIDATES[env].items():
        curves[name] = [*theirs(env, candidate, task, patience)]
        patience = min(patience, curves[name][-1]["seconds"])
    curves["default"] = ours(
        env, OURS["default"] | {"time_limit": min(PATIENCE * patience, task.longest / 2)}, task
    )
    return [{"agent": name} | row for name, curve in curves.items() for row in curve]


def whole_processes(study: Study) -> list[Row]:
    """`bdqn train CartPole-v1` and PQN from start to exit, each with a warm compilation cache."""
    cache = {"JAX_COMPILATION_CACHE_DIR": str(study.scratch / "cache")}
    env, rows = os.environ | cache | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1"}, []
    for seed in (100, *range(5)):  # The first fills the caches.
        pqn = {"library": "PQN", "env": "CartPole-v1", "agent": PQN, "seeds": [seed], "whole": True}
        commands = {"PQN": peers.command("rejax", "rejax_curve.py", pqn)}
        folders = {
            name: study.scratch / f"{name}-{time.time_ns()}" for name in ("default", "quick")
        }
        for name, folder in folders.items():
            words = ["train", "CartPole-v1", f"--seed={seed}", "--run-dir", folder]
            commands[name] = [sys.executable, "-m", "bdqn_jax", *words]
        commands["quick"].append("--preset=quick")
        if 0 < seed < 5:  # The untuned study has the default agent's other seeds.
            del commands["default"]
        for name, words in commands.items():
            began = time.perf_counter()
            output = subprocess.run(words, env=env, capture_output=True, check=True).stdout
            row = {"env": "whole process", "agent": name, "seed": seed}
            row["seconds"] = time.perf_counter() - began
            own = name in folders and bdqn.load_run(folders[name]).summary["seeds"][0]
            rows.append(row | {"scores": own["eval_return"] if own else float(output)})
    return [row for row in rows if row["seed"] < 5]


def outcome(rows: list[Row], env: str, agent: str) -> str:
    """The seconds until the score had held; for whole processes, the median and the worst score."""
    seconds, own = select(rows, "seconds", env=env, agent=agent), {"env": env, "agent": agent}
    if env not in TASKS:
        return f"{np.median(seconds):.1f} (lowest return {min(select(rows, 'scores', **own)):.0f})"
    return f"{'' if select(rows, 'held', **own)[-1] else 'over '}{seconds[-1]:.1f}"


def draw(rows: list[Row]) -> Figure:
    """Each task's curves, with ours in solid lines."""
    envs, agents = [x for x in distinct(rows, "env") if x in TASKS], distinct(rows, "agent")
    (figure, axes), lines = panels(min(len(envs) + 1, 3), 1 + len(envs) // 3), {}
    for env, panel in zip(envs, axes, strict=False):
        for agent in distinct(rows, "agent", env=env):
            curve = [select(rows, name, env=env, agent=agent) for name in ("seconds", "median")]
            style = f"C{agents.index(agent)}" + ("-" if agent in OURS else "--")
            (lines[agent],) = panel.plot(*curve, style)
        panel.axhline(TASKS[env].score, color="black", lw=0.5)
        panel.set(title=env, xlabel=f"training seconds for {SEEDS} seeds", ylabel="median return")
    for panel in axes[len(envs) :]:
        panel.set_axis_off()
    axes[-1].legend(lines.values(), lines, loc="center", frameon=False)
    return figure


def main() -> None:
    """Run the races."""
    names = [*TASKS, "whole"]
    study = Study(
        "time_to_score", __doc__, tasks={"nargs": "+", "choices": names, "default": names}
    )
    if study.quick:
        case = {"env": "CartPole-v1", "agent": "quick"}
        few = ours("CartPole-v1", OURS["quick"], Task(10, 256, {}), evaluations=5)
        rows = [case | row for row in few]
    else:
        rows = study.run(race, [{"env": env} for env in study.arguments.tasks if env in TASKS])
        rows += whole_processes(study) if "whole" in study.arguments.tasks else []
    answer = [
        {"task": env}
        | {name: outcome(rows, env, name) for name in distinct(rows, "agent", env=env)}
        for env in distinct(rows, "env")
    ]
    study.finish(rows, draw(rows), answer)


if __name__ == "__main__":
    main()
