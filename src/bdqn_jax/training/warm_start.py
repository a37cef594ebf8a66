"""What a run starts from, if not from nothing: another run's weights, and logged transitions."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bdqn_jax.core.values import Weights
from bdqn_jax.errors import BdqnError
from bdqn_jax.loops.base import Loop, State
from bdqn_jax.parallel.placement import broadcast, fetch
from bdqn_jax.policy import Policy
from bdqn_jax.results import Policies
from bdqn_jax.runs import schema
from bdqn_jax.settings import definitions, effects
from bdqn_jax.settings.presets import Settings
from bdqn_jax.settings.recipe import Parts, Recipe
from bdqn_jax.spaces import Spaces, observations
from bdqn_jax.training import datasets
from bdqn_jax.types import Transition, Tree

IN_MEMORY = "(in memory)"
"""What the settings record of a policy or a dataset that was passed as a Python object."""

_GROUPS = definitions.groups()
_VALUES = ("frame_stack", "num_heads", "prior_scale", "standardize_priors", "normalize_rewards")
"""Besides the network's, the settings without which stored weights mean other values."""
_BY_LENGTH = ("epsilon_steps", "importance_steps")
_NETWORK = ("params.table", "params.torso", "params.heads")


class WarmStart:
    """Each source is a path, a Python object, or empty. It is read when it is first needed."""

    def __init__(self, init_from: Any, dataset: Any, torso: Any, head: Any) -> None:
        self._init_from, self._dataset = init_from, dataset
        self._modules = {"torso": torso, "head": head}
        self._has_weights, self._has_data = (
            x is not None and not (isinstance(x, str) and not x) for x in (init_from, dataset)
        )
        self._lanes: dict[str, Transition] = {}

    def objects(self, env: Any, given: Settings, parts: Parts) -> tuple[Any, Parts]:
        """The new run's environment and parts, with the source's where none is given."""
        theirs = self._policies.first.model.parts
        modules = {x: getattr(parts, x) or getattr(theirs, x) for x in self._modules}
        env = self._policies.env if env is None and "env" not in given else env
        return env, dataclasses.replace(parts, **modules)

    def settings(self, given: Settings, has_env: bool) -> Settings:
        """The source's settings that a new run inherits, beneath those that it is `given`."""
        recipe = self._policies.recipe
        config, names = recipe.config, ["seed", "num_seeds", *_VALUES, *_GROUPS["Network"]]
        if not (config.offline or given.get("offline") or not config.env):
            names += ["preset", *_GROUPS["Exploration"], *_GROUPS["Learning"]]
        if not has_env and "env" not in given and config.env:
            names += [*_GROUPS["Environment"], "python_objects"]
        own = effects.applying(config) | {"python_objects": {"env"} & {*config.python_objects}}
        own |= {"seed": self._policies.seeds[0], "num_seeds": len(self._policies.seeds)}
        if not (config.env or self._policies.first.weights.statistics):
            own["normalize_observations"] = False  # A learner that was given no observations.
        names = [name for name in names if name not in _BY_LENGTH or name in recipe.given]
        return {name: own[name] for name in names if name in own}

    def spaces(self) -> Spaces:
        """Those of a run that has no environment."""
        return self._policies.recipe.spaces if self._has_weights else datasets.spaces(self._data)

    def fitted(self, recipe: Recipe) -> Recipe:
        """The recipe once it suits both sources, which it records."""
        origin: dict[str, Any] = {}
        if self._has_weights:
            recipe = dataclasses.replace(recipe, spaces=self._common_spaces(recipe))
            theirs, seeds = self._policies.recipe.config, recipe.config.seeds
            used = {seed: self._policy(seed) for seed in seeds[: len(self._policies.seeds)]}
            origin["init_from"] = {"env": theirs.env, "algorithm": theirs.algorithm} | {
                "seeds": [policy.seed for policy in used.values()],
                "sha256": _digest([policy.weights for policy in used.values()]),
            }
        if self._has_data:
            config, count = recipe.config, self._in_lanes(recipe).action.size
            if "buffer_size" not in recipe.given:
                room = (
                    max(count, config.buffer_size) if config.offline else count + config.buffer_size
                )
                recipe = recipe.with_settings(buffer_size=room)
            elif config.buffer_size < count:
                raise BdqnError(
                    f"buffer_size ({config.buffer_size:,}) cannot hold the dataset. "
                    f"Raise it to at least {count:,}, or leave it out."
                )
            origin["dataset"] = {"transitions": len(self._data.action), "sha256": self._data_digest}
        return dataclasses.replace(recipe, origin=origin)

    def statistics(self, seed: int) -> list[Any]:
        """What the wrappers of the source's gymnasium environment had measured."""
        is_host = self._has_weights and self._policies.recipe.config.backend == "gymnasium"
        return self._policy(seed).layout if is_host else []

    def applied(self, loop: Loop, seeds: Sequence[int], state: State) -> State:
        """Some seeds' new state, with the weights and the transitions in it."""
        if self._has_weights:
            state = self._with_weights(loop, seeds, state)
        if self._has_data:
            state = loop.fill(state, logged := self._in_lanes(loop.recipe))
            if fetch(state.agent.replay.storage.ticks).min() < len(logged.action):
                raise BdqnError(
                    "Replay has no room for the first frames of so many short episodes. "
                    f"Raise buffer_size to {2 * logged.action.size:,}."
                )
        return state

    @functools.cached_property
    def _policies(self) -> Policies:
        _require_at_hand(self._init_from, "init_from")
        return Policies(self._init_from, best=False, objects=self._modules)

    @functools.cached_property
    def _data(self) -> Transition:
        _require_at_hand(self._dataset, "dataset")
        return datasets.read(self._dataset)

    @functools.cached_property
    def _data_digest(self) -> str:
        return _digest(self._data)

    def _policy(self, seed: int) -> Policy:
        """The source's policy of the same seed; or without one, each in turn."""
        seeds = self._policies.seeds
        return self._policies.of(seeds[(seed - seeds[0]) % len(seeds)])

    def _in_lanes(self, recipe: Recipe) -> Transition:
        key = repr((recipe.spaces, recipe.config.num_envs))
        if key not in self._lanes:
            self._lanes[key] = datasets.in_lanes(self._data, recipe.spaces, recipe.config.num_envs)
        return self._lanes[key]

    def _common_spaces(self, recipe: Recipe) -> Spaces:
        """Observations are read as the source read them."""
        ours, theirs = recipe.spaces, self._policies.recipe.spaces
        if not observations.holds(ours.observation, theirs.observation):
            shapes = (jax.tree.map(_described, x.observation) for x in (theirs, ours))
            difference = "takes observations of {}, and this environment gives {}".format(*shapes)
        elif ours.actions != theirs.actions:
            sizes = theirs.actions.count, ours.actions.count
            difference = "has {} actions, and this environment has {} others".format(*sizes)
        else:
            return dataclasses.replace(ours, observation=theirs.observation)
        raise BdqnError(f"The policy to start from {difference}. Use one with the same spaces.")

    def _with_weights(self, loop: Loop, seeds: Sequence[int], state: State) -> State:
        learner, shapes = state.agent.learner, loop.shapes.agent.learner
        fresh, scales = fetch((learner.weights, state.agent.numbers.get("prior_scale")))

        def own(row: int) -> Weights:
            like, scale = jax.tree.map(lambda x: x[row], (fresh, scales))
            return _adapted(self._policy(seeds[row]), like, loop.config.num_heads, scale)

        weights = jax.tree.map(lambda *rows: np.stack(rows), *map(own, range(len(seeds))))
        copies = [name for name in ("target", "average") if getattr(learner, name)]
        new = weights._asdict() | dict.fromkeys(copies, weights.params._replace(cell_values=None))
        placed = {
            name: jax.tree.map(broadcast, x, getattr(shapes, name)) for name, x in new.items()
        }
        return state._replace(agent=state.agent._replace(learner=learner._replace(**placed)))


