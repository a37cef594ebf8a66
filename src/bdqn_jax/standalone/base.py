"""What the learner and the agent share: their recipe, and the checks of their arguments."""

from typing import Any

import chex
import jax
import numpy as np
from jaxtyping import Array

from bdqn_jax.core.values import Weights
from bdqn_jax.envs.steps import MASK_KEY
from bdqn_jax.policy import Model
from bdqn_jax.settings import resolution
from bdqn_jax.settings.parsing import parse
from bdqn_jax.settings.recipe import Parts, Recipe
from bdqn_jax.spaces import Spaces, observations
from bdqn_jax.spaces.actions import Actions
from bdqn_jax.types import Key, Tree


class Standalone:
    """What the learner and the agent have in common."""

    def __init__(self, recipe: Recipe, parts: Parts) -> None:
        self.config, self._spaces, self._model = recipe.config, recipe.spaces, Model(recipe, parts)
        self._q = jax.jit(self._model.q.in_rewards)

    def _obs(self, name: str, obs: Tree, size: int | None, space: Any = None) -> Tree:
        def check(field: observations.Field, array: Array) -> None:
            message = f"{name} must be a batch of observations of shape {field.shape}."
            chex.assert_shape(array, (size, *field.shape), custom_message=message)

        space = space or self._model.space
        obs = observations.conform(space, obs)
        jax.tree.map(check, space, obs)
        return obs

    def _action(self, name: str, action: Any, size: int | None) -> Any:
        action, shape = observations.as_array(action), self._spaces.actions.shape
        chex.assert_shape(action, (size, *shape), custom_message=f"{name} must be {['B', *shape]}.")
        chex.assert_type(action, int, custom_message=f"{name} must hold integers.")
        return action

    def _legal(self, obs: Tree, mask: Any, size: int) -> Any:
        """A mask that is passed, or else the observation's own."""
        if mask is None and self._spaces.masked and isinstance(obs, dict):
            mask = obs.get(MASK_KEY)
        return None if mask is None else self._spaces.actions.legal(mask, (size,))


def recipe_for(
    observed: Any, actions: Any, masked: bool, settings: dict[str, Any], explores: bool
) -> tuple[Recipe, Parts]:
    """The recipe and the Python objects for two gymnasium spaces and some settings."""
    parts, plain = Parts.split(settings)
    layer: dict[str, Any] = parse(plain) | {"python_objects": parts.names}
    space = observations.describe(observed)
    masked |= isinstance(space, dict) and MASK_KEY in space and layer.get("use_action_mask", True)
    advice = {} if explores else {"algorithm": "bootstrapped"}
    if explores and layer.get("algorithm", "explorer") == "explorer":
        advice = resolution.by_spaces(jax.tree.leaves(space), layer)
    return Recipe.resolve([layer], Spaces(space, Actions.of(actions), masked), advice), parts


def raw_key(key: Key) -> Array:
    """A state holds keys as plain arrays, which NumPy can read."""
    return jax.random.key_data(key)


def copied(weights: Weights) -> Weights:
    """A policy must outlive a state that is donated."""
    return jax.tree.map(np.array, weights)
