"""bsuite's own environments and scores, for an agent with no settings but a compute budget."""

import functools
import importlib
from typing import Any

import gymnasium
import numpy as np

import bdqn_jax as bdqn
from experiments.study import Row

VARIED = [f"{name}{kind}" for name in ("bandit", "catch", "cartpole", "mountain_car")
          for kind in ("", "_noise", "_scale")]  # fmt: skip
SCORED = [*VARIED, "deep_sea", "deep_sea_stochastic", "cartpole_swingup"]
SCORED += ["umbrella_length", "umbrella_distract", "discounting_chain"]
"""The 18 experiments whose mean is published."""
EXPERIMENTS = [*SCORED, "memory_len", "memory_size"]
BUDGET = {"num_envs": 8, "steps_per_update": 4}
LOGGED = {round(r * 10**p) for p in range(5) for r in (1, 1.2, 1.4, 1.7, 2, 2.5, *range(3, 10))}
"""The episodes at which bsuite looks."""


def sweep(experiment: str) -> Any:
    """bsuite's module that holds an experiment's `SETTINGS` and `NUM_EPISODES`."""
    return importlib.import_module(f"bsuite.experiments.{experiment}.sweep")


def settings(experiment: str) -> range:
    """Every fourth setting where the others differ from it only in their seeds; otherwise all."""
    only_seeds = experiment in VARIED or experiment == "discounting_chain"
    return range(0, len(sweep(experiment).SETTINGS), 4 if only_seeds else 1)


class Recorded(gymnasium.Env):
    """One of bsuite's environments. As each episode ends, it logs what bsuite's totals gained."""

    def __init__(self, name: str, log: list[Row]) -> None:
        import bsuite

        experiment, number = name.split("/")
        self.env = bsuite.load(experiment, sweep(experiment).SETTINGS[int(number)])
        self.log, self.totals, self.paid = log, {}, 0.0
        spec = self.env.observation_spec()
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (np.prod(spec.shape),))
        self.action_space = gymnasium.spaces.Discrete(self.env.action_spec().num_values)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Begin an episode."""
        return self.env.reset().observation.astype(np.float32).ravel(), {}

    def step(self, action: Any) -> Any:
        """An episode's last step has discount 0 in bsuite, even at a time limit."""
        step = self.env.step(int(action))
        self.paid += step.reward
        if step.last():
            totals = self.env.bsuite_info() | {"total_return": self.paid}
            self.log.append({k: v - self.totals.get(k, 0) for k, v in totals.items()})
            self.totals = totals
        return step.observation.astype(np.float32).ravel(), step.reward, step.last(), False, {}


def counts_as_solved(episodes: int, bad_episodes: float, stochastic: bool) -> bool:
    """Deep Sea's test: the share of episodes that chose to leave the diagonal is low enough."""
    looks = episodes in LOGGED and (episodes >= 100 or not stochastic)
    return looks and bad_episodes / episodes < (0.8 if stochastic else 0.9)


def solved_at(log: list[Row], stochastic: bool) -> int | None:
    """The first episode at which a Deep Sea counts as solved."""
    bad = np.cumsum([row["total_bad_episodes"] for row in log])
    looked = (n for n in sorted(LOGGED) if n <= len(bad))
    return next((n for n in looked if counts_as_solved(n, bad[n - 1], stochastic)), None)


def setting_score(experiment: str, setting: Row, log: list[Row]) -> float:
    """One run's score, from each episode's part of bsuite's totals."""

    def column(name: str) -> np.ndarray:
        return np.array([row[name] for row in log])

    match experiment.removesuffix("_noise").removesuffix("_scale"):
        case "bandit" | "catch" as name:
            score = 1 - column("total_regret").mean() / (0.5 if name == "bandit" else 1.6)
        case "cartpole" | "cartpole_swingup" as name:
            returns, (best, good) = column("raw_return"), (1_000, 500)
            best, good = (700, 100) if name == "cartpole_swingup" else (best, good)
            score = (np.clip(returns.mean() / best, 0, 1) + (returns.max() > good)) / 2
        case "mountain_car":
            score = 1 + (100 + column("raw_return").mean()) / 1_000
        case "deep_sea" | "deep_sea_stochastic" as name:
            first = solved_at(log, stochastic=name != "deep_sea")
            score = first is not None and first < 2 ** setting["size"] + 100
        case "umbrella_length" | "umbrella_distract":
            score = column("total_regret").mean() < 0.5
        case "discounting_chain":
            score = 1 - 10 * (1.1 - column("total_return").mean())
        case _:
            score = (1 - column("total_perfect").mean()) / 0.5 < 0.75
    return float(np.clip(score, 0, 1))


def is_decided(experiment: str, log: list[Row], episodes: int) -> bool:
    """Whether a run that only passes or fails would get the same score however it went on."""
    if experiment.startswith("deep_sea"):
        return solved_at(log, stochastic=experiment != "deep_sea") is not None
    if not experiment.startswith(("umbrella", "memory")):
        return False
    ends = {"total_regret": 0, "total_perfect": 1}, {"total_regret": 2, "total_perfect": 0}
    best, worst = (setting_score(experiment, {}, log + [x] * (episodes - len(log))) for x in ends)
    return best == worst


def experiment_score(experiment: str, scores: list[float]) -> float:
    """The settings' mean. Across noises or scales, bsuite takes off half their deviation."""
    mean = float(np.mean(scores))
    varies = experiment.endswith(("_noise", "_scale"))
    return (mean + max(0, mean - varies * float(np.std(scores)))) / 2


def trial(experiment: str, number: int, episodes: int = 0, **agent: Any) -> list[Row]:
    """One setting, with its number as the seed. Episodes count in the order in which they end."""
    log: list[Row] = []
    episodes = episodes or sweep(experiment).NUM_EPISODES

    def stop(history: Any) -> bool:
        return len(log) >= episodes or is_decided(experiment, log, episodes)

    run = bdqn.train(
        functools.partial(Recorded, f"{experiment}/{number}", log),
        **{"seed": number, "total_timesteps": 10**9, "log_every": 10**9} | BUDGET | agent,
        stop=stop,
        eval_every=2_000,
        eval_episodes=0,
        progress=False,
    )
    score = setting_score(experiment, sweep(experiment).SETTINGS[number], log[:episodes])
    return [{"score": score, "steps": run.summary["steps"]}]
