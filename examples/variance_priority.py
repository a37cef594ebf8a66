"""A sampler: replay the transitions that the heads disagree on, and they come to agree sooner."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Discrete

import bdqn_jax as bdqn


class ByVariance(bdqn.Sampler):
    """Draws in proportion to the heads' variance when a transition was last seen.

    It reads every priority for each batch. For a large replay, subclass `samplers.Prioritized`.
    """

    def init(self, key, sizes):
        return jnp.zeros(sizes.capacity)

    def add(self, state, ids):
        return state.at[ids].set(1.0)

    def remove(self, state, ids):
        return state.at[ids].set(0.0, mode="drop")

    def sample(self, state, key, stored, size):
        return jax.random.choice(key, len(state), (size,), p=state / state.sum()), jnp.ones(size)

    def update(self, state, ids, metrics):
        return state.at[ids].set(metrics.q_taken.var(axis=1) + 1e-6)


def rare_variance(**settings):
    """The heads' variance on 20 rare transitions among 5,000, after a few updates."""
    space = Discrete(21), Discrete(2)
    settings |= {"algorithm": "bootstrapped", "mask": "ones"}
    agent = bdqn.make_agent(*space, num_envs=1, buffer_size=5_000, **settings)
    obs = np.r_[np.zeros(4_980, int), np.arange(1, 21)]
    logged = bdqn.Transition(obs, 0 * obs, 0.0, obs, terminated=True, truncated=False)
    state = agent.fill(agent.init(jax.random.key(0)), logged)
    state, _ = jax.lax.scan(lambda state, _: agent.learn(state), state, length=600)
    return agent.q_values(state, obs[-20:])[:, :, 0].var(axis=1).mean()


uniform, prioritised = (rare_variance(prior_scale=3, sampler=x) for x in ("uniform", ByVariance()))
print(f"Variance left on rare transitions: {uniform:.4f} uniform, {prioritised:.4f} prioritised.")
assert prioritised < uniform / 5
