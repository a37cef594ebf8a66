"""Bonuses: rewards for learning alone. They are in no score, and evaluation never runs them."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from bdqn_jax.networks.encoding import Encoder
from bdqn_jax.networks.normalization import Statistics
from bdqn_jax.spaces import Sizes
from bdqn_jax.types import Batch, Key, Number, Transition, Tree

WHITENED_LIMIT = 5.0


class Bonus:
    """No bonus. Override any method; each is a pure function of the bonus's state."""

    def init(self, key: Key, sizes: Sizes) -> Tree:
        """The first state."""
        return None

    def observe(self, state: Tree, key: Key, step: Transition) -> tuple[Tree, Float[Array, "E"]]:
        """As the environments step: the next state, and a bonus that is stored with each reward."""
        return state, jnp.zeros(len(step.action))

    def learn(self, state: Tree, key: Key, batch: Batch) -> tuple[Tree, Float[Array, "B"]]:
        """Before each update: the next state, and a bonus that joins each reward this once."""
        return state, jnp.zeros(len(batch.action))


@dataclasses.dataclass(frozen=True)
class RandomNetworkDistillation(Bonus):
    """The error of predicting a fixed random network at the next frame (Burda et al. 2019).

    Frames are whitened and clipped. The error is divided by the deviation of its own discounted
    sum, which runs on across episodes.
    """

    encoder: Encoder
    """For single frames. It need not normalise them."""
    target: nn.Module
    predictor: nn.Module
    frame_stack: int = 1
    gamma: Number = 0.99
    learning_rate: Number = 1e-4

    def init(self, key: Key, sizes: Sizes) -> Tree:
        """Both networks, the optimiser, and the statistics of frames and of sums."""
        target_key, predictor_key = jax.random.split(key)
        parts = self._parts(sizes.obs)
        predictor = self.predictor.init(predictor_key, _joined(parts))
        return {
            "target": self.target.init(target_key, _joined(parts)),
            "predictor": predictor,
            "optimizer": optax.adam(self.learning_rate).init(predictor),
            "frames": [Statistics.empty(part[0].size) for part in parts],
            "sum": jnp.zeros(len(parts[0]), jnp.float32),
            "sums": Statistics.empty(1),
        }

    def errors(self, state: Tree, obs: Tree) -> Float[Array, "B"]:
        """The mean squared error at each of a batch of frames."""

        def whitened(part: Array, seen: Statistics) -> Array:
            distance = part.reshape(len(part), -1) - seen.mean[None]
            z = jnp.where(distance == 0, 0, distance / seen.deviation[None])
            return jnp.clip(z, -WHITENED_LIMIT, WHITENED_LIMIT).reshape(part.shape)

        x = _joined(list(map(whitened, self._parts(obs), state["frames"], strict=True)))
        guess: Any = self.predictor.apply(state["predictor"], x)
        return jnp.square(guess - self.target.apply(state["target"], x)).mean(axis=1)

    def observe(self, state: Tree, key: Key, step: Transition) -> tuple[Tree, Array]:
        """The bonus is fixed when the step is taken, so an n-step return sums each step's."""
        pairs = zip(self._parts(step.next_obs), state["frames"], strict=True)
        state = state | {"frames": [seen.updated(x.reshape(len(x), -1)) for x, seen in pairs]}
        error = self.errors(state, step.next_obs)
        total = self.gamma * state["sum"] + error
        sums = state["sums"].updated(total[:, None])
        # Until the sums have spread out, the error itself is the only scale that there is.
        scale = jnp.maximum(sums.deviation, error).clip(jnp.finfo(jnp.float32).tiny)
        return state | {"sum": total, "sums": sums}, error / scale

    def learn(self, state: Tree, key: Key, batch: Batch) -> tuple[Tree, Array]:
        """One step of Adam on the predictor."""
        obs = jax.tree.map(lambda x: x[:, -1] if self.frame_stack > 1 else x, batch.next_obs)
        gradient = jax.grad(lambda own: self.errors(state | {"predictor": own}, obs).mean())
        adam = optax.adam(self.learning_rate)
        updates, optimizer = adam.update(gradient(state["predictor"]), state["optimizer"])
        predictor = optax.apply_updates(state["predictor"], updates)
        return super().learn(state | {"predictor": predictor, "optimizer": optimizer}, key, batch)

    def _parts(self, obs: Tree) -> list[Array]:
        return jax.tree.leaves(self.encoder({}, obs))


def _joined(parts: list[Array]) -> Tree:
    return parts[0] if len(parts) == 1 else parts
