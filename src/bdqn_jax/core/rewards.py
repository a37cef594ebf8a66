"""What a reward is worth to learning. Scores never pass through here."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bdqn_jax.core.priors import standardize
from bdqn_jax.types import Key, Number

VALUE_RANGE = 32.0
"""Far above 1, so that the jitter of Adam's steps is small beside the gaps between actions."""


@dataclasses.dataclass(frozen=True)
class Rewards:
    """Clips and scales a reward, and then adds the bonus and any noise."""

    clip: bool = False
    scale: Number = 1.0
    noisy_copies: int = 0
    """If not 0, each of so many heads gets its own copy of a reward. Their mean is exact."""
    noise: Number = 0.0
    relative_noise: Number = 0.0

    def __call__(self, key: Key, reward: Float[Array, "E"], bonus: Float[Array, "E"]) -> Array:
        """The reward to store: [E], or with noise [E, K]."""
        reward = self.scale * (jnp.clip(reward, -1, 1) if self.clip else reward)
        if not self.noisy_copies:
            return reward + bonus
        noise = standardize(jax.random.normal(key, (len(reward), self.noisy_copies)))
        deviation = self.noise + self.relative_noise * jnp.abs(reward)
        return (reward + bonus)[:, None] + deviation[:, None] * noise


def widened(unit: Array, sums: Float[Array, "E"]) -> Float[Array, ""]:
    """The unit in which the largest discounted sum of rewards so far is `VALUE_RANGE`."""
    return jnp.maximum(unit, jnp.abs(sums).max() / VALUE_RANGE)
