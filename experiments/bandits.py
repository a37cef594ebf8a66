"""What is being approximated? Exact Thompson sampling on bandits, beside the online bootstrap."""

from typing import Any

import jax
import numpy as np

import bdqn_jax as bdqn
from experiments.study import Row, Study, band, distinct, panels, select

ARMS, REPLICATES, POINTS, EPSILON = 10, 100, 20, 0.1
NOISE_VARIANCE = 1.0


def beta_update(a: Any, b: Any, reward: Any) -> tuple[Any, Any]:
    """A Beta posterior after a reward of 0 or 1."""
    return a + reward, b + 1 - reward


def gaussian_update(mean: Any, variance: Any, reward: Any, noise: float = NOISE_VARIANCE) -> Any:
    """A Gaussian posterior's mean and variance after a reward with that `noise` variance."""
    after = 1 / (1 / variance + 1 / noise)
    return after * (mean / variance + reward / noise), after


class Thompson:
    """Draws from each arm's exact posterior. Every array has a row for each seed."""

    def __init__(self, bandit: "Bandit") -> None:
        self.rng, shape = bandit.rng, bandit.means.shape
        self.belief = np.stack([np.full(shape, float(bandit.binary)), np.ones(shape)])
        self.binary = bandit.binary

    def scores(self) -> np.ndarray:
        first, second = self.belief
        return self.rng.beta(first, second) if self.binary else self.rng.normal(first, second**0.5)

    def learn(self, pulled: Any, reward: np.ndarray) -> None:
        update = beta_update if self.binary else gaussian_update
        self.belief[:, *pulled] = update(*self.belief[:, *pulled], reward)


class Bootstrap:
    """Follows one of many running means, each under double-or-nothing weights.

    Each starts from a draw of the prior, with the weight that the prior has in the posterior.
    """

    def __init__(self, bandit: "Bandit") -> None:
        self.rng, shape = bandit.rng, (*bandit.means.shape, REPLICATES)
        self.weight = np.full(shape, 2.0 if bandit.binary else NOISE_VARIANCE)
        self.total = self.weight * bandit.prior(shape)
        self.masks = jax.jit(lambda n: bdqn.masks.double_or_nothing(jax.random.key(n), shape[::2]))

    def scores(self) -> np.ndarray:
        seeds = len(self.total)
        chosen = np.arange(seeds), slice(None), self.rng.integers(REPLICATES, size=seeds)
        return self.total[chosen] / self.weight[chosen]

    def learn(self, pulled: Any, reward: np.ndarray) -> None:
        mask = np.asarray(self.masks(self.rng.integers(2**31)))
        self.total[pulled] += mask * reward[:, None]
        self.weight[pulled] += mask


class Dithering(Thompson):
    """Plays the best posterior mean, or with probability `epsilon` any arm."""

    def __init__(self, bandit: "Bandit", epsilon: float) -> None:
        super().__init__(bandit)
        self.epsilon = epsilon

    def scores(self) -> np.ndarray:
        first, second = self.belief
        noise, means = (
            self.rng.random(first.shape),
            first / (first + second) if self.binary else first,
        )
        return np.where(
            self.rng.random((len(first), 1)) < self.epsilon, noise, means + 1e-9 * noise
        )


AGENTS: dict[str, Any] = {
    "exact Thompson": Thompson,
    "online bootstrap": Bootstrap,
    "epsilon-greedy": lambda bandit: Dithering(bandit, EPSILON),
    "random": lambda bandit: Dithering(bandit, 1.0),
}


class Bandit:
    """For each seed, arms whose means are drawn from the prior."""

    def __init__(self, kind: str, seeds: int) -> None:
        self.binary, self.rng = kind == "Bernoulli", np.random.default_rng(0)
        self.means = self.prior((seeds, ARMS))

    def prior(self, shape: tuple[int, ...]) -> np.ndarray:
        return self.rng.random(shape) if self.binary else self.rng.normal(size=shape)

    def pay(self, means: np.ndarray) -> np.ndarray:
        return (
            self.rng.binomial(1, means)
            if self.binary
            else self.rng.normal(means, NOISE_VARIANCE**0.5)
        )


def play(kind: str, agent: str, seeds: int, pulls: int) -> list[Row]:
    """Each seed's cumulative regret at evenly spaced pulls."""
    bandit, gaps = Bandit(kind, seeds), []
    player = AGENTS[agent](bandit)
    for _ in range(pulls):
        pulled = np.arange(seeds), player.scores().argmax(axis=1)
        player.learn(pulled, bandit.pay(bandit.means[pulled]))
        gaps.append(bandit.means.max(axis=1) - bandit.means[pulled])
    regret, every = np.cumsum(gaps, axis=0), pulls // POINTS
    marks = range(every, pulls + 1, every)
    return [{"pull": n, "seed": s, "regret": regret[n - 1, s]} for n in marks for s in range(seeds)]


def main() -> None:
    """Every agent meets the same bandits."""
    study = Study("bandits", __doc__)
    size = {"seeds": 4, "pulls": 100} if study.quick else {"seeds": 100, "pulls": 5_000}
    kinds = "Bernoulli", "Gaussian"
    rows = study.run(play, [{"kind": k, "agent": a} | size for k in kinds for a in AGENTS])

    answer: list[Row] = [{"agent": agent} for agent in AGENTS]
    figure, axes = panels(2)
    for kind, panel in zip(kinds, axes, strict=True):
        for row in answer:
            curves = np.reshape(
                select(rows, "regret", kind=kind, agent=row["agent"]), (POINTS, -1)
            ).T
            band(panel, distinct(rows, "pull"), curves, row["agent"])
            row[kind] = "{:.0f} ({:.0f} to {:.0f})".format(*bdqn.interval(curves[:, -1]))
        panel.set(
            title=f"{ARMS} {kind} arms", xlabel="pulls", ylabel="cumulative regret", yscale="log"
        )
    figure.legend(
        *axes[0].get_legend_handles_labels(), frameon=False, ncols=4, loc="outside lower center"
    )
    study.finish([row for row in rows if row["pull"] == size["pulls"]], figure, answer)


if __name__ == "__main__":
    main()
