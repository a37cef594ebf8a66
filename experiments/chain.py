"""How does the time to learn the chain grow with its length?"""

import flax.linen as nn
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

SHUFFLED: Row = {"env_args": {"shuffle_actions": True}}
PAPER: dict[str, Row] = {
    name: {"algorithm": name} for name in ("bootstrapped", "thompson", "ensemble", "dqn")
}
ZERO_HEAD = nn.Sequential([nn.Dense(16), nn.relu, nn.Dense(2, kernel_init=nn.initializers.zeros)])
"""The preset's head, but all its values start at 0, so none can start hopeful by chance."""
ZERO_START = {f"{name}, zero start": own | {"head": ZERO_HEAD} for name, own in PAPER.items()}
HARDER: dict[str, Row] = {
    **{f"{name}, shuffled": settings | SHUFFLED for name, settings in PAPER.items()},
    "bootstrapped, shuffled, priors": SHUFFLED | {"prior_scale": 1},
    "bootstrapped, one-hot": {"env_args": {"features": "one-hot"}},
}
EPISODES = 2_000


def main() -> None:
    """Four algorithms on the paper's chain, without lucky first values, and on harder chains."""
    study, rows = Study("chain", __doc__), []
    lengths = 10, 20, 40, 70, 100
    plan = [(PAPER, lengths), (ZERO_START, lengths), (HARDER, (10, 20, 30, 40))]
    for agents, sizes in [({"bootstrapped": {}}, [10])] if study.quick else plan:
        tasks = {f"Chain-{size}": size for size in sizes}
        found = episodes_to_solve(study, [*tasks], agents, num_seeds=5, eval_episodes=0)
        rows += [
            {"agent": row.pop("variant"), "size": tasks[row.pop("task")]} | row for row in found
        ]

    figure, axes = panels(3)
    titles = (
        "The paper's chain",
        "Values that start at zero",
        "Shuffled actions, or one-hot features",
    )
    for panel, (agents, lengths), title in zip(axes, plan, titles, strict=True):
        for agent in agents:
            if sizes := distinct(rows, "size", agent=agent):
                episodes = np.transpose(
                    [select(rows, "episodes", agent=agent, size=n) for n in sizes]
                )
                band(panel, sizes, episodes, agent, np.median, marker="o", ms=4)
        n = np.linspace(10, lengths[-1], 400)
        panel.plot(n, 99 + 2 ** (n - 11), "k--", lw=1, label="dithering bound")
        panel.set(title=title, xlabel="chain length N", ylabel="median episodes to solve")
        panel.set_yticks([0, 500, 1_000, 1_500, EPISODES], ["0", "500", "1000", "1500", "never"])
        panel.set_ylim(0, 1.05 * EPISODES)
        panel.legend(
            frameon=False, fontsize="small", ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.2)
        )
    figure.set_figheight(4.6)
    answer = [
        {"agent": agent}
        | {f"N = {n}": outcome(rows, agent=agent, size=n) for n in sorted(distinct(rows, "size"))}
        for agent in distinct(rows, "agent")
    ]
    study.finish(rows, figure, answer)


if __name__ == "__main__":
    main()
