"""A trained ensemble on its own: small, and usable without replay, environment or pickle."""

import copy
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bdqn_jax.core import exploration
from bdqn_jax.core.acting import appraise
from bdqn_jax.core.memory import Memory
from bdqn_jax.core.values import Weights
from bdqn_jax.envs.steps import MASK_KEY
from bdqn_jax.errors import BdqnError
from bdqn_jax.recent import LastUsed
from bdqn_jax.runs import arrays, files, migrations, schema
from bdqn_jax.runs.directory import Directory, policy_name
from bdqn_jax.settings import build
from bdqn_jax.settings.definitions import Config
from bdqn_jax.settings.recipe import Parts, Recipe, require_objects
from bdqn_jax.spaces import observations
from bdqn_jax.types import Tree

NETWORK_PARTS = ("torso", "head")
CHECK_TOLERANCE = {"float32": 1e-3, "bfloat16": 5e-2}
"""How far, relative to their size, reloaded Q-values may be from the stored ones."""
_NOT_FINITE = -1
_recent = LastUsed()


class Model:
    """What the policies of a run share: its network, and compiled functions of their weights."""

    def __init__(self, recipe: Recipe, parts: Parts) -> None:
        self.recipe, self.parts, self.q = recipe, parts, build.Builder(recipe, parts).q_function()
        self.space, self.fields = self.q.network.encoder.space, self.q.network.encoder.fields
        self.q_values = jax.jit(self._q_values, static_argnums=0)
        self.choose = jax.jit(self._choose, static_argnums=(0, 4))
        self._init = jax.jit(self.q.init)

    @classmethod
    def of(cls, recipe: Recipe, parts: Parts) -> "Model":
        """A model that shares the programs of any recent one like it."""
        if parts.names:
            return cls(recipe, parts)
        return _recent.get(build.structure(recipe), lambda: cls(recipe, parts)).with_recipe(recipe)

    def with_recipe(self, recipe: Recipe) -> "Model":
        """This model's programs, for another recipe of the same structure."""
        other = copy.copy(self)
        other.recipe = recipe
        return other

    @property
    def shapes(self) -> Weights:
        """The shapes and dtypes of its weights."""
        return self._init.eval_shape(jax.ShapeDtypeStruct((2,), jnp.uint32))

    def _q_values(self, structure: Any, leaves: list[jax.Array], obs: Tree) -> jax.Array:
        """For one observation or a batch. The weights are a list, which is quick to dispatch."""
        weights = jax.tree.unflatten(structure, leaves)
        if jax.tree.leaves(obs)[0].ndim > len(self.fields[0].shape):
            return self.q.in_rewards(weights, obs)
        return self.q.in_rewards(weights, jax.tree.map(lambda x: x[None], obs))[0]

    def _choose(
        self,
        structure: Any,
        leaves: list[jax.Array],
        obs: Tree,
        legal: Any,
        head: int | None,
        memory: Memory | None,
        repeat_penalty: float | None,
    ) -> tuple[jax.Array, Memory | None]:
        """An action for each of a batch, which may be of one, and the next memory."""
        obs = jax.tree.map(lambda field, x: x.reshape(-1, *field.shape), self.space, obs)
        frames = observations.latest(self.recipe.spaces.observation, obs)
        legal = None if legal is None else legal.reshape(-1, legal.shape[-1])
        weights = jax.tree.unflatten(structure, leaves)
        q, is_finite, *_ = appraise(self.q, weights, obs, frames, legal, memory, repeat_penalty)
        valid = observations.are_valid(self.space, obs) & is_finite
        action = jax.vmap(exploration.vote)(q if head is None else q[:, head : head + 1])
        memory = memory and self.q.remember(memory, frames, action)
        return jnp.where(valid, action, _NOT_FINITE), memory


