"""An objective: a diversity term keeps the heads apart on the actions that were not taken."""

import jax
import jax.numpy as jnp

import bdqn_jax as bdqn


class Diversity(bdqn.Objective):
    """The TD loss, less a bounded reward for disagreeing about untaken actions."""

    def __init__(self, weight):
        self.weight = weight

    def loss(self, state, key, batch, estimates):
        untaken = 1 - jax.nn.one_hot(batch.action, estimates.q.shape[-1])  # [B, A]
        variance = estimates.q.var(axis=1)  # Across heads: [B, A]
        diversity = (untaken * jnp.tanh(variance)).sum() / untaken.sum()
        return state, estimates.td_loss - self.weight * diversity, {"diversity": diversity}


def train(weight):
    """The last logged diversity, and whether Deep Sea was still solved."""
    reports = []
    run = bdqn.train(
        "DeepSea-8",
        preset="deep-sea",
        objective=Diversity(weight),
        callback=reports.append,
        progress=False,
    )
    return reports[-1].metrics["objective/diversity"], run.solved_at()


(plain, plain_at), (diverse, diverse_at) = train(0.0), train(0.3)
print(f"Without the term: diversity {plain:.4f}, solved at episode {plain_at}.")
print(f"With it:          diversity {diverse:.4f}, solved at episode {diverse_at}.")
assert diverse > 3 * plain and diverse_at
