"""How do we score on bsuite's three exploration experiments, beside its own agents?"""

from typing import Any

import numpy as np

import bdqn_jax as bdqn
from experiments.deep_sea import goes_right
from experiments.study import Row, Study, distinct, panels, select

SIZES, LEVELS = range(10, 51, 2), range(20)
EPISODES, SWINGUP_EPISODES = 10_000, 1_000
PUBLISHED = {"deep_sea": 1.0, "deep_sea_stochastic": 0.86, "cartpole_swingup": 0.28}
"""bsuite's boot_dqn, read from its report's chart. Its dqn scores 0 on all three."""
LOGGED = {round(r * 10**p) for p in range(5) for r in (1, 1.2, 1.4, 1.7, 2, 2.5, *range(3, 10))}
"""The episodes at which bsuite looks."""

AGENTS = ("bootstrapped", "optimistic")


def counts_as_solved(episodes: int, bad_episodes: float, stochastic: bool) -> bool:
    """bsuite's test: the share of episodes that chose to leave the diagonal is low enough."""
    looks = episodes in LOGGED and (episodes >= 100 or not stochastic)
    return looks and bad_episodes / episodes < (0.8 if stochastic else 0.9)


def deep_sea_score(size: int, solved_at: int | None) -> float:
    """1 for being solved sooner than dithering would be."""
    return float(solved_at is not None and solved_at < 2**size + 100)


def swingup_score(returns: np.ndarray) -> float:
    """Half for the mean return as a part of 700, and half for any episode above 100."""
    return float(np.clip(returns.mean() / 700, 0, 1) + (returns.max() > 100)) / 2


def deep_sea(size: int, stochastic: bool, episodes: int, settings: Row) -> Row:
    """Train until solved. Under noise the optimistic agent goes on, to show its last policy."""
    solved: list[int] = []
    thorough = stochastic and settings["algorithm"] == "optimistic"

    def stop(history: Any) -> bool:
        if counts_as_solved(len(history.episodes), history.tally, stochastic):
            solved.append(len(history.episodes))
        return bool(solved) and not thorough

    run = bdqn.train(
        f"DeepSea-{size}",
        env_args={"mapping_seed": 42, "stochastic": stochastic},
        total_timesteps=episodes * size,
        probe=goes_right,
        stop=stop,
        eval_every=10 * size,
        eval_episodes=0,
        progress=False,
        **settings,
    )
    first = solved[0] if solved else None
    return {
        "score": deep_sea_score(size, first),
        "episodes": first,
        "goes_right": run.probes[-1]["value"],
    }


def swingup(level: int, episodes: int, settings: Row) -> Row:
    """Train for all of bsuite's episodes."""
    run = bdqn.train(
        f"CartpoleSwingup-{level}",
        stop=lambda history: len(history.episodes) >= episodes,
        total_timesteps=episodes * 1_001,
        eval_episodes=0,
        progress=False,
        **settings,
    )
    returns = run.returns()[:episodes]
    return {
        "score": swingup_score(returns),
        "mean_return": returns.mean(),
        "best_return": returns.max(),
    }


def trial(agent: str, experiment: str, setting: int, quick: bool) -> list[Row]:
    """One setting of one experiment, with a seed of its own."""
    settings = {"algorithm": agent, "seed": setting}
    if experiment == "cartpole_swingup":
        return [swingup(setting, 2 if quick else SWINGUP_EPISODES, settings)]
    return [deep_sea(setting, "stochastic" in experiment, 100 if quick else EPISODES, settings)]


def main() -> None:
    """Run the sweeps, and average each experiment's scores."""
    study = Study(
        "bsuite",
        __doc__,
        agents={"nargs": "+", "choices": AGENTS, "default": list(AGENTS)},
        experiments={"nargs": "+", "choices": PUBLISHED, "default": list(PUBLISHED)},
    )
    first = slice(1 if study.quick else None)
    cases = [
        {"agent": agent, "experiment": name, "setting": setting, "quick": study.quick}
        for agent in study.arguments.agents[first]
        for name in study.arguments.experiments
        for setting in (LEVELS if name == "cartpole_swingup" else SIZES)[first]
    ]
    rows = study.run(trial, cases)

    answer: list[Row] = [{"agent": agent} for agent in distinct(rows, "agent")]
    figure, axes = panels(len(study.arguments.experiments))
    for name, panel in zip(study.arguments.experiments, axes, strict=True):
        column = "mean_return" if name == "cartpole_swingup" else "episodes"
        for row in answer:
            own = {"agent": row["agent"], "experiment": name}
            score, low, high = bdqn.interval(select(rows, "score", **own))
            row[name] = score
            if name == "deep_sea_stochastic" and row["agent"] == "optimistic":
                row["sizes where it ends going right"] = sum(select(rows, "goes_right", **own))
            label = f"{row['agent']} scores {score:.2f} ({low:.2f} to {high:.2f})"
            x, y = (np.array(select(rows, c, **own), float) for c in ("setting", column))
            (line,) = panel.plot(x, y, "o", ms=4, label=label)
            panel.plot(
                x[np.isnan(y)], np.full(np.isnan(y).sum(), EPISODES), "x", color=line.get_color()
            )
        panel.set_title(f"{name} (boot_dqn: {PUBLISHED[name]:.2f})")
        if column == "episodes":
            panel.set(xlabel="size", ylabel="episodes to solve (x: never)", yscale="log")
        else:
            panel.set(xlabel="level", ylabel="mean return over 1,000 episodes", xticks=LEVELS[::5])
        panel.legend(
            frameon=False, fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.2)
        )
    answer += [
        {"agent": "bsuite's boot_dqn"} | PUBLISHED,
        {"agent": "bsuite's dqn"} | dict.fromkeys(PUBLISHED, 0),
    ]
    study.finish(rows, figure, answer)


if __name__ == "__main__":
    main()
