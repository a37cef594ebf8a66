"""Why double Q-learning? The bias of each target rule where every true value is zero."""

from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import bdqn_jax as bdqn
from experiments.study import Row, Study, band, distinct, panels, select

DEPTH, ACTIONS, POINTS = 5, 20, 20


class FairCasino(bdqn.JaxEnv):
    """A corridor of rooms. Every action leads to the next, and pays N(0, 1)."""

    observation_space = gymnasium.spaces.Discrete(DEPTH + 1)
    action_space = gymnasium.spaces.Discrete(ACTIONS)

    def reset(self, key: jax.Array, layout: None) -> Any:
        return 0, 0

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array, layout: None) -> Any:
        return state + 1, state + 1, jax.random.normal(key), state + 1 == DEPTH, False


def neighbours_target(online: jax.Array, target: jax.Array) -> jax.Array:
    """Double Q-learning in which another head, with other data, values the action."""
    return bdqn.losses.double(online, jnp.roll(target, 1, axis=0))


def halves(key: jax.Array, shape: tuple[int, int]) -> jax.Array:
    """Each transition goes to exactly one head."""
    return jax.nn.one_hot(jax.random.randint(key, shape[:1], 0, shape[1]), shape[1])


RULES: dict[str, Row] = {
    "plain": {"target_rule": "plain"},
    "double": {"target_rule": "double"},
    "double, separate data": {"target_rule": neighbours_target, "mask": halves, "num_heads": 2},
}


def main() -> None:
    """The same random data and network under each rule. The first room's Q is all error."""
    study = Study("overestimation", __doc__)
    steps, seeds, rules = (640, 2, [*RULES][-1:]) if study.quick else (32_000, 8, RULES)
    runs = study.sweep(
        FairCasino(),
        {"rule": {name: RULES[name] for name in rules}},
        algorithm="random",
        probe=lambda agent: agent.q_values(jnp.zeros(1, int)).mean(),
        total_timesteps=steps,
        num_seeds=seeds,
        eval_every=steps // POINTS,
        eval_episodes=0,
        n_step=1,
        dueling=False,
        steps_per_update=4,
        learning_starts=100,
    )
    rows = [
        run.cell | {"seed": probe["seed"], "step": probe["step"], "bias": probe["value"]}
        for run in runs
        for probe in run.probes
    ]

    answer, (figure, [axes]) = [], panels(1)
    for rule in distinct(rows, "rule"):
        curves = np.reshape(select(rows, "bias", rule=rule), (POINTS, -1)).T
        band(axes, distinct(rows, "step", rule=rule), curves, rule)
        value, low, high = bdqn.interval(curves[:, POINTS // 2 :].mean(axis=1))
        answer.append(
            {"target rule": rule, "bias in the second half": value, "from": low, "to": high}
        )
    axes.axhline(0, color="black", lw=0.8)
    axes.set(xlabel="steps", ylabel="Q of the first state (truth: 0)")
    axes.legend(frameon=False)
    study.finish(rows, figure, answer)


if __name__ == "__main__":
    main()