class Policy:
    """Acts by the heads' vote.

    `layout` holds the arrays of the task that it trained on: a `JaxEnv`'s layout, or the
    statistics of gymnasium's normalising wrappers. `seed` is the one that trained it, and `env` its
    environment, if that was a Python object and the policy has stayed in memory.
    """

    def __init__(
        self,
        model: Model,
        weights: Weights,
        layout: Sequence[Any] = (),
        seed: int | None = None,
        env: Any = None,
    ) -> None:
        self.model, self.weights, self.layout, self.env = model, weights, list(layout), env
        self.seed = model.recipe.config.seed if seed is None else seed

    @property
    def needs_memory(self) -> bool:
        """Whether its actions depend on the episode so far, by `recall` or `repeat_penalty`."""
        return bool(self.model.q.recall or self.model.recipe.config.repeat_penalty)

    def new_memory(self, count: int = 1) -> Memory:
        """The memory of `count` episodes that are about to begin."""
        return self.model.q.new_memory(count)

    def predict(
        self,
        obs: Tree,
        action_mask: Any = None,
        head: int | None = None,
        memory: Memory | None = None,
    ) -> Any:
        """The action, in the environment's space, for one observation or for a batch.

        `action_mask` says which actions are legal, unless the observation holds it. A policy that
        was trained with masks needs one. With `head`, that head acts alone. With a `memory`, which
        some policies need, the result is the action and the next memory.
        """
        recipe = self.model.recipe
        if memory is None and self.needs_memory:
            raise BdqnError(
                "This policy remembers its episode. Begin each with memory = policy.new_memory(), "
                "and call action, memory = policy.predict(obs, memory=memory)."
            )
        if action_mask is None and recipe.spaces.masked:
            action_mask = obs.get(MASK_KEY) if isinstance(obs, dict) else None
            if action_mask is None:
                raise BdqnError("This policy was trained with action masks. Pass action_mask=.")
        if head is not None and head not in range(recipe.config.num_heads):
            raise BdqnError(f"head must be from 0 to {recipe.config.num_heads - 1}; got {head!r}.")
        obs, batch = self._conformed(obs)
        legal = None if action_mask is None else recipe.spaces.actions.legal(action_mask, batch)
        if legal is not None and not legal.any(axis=-1).all():
            raise BdqnError("The action mask leaves no legal action. Is the episode over?")
        head = None if head is None else int(head)
        count = math.prod(batch)
        if memory is not None and not self._fits(memory, count):
            raise BdqnError(f"memory must come from policy.new_memory({count}), or from predict.")
        penalty = recipe.config.repeat_penalty or None
        index, memory = self.model.choose(*self._on_device, obs, legal, head, memory, penalty)
        index = np.asarray(index).reshape(batch)
        if _NOT_FINITE in index.flat:
            raise BdqnError(
                "The observation is not finite or has a category outside its space, or the "
                "Q-values are not finite. Check it against the environment's observation_space."
            )
        action = recipe.spaces.actions.decode(index)
        action = action if action.ndim else int(action)
        return action if memory is None else (action, memory)

    def q_values(self, obs: Tree) -> np.ndarray:
        """Every head's values, priors included: [K, A], or [B, K, A] for a batch.

        With `recall`, each observation is read as its episode's first.
        """
        return np.asarray(self.model.q_values(*self._on_device, self._conformed(obs)[0]))

    def save(self, path: files.PathLike) -> None:
        """Write one .npz file, for `load_policy`."""
        model, obs = self.model, observations.example(self.model.space)
        header = {
            "recipe": schema.encode_recipe(model.recipe),
            "seed": self.seed,
            "modules": [name for name in model.parts.names if name in NETWORK_PARTS],
        }
        stored = {"weights": self.weights, "layout": self.layout, "obs": obs, "q": self._exact(obs)}
        arrays.write(files.local_path(path), schema.flatten(stored), header)

    @functools.cached_property
    def _on_device(self) -> tuple[Any, list[jax.Array]]:
        return jax.tree.flatten(jax.device_put(self.weights))[::-1]

    def _fits(self, memory: Any, count: int) -> bool:
        is_own = isinstance(memory, Memory) and (memory.ages is None) != bool(self.model.q.recall)
        return is_own and len(memory.hashes) == count

    def _exact(self, obs: Tree) -> np.ndarray:
        """Q-values that agree across devices. The weights are not kept on the device for this."""
        with jax.default_matmul_precision("highest"):
            return np.asarray(self.model.q_values(*jax.tree.flatten(self.weights)[::-1], obs))

    def _conformed(self, obs: Tree) -> tuple[Tree, tuple[int, ...]]:
        """One observation or a batch, checked, and the batch's shape."""
        obs, fields = observations.conform(self.model.space, obs), self.model.fields
        leaves = jax.tree.leaves(obs)
        batch = leaves[0].shape[: leaves[0].ndim > len(fields[0].shape)]
        for field, leaf in zip(fields, leaves, strict=True):
            if leaf.shape != (*batch, *field.shape):
                raise BdqnError(
                    f"This policy takes observations of shape {field.shape}, singly or in a batch; "
                    f"got {leaf.shape}." + " The first axis is the frames." * bool(field.frame_axes)
                )
        return obs, batch


