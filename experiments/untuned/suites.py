"""The suites, each with its one compute budget, and the agents that run on them."""

from typing import Any, NamedTuple

import bdqn_jax as bdqn
from experiments.study import Row, Study
from experiments.untuned.tasks import TASKS, Sea

EPISODES = 100
"""Fresh episodes behind every return."""
SEAS = [name for name in TASKS if name.startswith("sea-")]
ONE_ENVIRONMENT = {"num_envs": 1, "steps_per_update": 1}
MINIGRID = {"num_envs": 8}


class Task(NamedTuple):
    """A task of a suite. With a `target`, the measure is how soon a check reaches `good`."""

    name: str
    seeds: int
    steps: int
    good: float | None = None
    check_every: int = 0
    target: int | None = None


SUITES: dict[str, list[Task]] = {
    "seas": [Task(x, 10, 30 * 600, None, 300, 512 if "nois" in x else 256) for x in SEAS],
    "sparse": [Task(name, 10, 200_000) for name in TASKS],
    "deep-sea": [
        Task("DeepSea-100", 10, 100 * 1_000, 0.985, 1_000, 698),
        Task("DeepSea-250", 3, 250 * 3_000, 0.985, 2_500, 2_500),
    ],
    "minigrid": [
        Task("MiniGrid-DoorKey-8x8-v0", 3, 200_000, 0.9, 10_000, 60_000),
        Task("MiniGrid-KeyCorridorS3R3-v0", 3, 1_700_000, 0.8, 50_000, 1_700_000),
        Task("MiniGrid-MultiRoom-N6-v0", 3, 1_000_000, 0.5, 50_000, 1_000_000),
        Task("MiniGrid-DoorKey-16x16-v0", 3, 1_000_000, 0.9, 50_000, 1_000_000),
    ],
    "classic": [
        *(Task(x, 5, 200_000) for x in ("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Taxi-v3")),
        Task("FrozenLake-v1", 5, 200_000),
        Task("LunarLander-v3", 5, 1_000_000),
    ],
}
BUDGETS = {"seas": ONE_ENVIRONMENT, "deep-sea": ONE_ENVIRONMENT, "minigrid": MINIGRID}

BASELINES: dict[str, list[Row]] = {
    "bootstrapped": [{}, {"prior_scale": 1}, {"prior_scale": 20, "normalize_rewards": True}],
    "rnd": [{}, {"bonus_scale": 5}, {"bonus_scale": 0.05}],
    "noisy": [{}, {"learning_rate": 3e-4}, {"normalize_rewards": True}],
    "ez-greedy": [{}, {"epsilon_end": 0.2}, {"epsilon_end": 0.05, "repeat_exponent": 1.5}],
}
"""Each algorithm's defaults, and two other candidates for its tuning."""
ABLATIONS: dict[str, Row] = {
    "no planner": {"planned_share": 0},
    "no novelty episodes": {"novelty_share": 0},
    "no cell values": {"cell_rate": 0},
    "raw rewards": {"normalize_rewards": False},
    "uniform replay": {"recent_fraction": 0},
}
GRID_ABLATIONS: dict[str, Row] = {
    "no element counts": {"count_elements": False},
    "no recall": {"recall": False},
    "no repeat penalty": {"repeat_penalty": 0},
    "no action gap": {"action_gap": 0},
}


def environment(suite: str, task: Task) -> tuple[Any, float | None]:
    """What to train on, and the return at which it is solved."""
    if task.name not in TASKS:
        return task.name, task.good
    env = TASKS[task.name]()
    if suite == "sparse" and isinstance(env, Sea):
        env = TASKS[task.name](size=20)
    return env, env.good


def trial(study: Study, suite: str, task: Task, agents: dict[str, Row]) -> list[Row]:
    """Each agent's and seed's episodes or steps to the first good check; or its final return."""
    env, good = environment(suite, task)
    settings = BUDGETS.get(suite, {}) | {"eval_every": task.check_every}
    settings |= {"num_seeds": task.seeds, "total_timesteps": task.steps}
    if task.target:
        settings |= {"eval_episodes": EPISODES, "stop": lambda h: h.votes["return"][-1] >= good}
    rows = []
    for run in study.sweep(env, {"agent": agents}, f"{suite} {task.name}", **settings):
        agent = run.cell["agent"]
        case = {"suite": suite, "task": task.name, "settings": agents[agent]}
        for own in run.summary["seeds"]:
            value, score = _measured(run, own, suite, task)
            solved = None if good is None else score >= good
            row = {"seed": own["seed"], "value": value, "return": score, "solved": solved}
            rows.append(case | row | {"agent": agent})
    return rows


def _measured(run: bdqn.Run, seed: Row, suite: str, task: Task) -> tuple[float, float]:
    """The suite's measure for one of a summary's seeds, and its last return."""
    if task.target:
        return seed["steps" if suite == "minigrid" else "episodes"], seed["eval_return"]
    count = EPISODES * (10 if suite == "classic" else 1)
    score = bdqn.evaluate(run, seed=seed["seed"], episodes=count)["mean_return"]
    return score, score


def montezuma(study: Study) -> list[Row]:
    """How many of the last 100 training games got the key, which is the first thing that pays."""
    runs = study.sweep(
        "MontezumaRevenge-v5", {"seed": [0, 1]}, total_timesteps=2_000_000, eval_every=0
    )
    keys = {run.config.seed: int((run.returns()[-100:] > 0).sum()) for run in runs}
    return [{"seed": seed, "value": count, "solved": count > 50} for seed, count in keys.items()]
