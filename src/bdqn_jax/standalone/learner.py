"""The update alone, on batches that you make."""

import functools
from typing import Any

import chex
import gymnasium
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bdqn_jax.core.learner import LearnerState
from bdqn_jax.errors import BdqnError
from bdqn_jax.policy import Policy
from bdqn_jax.settings import build, contracts
from bdqn_jax.settings.definitions import Config
from bdqn_jax.settings.recipe import Parts, Recipe
from bdqn_jax.spaces import observations
from bdqn_jax.standalone.base import Standalone, copied, raw_key, recipe_for
from bdqn_jax.types import Batch, Key, Metrics, Tree

_SHAPE_BATCHES = (
    *("n_step", "frame_stack", "clip_rewards", "reward_scale", "reward_noise", "relative_noise"),
    *("bonus", "sampler", "recent_fraction", "actor", "normalize_rewards", "recall"),
)


def make_learner(
    observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any], **settings: Any
) -> "Learner":
    """The learner that training uses, for your own batches from these gymnasium spaces.

    Takes settings, and `torso`, `head`, `optimizer`, `mask`, `loss`, `target_rule` and `objective`
    as Python objects. No preset applies unless you name one, and the algorithm is bootstrapped.
    """
    recipe, parts = recipe_for(observation_space, action_space, False, settings, explores=False)
    if recipe.config.explorer:
        raise BdqnError("The explorer counts the steps that an agent takes. Use make_agent.")
    for name in _SHAPE_BATCHES:
        if name in parts.names or (name in recipe.given and _differs(recipe.config, name)):
            raise BdqnError(
                f"{name} would have no effect: a learner uses batches as they are given. "
                "Apply it to your batches, or use make_agent."
            )
    return Learner(recipe.with_settings(frame_stack=1, recall=False), parts)


class Learner(Standalone):
    """An ensemble of Q-functions and its masked update."""

    def __init__(self, recipe: Recipe, parts: Parts) -> None:
        super().__init__(recipe, parts)
        builder = build.Builder(recipe, contracts.checked(parts))
        self._learner, self._mask = builder.learner(), builder.mask()

    def init(self, key: Key, obs: Tree = None) -> LearnerState:
        """A new state. Given a dataset's observations `obs`, it normalises by their statistics."""
        return self._init(raw_key(key), None if obs is None else self._obs("obs", obs, None))

    def update(self, state: LearnerState, batch: Batch) -> tuple[LearnerState, Metrics]:
        """One gradient step on a `Batch`, and any target copy."""
        action, heads = self._action("batch.action", batch.action, None), self.config.num_heads
        size = len(action)
        reward, discount, mask = map(
            observations.as_array, (batch.reward, batch.discount, batch.mask)
        )
        chex.assert_shape(discount, (size,), custom_message="batch.discount must be [B].")
        chex.assert_shape(mask, (size, heads), custom_message="batch.mask must be [B, K].")
        shape = (size, heads)[: max(1, reward.ndim)]
        chex.assert_shape(reward, shape, custom_message="batch.reward must be [B] or [B, K].")
        checked = Batch(
            *(self._obs("batch.obs", batch.obs, size), action, reward, discount),
            *(self._obs("batch.next_obs", batch.next_obs, size), mask),
            self._legal(batch.next_obs, batch.next_action_mask, size),
            self._legal(batch.obs, batch.action_mask, size),
        )
        return self._update(state, checked)

    def q_values(self, state: LearnerState, obs: Tree) -> Float[Array, "B K A"]:
        """Every head's values for a batch of observations, priors included."""
        return self._q(state.weights, self._obs("obs", obs, None))

    def masks(self, key: Key, count: int) -> Float[Array, "B K"]:
        """Each head's weight for `count` transitions. Draw them once, and store them."""
        return self._mask(key, (count, self.config.num_heads))

    def policy(self, state: LearnerState) -> Policy:
        """The policy of a state."""
        return Policy(self._model, copied(state.policy_weights))

    @functools.cached_property
    def _init(self) -> Any:
        def init(key: Key, obs: Tree) -> LearnerState:
            state, encoder = (
                self._learner.init(key, self._model.recipe.sizes),
                self._model.q.network.encoder,
            )
            return state._replace(
                statistics={} if obs is None else encoder.update(state.statistics, obs)
            )

        return jax.jit(init)

    @functools.cached_property
    def _update(self) -> Any:
        def update(state: LearnerState, batch: Batch) -> tuple[LearnerState, Metrics]:
            mask = batch.mask.astype(jnp.float32)

            def inert(array: Array) -> Array:
                """In a row that no head weighs, a NaN would still reach the gradient as 0 * NaN."""
                used = jnp.expand_dims(mask.any(axis=1), range(1, array.ndim))
                return jnp.where(used | jnp.isfinite(array), array, jnp.zeros_like(array))

            reward = batch.reward.astype(jnp.float32).reshape(len(mask), -1)
            batch = batch._replace(
                obs=jax.tree.map(inert, batch.obs),
                action=self._spaces.actions.encode(batch.action),
                reward=jnp.broadcast_to(reward, mask.shape),
                discount=batch.discount.astype(jnp.float32),
                mask=mask,
            )
            return self._learner.update(state, batch)

        return jax.jit(update)


def _differs(config: Config, name: str) -> bool:
    return getattr(config, name) != getattr(Config(), name)