def _adapted(policy: Policy, fresh: Weights, num_heads: int, prior_scale: float) -> Weights:
    """A policy's weights, in the shapes of `fresh` ones. Those that it lacks stay fresh."""
    theirs, source = schema.flatten(policy.weights), policy.model.recipe.config
    ours = schema.flatten(fresh)

    def adapted(name: str) -> Any:
        if name == "unit":  # In a source without one, a value of 1 was a reward of 1.
            return theirs.get(name, np.float32(1))
        if name == "prior.scale" or (name not in theirs and not name.startswith(_NETWORK)):
            return ours[name]
        array = np.asarray(theirs.get(name, np.zeros(0)))
        is_table = name.endswith((".table", "prior.values")) and array.ndim == 3
        if array.size and (is_table or ".heads." in name or name == "prior.offset"):
            array = np.take(array, np.arange(num_heads), int(is_table), mode="wrap")
        if name not in ours or array.shape != ours[name].shape:
            raise BdqnError(
                f"The network differs from that of the policy to start from, at {name}. Leave out "
                "the settings that shape it, such as torso_sizes, or a buffer_size below 32,768."
            )
        return (
            array * np.float32(prior_scale / source.prior_scale)
            if name == "prior.values"
            else array
        )

    names = [*ours, *(name for name in theirs if name.startswith(_NETWORK))]
    return schema.unflatten(fresh, {name: adapted(name) for name in names})


def _described(field: observations.Field) -> str:
    return f"shape {field.shape}" + (f" with {max(field.sizes)} categories" if field.sizes else "")


def _require_at_hand(source: Any, name: str) -> None:
    if isinstance(source, str | os.PathLike) and source == IN_MEMORY:
        raise BdqnError(f"This run's {name} was a Python object. Pass {name}= again to train.")


def _digest(tree: Tree) -> str:
    digest = hashlib.sha256()
    for array in jax.tree.leaves(tree):
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
