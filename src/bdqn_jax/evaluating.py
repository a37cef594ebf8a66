"""`evaluate`: a run's policies on fresh episodes."""

import dataclasses
from typing import Any

import jax
import numpy as np

from bdqn_jax.envs import survey
from bdqn_jax.envs.registry import Env
from bdqn_jax.errors import BdqnError
from bdqn_jax.loops.base import Stream
from bdqn_jax.loops.evaluation import Evaluator
from bdqn_jax.recent import LastUsed
from bdqn_jax.reports import video as videos
from bdqn_jax.results import Policies
from bdqn_jax.runs.files import PathLike
from bdqn_jax.settings import build
from bdqn_jax.settings.presets import Settings
from bdqn_jax.settings.recipe import Parts, Recipe, require_objects

_evaluators = LastUsed()


def play(
    policies: Policies,
    seed: int | None,
    changes: Settings,
    given: Parts,
    env: Env | None,
    video: PathLike | None,
    cache: dict[Any, Evaluator],
) -> dict[str, Any]:
    """One `seed`'s scores or each one's, under some `changes` of the `eval_` settings."""
    seeds = policies.seeds if seed is None else [policies.of(seed).seed]
    model, env = policies.of(seeds[0]).model, policies.env if env is None else env
    recipe = model.recipe.with_settings(**changes, eval_acting=bool(given.actor or given.acting))
    require_objects({"env"} & {*recipe.config.python_objects}, ["env"] * (env is not None))
    if env is None and not recipe.config.env:
        raise BdqnError("This policy has learned from data alone. Name an environment, with env.")
    parts = dataclasses.replace(model.parts, actor=given.actor, acting=given.acting)
    key = build.structure(recipe) + repr([id(x) for x in (env, *vars(parts).values())])
    if key not in cache:  # A user's objects may change between calls, so only names last longer.
        recent = LastUsed() if parts.names or env is not None else _evaluators
        cache[key] = recent.get(key, lambda: _evaluator(env, recipe, parts))
    evaluator, numbers = cache[key], build.numbers(recipe.config)
    if video is not None and evaluator.env.jax_env:
        name = evaluator.env.name
        raise BdqnError(f"{name} draws no pictures. Leave out the video; try bdqn plot.")
    results: list[dict[str, Any]] = []
    with videos.recording(video) as film:
        for each in seeds:
            own = policies.of(each)
            layout = own.layout or jax.tree.leaves(evaluator.env.layout(Stream.LAYOUT.key(each)))
            scores = evaluator.play(
                own.weights, layout, each, 0, numbers, None if results else film
            )
            results.append({"seed": each, "policies": {k: v.summary() for k, v in scores.items()}})
    returns = [value for each in results for value in each["policies"]["vote"]["returns"]]
    return {
        "env": evaluator.env.name,
        "label": policies.recipe.config.label or recipe.config.algorithm,
        "mean_return": float(np.mean(returns)),
        "episodes": len(returns),
        "seeds": results,
    }


def _evaluator(env: Env | None, recipe: Recipe, parts: Parts) -> Evaluator:
    found = survey.stored_run(env, recipe)
    if not (recipe.config.single_copy or survey.opens_twice(found, recipe.config)):
        recipe = recipe.with_settings(single_copy=True, num_envs=1, num_seeds=1)
    return Evaluator(found, recipe, parts)