def load_policy(
    path: files.PathLike, seed: int | None = None, *, best: bool = False, **objects: Any
) -> Policy:
    """Load a policy file, or from a run directory one seed's last or `best` policy.

    If it was built with your own `torso` or `head`, pass them again as `objects`.
    """
    path = files.local_path(path)
    if path.is_dir():
        recipe = Directory(path).recipe()
        seed = chosen_seed(recipe.config, seed) if recipe else 0
        path /= policy_name(seed, "best" if best else "last")
        if not path.exists():
            wait = "been evaluated (see eval_every)" if best else "been saved"
            raise BdqnError(f"{path} does not exist: this run has not yet {wait}.")
    return read(path, Parts.only(objects), seed)


def read(path: Path, parts: Parts, seed: int | None, model: Model | None = None) -> Policy:
    """A stored policy, on `model` if that is given. It must give the Q-values that were stored."""
    stored, header = arrays.read(path)
    if "modules" not in header:
        raise BdqnError(f"{path} is no policy. Give a run directory, or a file in its policies.")
    require_objects(header["modules"], parts.names)
    data = migrations.recipe(header) if header["format"] == 1 else header["recipe"]
    model = model or Model.of(schema.decode_recipe(data), parts)
    found = {name: array for name, array in stored.items() if name.startswith("weights.")}
    shapes = model.shapes
    if not any(name.startswith("weights.statistics.") for name in found):
        shapes = shapes._replace(statistics={})
    like = schema.flatten(shapes, "weights.")
    if header["format"] == 1:
        found = migrations.weights(found, like, data["settings"])
    sizes = ({name: array.shape for name, array in each.items()} for each in (like, found))
    if not (difference := arrays.mismatch(*sizes)):
        layout = [array for name, array in stored.items() if name.startswith("layout.")]
        seed = header.get("seed", seed)
        policy = Policy(model, schema.unflatten(shapes, found, "weights."), layout, seed)
        q = policy._exact(schema.unflatten(model.space, stored, "obs."))
        tolerance = CHECK_TOLERANCE[model.recipe.config.compute_dtype] * np.abs(stored["q"]).max()
        if np.allclose(q, stored["q"], rtol=0, atol=tolerance, equal_nan=True):
            return policy
        difference = "it gives other Q-values for a stored observation"
    raise BdqnError(
        f"The network differs from the one that {path} was saved with: {difference}. "
        "Pass the same torso and head as in training."
    )


def chosen_seed(config: Config, seed: int | None) -> int:
    """One of a run's seeds; by default the first."""
    if seed is not None and seed not in config.seeds:
        raise BdqnError(f"This run has seeds {config.seeds[0]} to {config.seeds[-1]}, not {seed}.")
    return config.seed if seed is None else seed
