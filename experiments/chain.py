"""How does the time to learn the chain grow with its length?"""

import numpy as np

from experiments.study import (
    Row,
    Study,
    band,
    distinct,
    episodes_to_solve,
    outcome,
    panels,
    select,
)

ALGORITHMS: dict[str, Row] = {
    name: {"algorithm": name} for name in ("bootstrapped", "thompson", "ensemble", "dqn")
}
VARIANTS: dict[str, Row] = {
    "one-hot": {"env_args": {"features": "one-hot"}},
    "shuffled": {"env_args": {"shuffle_actions": True}},
    "shuffled, priors": {"env_args": {"shuffle_actions": True}, "prior_scale": 10},
}
EPISODES = 2_000


def solve(agent: str, size: int, seeds: int) -> list[Row]:
    """Episodes until the 100th with the best return."""
    settings = (ALGORITHMS | VARIANTS)[agent]
    return episodes_to_solve(f"Chain-{size}", num_seeds=seeds, eval_episodes=0, **settings)


def main() -> None:
    """Four algorithms on the paper's chain, then Bootstrapped DQN on harder ones."""
    study = Study("chain", __doc__)
    plan = [(ALGORITHMS, (10, 20, 40, 70, 100)), (VARIANTS, (10, 20, 40))]
    cases = [
        {"agent": a, "size": n, "seeds": 5} for agents, sizes in plan for a in agents for n in sizes
    ]
    rows = study.run(solve, [cases[0] | {"seeds": 2}] if study.quick else cases)

    figure, axes = panels(2)
    titles = "Thermometer features", "Bootstrapped DQN on harder chains"
    for panel, (agents, lengths), title in zip(axes, plan, titles, strict=True):
        for agent in agents:
            if sizes := distinct(rows, "size", agent=agent):
                episodes = np.transpose(
                    [select(rows, "episodes", agent=agent, size=n) for n in sizes]
                )
                band(panel, sizes, episodes, agent, np.median, marker="o", ms=4)
        n = np.linspace(10, lengths[-1], 400)
        panel.plot(n, 99 + 2 ** (n - 11), "k--", lw=1, label="dithering bound")
        panel.set(title=title, xlabel="chain length N", ylim=(0, 1.05 * EPISODES))
        panel.set_ylabel(f"median episodes to solve ({EPISODES:,}: never)")
        panel.legend(frameon=False, loc="center right")
    answer = [
        {"agent": agent}
        | {f"N = {n}": outcome(rows, agent=agent, size=n) for n in distinct(rows, "size")}
        for agent in distinct(rows, "agent")
    ]
    study.finish(rows, figure, answer)


if __name__ == "__main__":
    main()
