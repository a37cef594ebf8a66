"""Looks at an environment's spaces and first observation, to make or check a run's recipe."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from bdqn_jax.envs import batched, envpool, protocols, registry
from bdqn_jax.envs.gymnasium import Gymnasium
from bdqn_jax.envs.jax_env import JaxEnv, Task
from bdqn_jax.envs.registry import Env, Environment
from bdqn_jax.errors import BdqnError, blamed
from bdqn_jax.settings import resolution
from bdqn_jax.settings.definitions import Config
from bdqn_jax.settings.presets import OFFLINE, Settings
from bdqn_jax.settings.recipe import Recipe
from bdqn_jax.spaces import Spaces, observations
from bdqn_jax.spaces.actions import Actions

_OPENING = (
    "env",
    "backend",
    "env_args",
    "max_episode_steps",
    "full_action_space",
    "use_action_mask",
)
"""The settings that it takes to find an environment and its spaces. No preset changes them."""


class Survey(NamedTuple):
    """What a first look has shown."""

    spaces: Spaces
    """As the agent should read them."""
    declared: observations.Space
    """The observation before any protocol applies."""
    sample: Any = None
    """A gymnasium environment, closed."""


Cache = dict[Any, Any]
"""What earlier looks have shown, so that a sweep's cells need not each take one."""

NOWHERE = Environment("", "auto")
"""The environment of a run that has only a dataset."""


def new_run(
    env: Env | None, layers: Sequence[Settings], cache: Cache | None = None
) -> tuple[Environment, Recipe]:
    """The environment that is passed or else named, and the recipe that suits it."""
    given, cache = resolution.merged(layers), {} if cache is None else cache
    opening = Config(**{name: given[name] for name in _OPENING if name in given})
    if env is None and not opening.env:
        raise BdqnError("Name an environment, such as CartPole-v1 or DeepSea-20.")
    key = _key(env, opening)
    if key not in cache:
        cache[key] = _first_look(env, opening)
    found, family, (spaces, _, sample) = cache[key]
    opening = dataclasses.replace(opening, env=found.name)
    advice = _advice(found, family, spaces, given)
    if sample is not None:
        if protocols.is_instance(sample, "AtariEnv"):
            advice |= protocols.ale_advice(found.name, spaces.observation, registry.envpool_ids())
        if not given.get("single_copy") and (key, "twice") not in cache:
            cache[key, "twice"] = opens_twice(found, opening)
        if given.get("single_copy") or not cache[key, "twice"]:
            advice |= {"single_copy": True, "num_envs": 1}
    identity = {
        "env": found.name,
        "backend": found.backend,
        "python_objects": given.get("python_objects", ()),
    }
    layers = [layer | identity for layer in layers]
    return found, Recipe.resolve(layers, spaces, advice, is_atari=family == "atari")


def without_environment(spaces: Spaces, layers: Sequence[Settings]) -> Recipe:
    """The recipe of a run that has only a dataset, and so cannot be evaluated."""
    layers = [{"offline": True}, *layers]
    advice = _advice(NOWHERE, "", spaces, resolution.merged(layers)) | {"eval_episodes": 0}
    recipe = Recipe.resolve(layers, spaces, advice)
    if recipe.config.eval_episodes or not recipe.config.offline:
        raise BdqnError("Name an environment: without one, a run can neither act nor evaluate.")
    return recipe


