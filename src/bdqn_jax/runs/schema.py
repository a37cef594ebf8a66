"""The names that files use. They are fixed here, so that Python's own names are free to change.

Changing anything in this module makes a new format, which needs a migration.
"""

import dataclasses
from typing import Any

import jax

from bdqn_jax.core.acting import ActingState
from bdqn_jax.core.agent import AgentState
from bdqn_jax.core.cells import CellsState
from bdqn_jax.core.elements import ElementCounts
from bdqn_jax.core.explorer import Counts, ExplorerState
from bdqn_jax.core.learner import LearnerState
from bdqn_jax.core.lookup import Moments
from bdqn_jax.core.memory import Memory
from bdqn_jax.core.planner import PlannerState
from bdqn_jax.core.rows import RowsRead
from bdqn_jax.core.values import Weights
from bdqn_jax.envs.batched import Running
from bdqn_jax.envs.steps import Observation
from bdqn_jax.loops.base import State
from bdqn_jax.loops.compiled import World
from bdqn_jax.networks.ensemble import Heads, Params
from bdqn_jax.networks.normalization import Statistics
from bdqn_jax.parallel.placement import Placement
from bdqn_jax.replay import ReplayState
from bdqn_jax.replay.storage import Records, StorageState
from bdqn_jax.runs import format_1
from bdqn_jax.settings import arguments
from bdqn_jax.settings.definitions import Config
from bdqn_jax.settings.recipe import Recipe
from bdqn_jax.spaces import Spaces
from bdqn_jax.spaces.actions import Actions
from bdqn_jax.spaces.observations import Field, Space
from bdqn_jax.types import Metrics, Tree, Visit

NAMES: dict[type, str] = {
    Config: """
        env backend env_args num_envs max_episode_steps frame_stack sticky_actions use_action_mask
        single_copy terminal_on_life_loss full_action_space noop_max fire_on_reset
        preset label total_timesteps seed num_seeds time_limit stop_when_solved parallel
        seeds_per_call checkpoint_every log_every python_objects
        init_from dataset offline conservatism
        eval_every eval_episodes eval_per_head eval_acting eval_epsilon eval_max_steps
        algorithm explorer planned_share novelty_share novelty_gamma count_elements cell_rate
        num_heads mask mask_prob prior_scale standardize_priors acting ucb_lambda optimism
        repeat_penalty temperature epsilon_start epsilon_end epsilon_steps dithering repeat_exponent
        bonus bonus_scale bonus_rate
        torso torso_sizes layer_norm recall hidden_sizes activation dueling noisy_layers
        normalize_observations byte_scale compute_dtype
        gamma n_step target_rule target_period averaging action_gap
        loss clip_rewards normalize_rewards reward_scale
        reward_noise relative_noise optimizer learning_rate input_rate optimizer_eps max_grad_norm
        batch_size sampler priority_exponent importance_exponent importance_steps recent_fraction
        steps_per_update learning_starts buffer_size
    """,
    Field: "shape dtype sizes starts frame_axes origin",
    Actions: "sizes starts shape dtype",
    Placement: "seeds seed_devices shards",
    State: "agent metrics world layout",
    AgentState: "numbers acting bonus replay learner explorer sums key ticks faults",
    ExplorerState: "counts learner",
    Counts: """
        visits elements planner stamps episodes fresh revisited familiar mean_novelty
        recent_novelty paid paid_share
    """,
    ElementCounts: "seen tried",
    PlannerState: "tries successor lead distance predicted tested",
    CellsState: "slots centres counts points steps",
    Visit: "cells next_cells novelty off_policy",
    Memory: "hashes actions ages",
    ActingState: "actor frames first reward off_policy memory",
    ReplayState: "storage sampler",
    StorageState: "frames next_row current records cursor ticks",
    Records: "rows action reward terminal ended mask action_masks visit recalled",
    LearnerState: """
        params prior statistics cells unit target average opt_state objective key updates target_age
    """,
    Weights: "params prior statistics cells unit",
    Params: "table torso heads cell_values",
    Heads: "kernel rest",
    Statistics: "count low high mean deviation at_ends",
    Moments: "mean root_mean_square idle updates read",
    RowsRead: "order size is_listed",
    Metrics: "loss td_error q_taken extra",
    World: "running present key",
    Running: "state elapsed last_action tally",
    Observation: "obs legal",
}
"""What each record's fields are called in a file, in the order of the fields."""
_UNNAMED = {
    "init_from": "",
    "dataset": "",
    "offline": False,
    "conservatism": 0.0,
    "recall": False,
    "action_gap": 0.0,
}
"""What a recipe that does not name these settings means."""


def flatten(tree: Tree, prefix: str = "") -> dict[str, Any]:
    """Each array of a pytree under its dotted name, in the order of the leaves."""
    if isinstance(tree, tuple) and type(tree) in NAMES:
        children = list(zip(NAMES[type(tree)].split(), tree, strict=True))
    elif jax.tree_util.all_leaves([tree]):
        return {prefix[:-1]: tree}
    else:
        found = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
        children = [(jax.tree_util.keystr(path, simple=True), child) for path, child in found]
    return {k: v for name, x in children for k, v in flatten(x, f"{prefix}{name}.").items()}


def unflatten(like: Tree, arrays: dict[str, Any], prefix: str = "") -> Tree:
    """The inverse of `flatten`, into the structure of `like`."""
    return jax.tree.unflatten(jax.tree.structure(like), [arrays[k] for k in flatten(like, prefix)])


def encode(record: Any) -> dict[str, Any]:
    """A dataclass of plain values, under its stored names."""
    values = [getattr(record, field.name) for field in dataclasses.fields(record)]
    return dict(zip(NAMES[type(record)].split(), values, strict=True))


def decode(kind: type, data: dict[str, Any]) -> Any:
    """The inverse of `encode`. Every value must be there: none is taken from a default."""
    values = (data[name] for name in NAMES[kind].split())
    return kind(*(tuple(value) if isinstance(value, list) else value for value in values))


def encode_recipe(recipe: Recipe) -> dict[str, Any]:
    """A recipe as plain data."""
    return {
        "settings": encode(recipe.config) | {"env_args": arguments.encode(recipe.config.env_args)},
        "given": recipe.given,
        "origin": recipe.origin,
        "observation": _encode_space(recipe.spaces.observation),
        "actions": encode(recipe.spaces.actions),
        "masked": recipe.spaces.masked,
        "from_format_1": not recipe.replaces_time_limit,
    }


def decode_recipe(data: dict[str, Any]) -> Recipe:
    """The inverse of `encode_recipe`."""
    env_args = tuple(sorted(arguments.decode(data["settings"]["env_args"]).items()))
    return Recipe(
        decode(Config, _UNNAMED | data["settings"] | {"env_args": env_args}),
        Spaces(
            _decode_space(data["observation"]), decode(Actions, data["actions"]), data["masked"]
        ),
        tuple(data["given"]),
        data.get("origin", {}),
        **(format_1.KEPT if data["from_format_1"] else {}),
    )


def _encode_space(space: Space) -> Any:
    if isinstance(space, Field):
        return {"field": encode(space)}
    if isinstance(space, dict):
        return {"dict": {name: _encode_space(part) for name, part in space.items()}}
    return {"tuple": [_encode_space(part) for part in space]}


def _decode_space(data: Any) -> Space:
    if "dict" in data:
        return {name: _decode_space(part) for name, part in data["dict"].items()}
    return (
        tuple(map(_decode_space, data["tuple"]))
        if "tuple" in data
        else decode(Field, data["field"])
    )
