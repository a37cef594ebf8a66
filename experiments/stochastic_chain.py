"""Is the regret on a stochastic chain near that of posterior sampling?

Regret is the sum, over the actions taken, of their exact gaps V*(t, s) - Q*(t, s, a).
"""

from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import bdqn_jax as bdqn
from experiments.study import Row, Study, band, distinct, panels, select

STATES, HORIZON, LEFT, RIGHT, POINTS = 6, 15, 0, 1, 50

_PLACES = np.arange(STATES)
_BACK, _ON = (np.eye(STATES)[np.clip(_PLACES + move, 0, STATES - 1)] for move in (-1, 1))
TRANSITIONS = np.stack([_BACK, (_BACK + _ON) / 2], axis=1)
REWARDS = np.zeros((STATES, 2))
REWARDS[0, LEFT], REWARDS[-1, RIGHT] = 0.001, 1


def plan(transitions: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """Optimal Q[t, s, a] of a model, by backward induction."""
    q = [rewards]
    for _ in range(HORIZON - 1):
        q.append(rewards + transitions @ q[-1].max(axis=1))
    return np.array(q[::-1])


GAPS = plan(TRANSITIONS, REWARDS).max(axis=2, keepdims=True) - plan(TRANSITIONS, REWARDS)


class StochasticChain(bdqn.JaxEnv):
    """Left always works. Right works half the time, and otherwise moves left."""

    observation_space = gymnasium.spaces.Discrete(STATES)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, key: jax.Array, layout: None) -> Any:
        return (0, 0, 0.0), 0

    def step(self, key: jax.Array, state: Any, action: jax.Array, layout: None) -> Any:
        place, time, regret = state
        after = jax.random.choice(key, STATES, p=jnp.asarray(TRANSITIONS)[place, action])
        state = after, time + 1, regret + jnp.asarray(GAPS)[time, place, action]
        return state, after, jnp.asarray(REWARDS)[place, action], False, time + 1 == HORIZON

    def info(self, state: Any, layout: None) -> Row:
        return {"regret": state[2]}


def posterior_sample(rng: np.random.Generator, moves: np.ndarray, paid: np.ndarray) -> Any:
    """PSRL: a model drawn from Dirichlet transitions and Gaussian rewards."""
    draws, count = rng.gamma(moves + 1 / STATES), moves.sum(axis=2) + 1
    return draws / draws.sum(axis=2, keepdims=True), rng.normal(paid / count, count**-0.5)


def count_bonus(rng: np.random.Generator, moves: np.ndarray, paid: np.ndarray) -> Any:
    """The mean model, with a reward of 1 / sqrt(visits) for curiosity."""
    count = moves.sum(axis=2) + 1
    return (moves + 1 / STATES) / count[..., None], paid / count + count**-0.5


TABULAR = {"PSRL": posterior_sample, "count bonus": count_bonus}
NEURAL: dict[str, Row] = {
    "bootstrapped": {},
    "bootstrapped, priors": {"prior_scale": 10},
    "epsilon-greedy DQN": {"algorithm": "dqn"},
    "random walk": {"algorithm": "random"},
}


def tabular_regret(agent: str, episodes: int, seed: int) -> np.ndarray:
    """The cumulative regret of an agent that plans in a model of its own before each episode."""
    rng, regret = np.random.default_rng(seed), np.zeros(episodes)
    moves, paid = np.zeros_like(TRANSITIONS), np.zeros_like(REWARDS)
    for episode in range(episodes):
        q, place = plan(*TABULAR[agent](rng, moves, paid)), 0
        for time, action_of in enumerate((q + 1e-9 * rng.random(q.shape)).argmax(axis=2)):
            pair = place, action_of[place]
            place = rng.multinomial(1, TRANSITIONS[pair]).argmax()
            moves[pair][place] += 1
            paid[pair] += REWARDS[pair]
            regret[episode] += GAPS[time][pair]
    return regret.cumsum()


def neural_regrets(study: Study, agents: list[str], episodes: int, seeds: int) -> dict[str, Any]:
    """Each agent's cumulative regret, [seeds, episodes]."""
    runs = study.sweep(
        StochasticChain(),
        {"agent": {name: NEURAL[name] for name in agents}},
        preset="chain",
        steps_per_update=1,
        target_period=20,
        gamma=0.95,
        total_timesteps=episodes * HORIZON,
        num_seeds=seeds,
        eval_every=0,
    )
    return {
        run.cell["agent"]: run.info["value"].reshape(-1, seeds).T.cumsum(axis=1) for run in runs
    }


def main() -> None:
    """Neural and tabular agents, on the same measure."""
    study = Study("stochastic_chain", __doc__)
    neural, episodes, seeds = (["bootstrapped"], 50, 2) if study.quick else ([*NEURAL], 1_000, 8)
    agents = neural_regrets(study, neural, episodes, seeds)
    agents |= {x: [tabular_regret(x, episodes, seed) for seed in range(seeds)] for x in TABULAR}
    rows = [
        {"agent": agent, "seed": seed, "episode": episode, "regret": curve[episode - 1]}
        for agent, curves in agents.items()
        for episode in range(episodes // POINTS, episodes + 1, episodes // POINTS)
        for seed, curve in enumerate(curves)
    ]

    answer, (figure, [axes]) = [], panels(1)
    for agent in agents:
        curves = np.reshape(select(rows, "regret", agent=agent), (POINTS, -1)).T
        band(axes, distinct(rows, "episode", agent=agent), curves, agent)
        value, low, high = bdqn.interval(curves[:, -1])
        answer.append(
            {
                "agent": agent,
                "regret": value,
                "from": low,
                "to": high,
                "median": np.median(curves[:, -1]),
            }
        )
    axes.set(xlabel="episodes", ylabel="cumulative regret")
    axes.legend(frameon=False, fontsize="small")
    study.finish(rows, figure, answer)


if __name__ == "__main__":
    main()