def stored_run(env: Env | None, recipe: Recipe, cache: Cache | None = None) -> Environment:
    """The environment of a stored run, or one in its place that has the same spaces."""
    config, stored, cache = recipe.config, recipe.spaces, {} if cache is None else cache
    if env is None and not config.env:
        return NOWHERE
    if isinstance(env, JaxEnv):
        config = dataclasses.replace(config, env_args=())
    elif isinstance(env, str) and config.backend == "jax":
        config = dataclasses.replace(config, backend="auto")
    key = _key(env, config), recipe.replaces_time_limit
    if key not in cache:
        named = config.env if env is None else env
        found = registry.find(named, config, recipe.replaces_time_limit)
        cache[key] = found, _survey(found, config)
    found, (spaces, declared, _) = cache[key]
    fits = any(observations.holds(x, stored.observation) for x in (spaces.observation, declared))
    if not fits or (spaces.actions, spaces.masked) != (stored.actions, stored.masked):
        raise BdqnError(
            f"The spaces or the action masks of {found.name} differ from those in training. "
            "Pass the environment that the run knew."
        )
    return found


def _key(env: Env | None, config: Config) -> tuple[Any, str]:
    named = env if isinstance(env, str | None) else id(env)
    return named, repr([getattr(config, name) for name in _OPENING])


def _first_look(env: Env | None, opening: Config) -> tuple[Environment, str, Survey]:
    """A new run's environment, its family in envpool, and its survey."""
    found = registry.find(opening.env if env is None else env, opening)
    opening = dataclasses.replace(opening, env=found.name)
    family = envpool.family(found.name) if found.backend == "envpool" else ""
    if family:
        envpool.check(opening)
    survey = _survey(found, opening)
    if family == "minigrid" or (
        survey.sample is not None and protocols.is_instance(survey.sample, "MiniGridEnv")
    ):
        own = envpool.own_limit(opening) if family else survey.sample.unwrapped.max_steps
        if 0 < own < opening.max_episode_steps:
            raise BdqnError(
                f"{found.name} ends episodes after {own} steps, and its reward depends on that. "
                f"To lengthen, give {'max_episode_steps' if family else 'max_steps'} in env_args."
            )
    return found, family, survey


def _survey(found: Environment, config: Config) -> Survey:
    if found.jax_env:
        env = found.jax_env
        if not (hasattr(env, "observation_space") and hasattr(env, "action_space")):
            raise BdqnError(f"Give {found.name} an observation_space and an action_space.")
        actions, space = Actions.of(env.action_space), observations.describe(env.observation_space)
        with blamed(found.name):
            masked = batched.inspect(env, actions.decode(np.int32(0)), found.backend == "jax")
        return Survey(Spaces(space, actions, masked and config.use_action_mask), space)
    with contextlib.closing(found.open(config, 1, [0])) as envs:
        actions, (first, mask) = Actions.of(envs.action_space), envs.first()
        sample = envs.envs[0] if isinstance(envs, Gymnasium) else None
    space = declared = observations.describe(envs.observation_space, first)
    if protocols.looks_like_minigrid(first) or (
        sample is not None and protocols.is_instance(sample, "MiniGridEnv")
    ):
        space = protocols.minigrid(space, first)
    masked = mask is not None and config.use_action_mask
    return Survey(Spaces(space, actions, masked), declared, sample)


def opens_twice(found: Environment, config: Config) -> bool:
    """Whether a second copy can run beside the first."""
    if found.backend != "gymnasium":
        return True
    with contextlib.closing(found.open(config, 1, [0])) as first:
        first.first()
        try:
            with contextlib.closing(found.open(config, 1, [0])) as second:
                second.first()
                return second.envs[0].unwrapped is not first.envs[0].unwrapped  # type: ignore[attr-defined]
        except BdqnError:
            return False


def _advice(found: Environment, family: str, spaces: Spaces, given: Settings) -> Settings:
    """The defaults that follow from the spaces, and from any protocol of the task's."""
    fields, advice = jax.tree.leaves(spaces.observation), {}
    if isinstance(found.jax_env, Task):  # Their features are part of their published definitions.
        advice = found.jax_env.protocol | {"normalize_observations": False}
    if family == "atari" or found.name.endswith("-MinAtar"):
        advice = {"preset": family or "minatar"}
    else:
        advice |= resolution.by_spaces(fields, {} if given.get("offline") else given)
    return advice | (OFFLINE if given.get("offline") else {})
