"""Logged transitions as users hold them, checked and laid out for replay."""

import operator
import os
import zipfile
from collections.abc import Mapping
from typing import Any

import gymnasium
import jax
import numpy as np

from bdqn_jax.envs.steps import MASK_KEY
from bdqn_jax.errors import BdqnError, file_errors
from bdqn_jax.runs import files
from bdqn_jax.spaces import Spaces, observations
from bdqn_jax.spaces.actions import Actions
from bdqn_jax.types import Transition, Tree

_NAMES = {
    "obs": ("observations", "observation"),
    "action": ("actions",),
    "reward": ("rewards",),
    "next_obs": ("next_observations", "next_observation"),
    "terminated": ("terminals", "terminations"),
    "truncated": ("timeouts", "truncations"),
    "action_mask": ("action_masks",),
    "next_action_mask": ("next_action_masks",),
}
"""Each column, and its other usual names. The last two may be absent."""
_MINARI = "minari:"


def read(source: Any) -> Transition:
    """N transitions as NumPy arrays, from a path, a Minari id, a `Transition` or a dictionary."""
    if isinstance(source, str) and source.startswith(_MINARI):
        source = _from_minari(source.removeprefix(_MINARI))
    elif isinstance(source, str | os.PathLike):
        source = _from_file(source)
    elif isinstance(source, Transition):
        source = source._asdict()
    if not isinstance(source, Mapping):
        raise BdqnError(
            f"dataset takes an .npz file, minari:ID, a Transition or a dictionary of arrays; "
            f"got a {type(source).__name__}."
        )
    found = {
        name: next((source[x] for x in (name, *others) if source.get(x) is not None), None)
        for name, others in _NAMES.items()
    }
    if missing := [name for name in [*_NAMES][:6] if found[name] is None]:
        why = " A task's own end stops the flow of value, and a time limit must not."
        raise BdqnError(
            f"The dataset lacks {' and '.join(missing)}: it has {', '.join(map(str, source))}."
            + why * bool({"terminated", "truncated"} & {*missing})
            + f" Give {', '.join([*_NAMES][:6])}."
        )
    columns = {name: _arrays(name, column) for name, column in found.items() if column is not None}
    lengths = {name: {len(x) for x in jax.tree.leaves(column)} for name, column in columns.items()}
    if len(counts := set().union(*lengths.values())) != 1 or 0 in counts:
        each = ", ".join(f"{name} {'/'.join(map(str, own))}" for name, own in lengths.items())
        raise BdqnError(f"The dataset needs a row of each array for each step. It has: {each}.")
    for name in ("reward", "terminated", "truncated"):
        if columns[name].size != len(columns[name]):
            raise BdqnError(f"The dataset's {name} must be [N]; got {list(columns[name].shape)}.")
        columns[name] = columns[name].reshape(-1).astype(np.float32 if name == "reward" else bool)
    return Transition(**columns)


def spaces(data: Transition) -> Spaces:
    """The smallest that hold the data. Single whole numbers are categories, counted from 0."""

    def categories(*arrays: Any) -> tuple[int, int]:
        low = min(0, *(int(x.min()) for x in arrays))
        return max(int(x.max()) for x in arrays) - low + 1, low

    def field(obs: np.ndarray, next_obs: np.ndarray) -> observations.Field:
        if obs.ndim == 1 and obs.dtype.kind in "iu":
            size, start = categories(obs, next_obs)
            return observations.describe(gymnasium.spaces.Discrete(size, start=start))
        box = gymnasium.spaces.Box(0, 1, obs.shape[1:], obs.dtype.type)
        return observations.describe(box, obs[0])

    if data.action.size != len(data.action):
        raise BdqnError("The dataset's actions have several elements. Name their environment.")
    mask = _mask(data.obs, data.action_mask)
    size, start = categories(data.action) if mask is None else (mask.shape[-1], 0)
    space = jax.tree.map(field, data.obs, data.next_obs)
    return Spaces(space, Actions((size,), (start,)), masked=mask is not None)


def in_lanes(data: Transition, spaces: Spaces, lanes: int) -> Transition:
    """The data as an agent observes it, [T, E]. The first steps repeat to fill the last lane."""
    count = len(data.action)
    obs, next_obs = (_frames(name, getattr(data, name), spaces) for name in ("obs", "next_obs"))
    _require(observations.are_valid(spaces.observation, obs), "obs is not finite, or out of range")
    readable = observations.are_valid(spaces.observation, next_obs, unread=data.terminated)
    _require(readable, "next_obs is not finite, or out of range")
    _require(np.isfinite(np.asarray(data.reward)), "reward is not finite")
    if data.action.size != count * len(spaces.actions.sizes):
        raise BdqnError(f"The dataset's action must be {['N', *spaces.actions.shape]}.")
    action: Any = np.asarray(spaces.actions.encode(data.action))
    is_whole = (data.action == data.action.round()).reshape(count, -1).all(axis=1)
    exists, ends = (
        (action >= 0) & is_whole,
        spaces.actions.decode(np.array([0, spaces.actions.count - 1])),
    )
    found = data.action[np.argmin(exists)]
    _require(exists, f"action is {found}, and actions run from {ends[0]} to {ends[1]}")
    masks: list[Any] = [None, None]
    if spaces.masked:
        masks = [_mask(data.obs, data.action_mask), _mask(data.next_obs, data.next_action_mask)]
        if any(mask is None for mask in masks):
            raise BdqnError(
                "This environment has action masks. Give the dataset action_mask and "
                "next_action_mask, or set use_action_mask to false."
            )
        masks = [spaces.actions.legal(mask, (count,)) for mask in masks]
        _require(masks[0][np.arange(count), action], "action is not legal")

    # A step that does not begin where the last one ended begins a new episode.
    pairs = zip(jax.tree.leaves(obs), jax.tree.leaves(next_obs), strict=True)
    jumps = np.any([(a[1:] != b[:-1]).any(axis=tuple(range(1, a.ndim))) for a, b in pairs], axis=0)
    truncated = data.truncated | np.append(jumps, True)
    steps = Transition(obs, action, data.reward, next_obs, data.terminated, truncated, *masks)
    order = np.resize(np.arange(count), (lanes, -(-count // lanes))).T
    steps = steps._replace(life_lost=np.zeros(count, bool))  # type: ignore[arg-type]
    steps = jax.tree.map(operator.itemgetter(order), steps)
    steps.truncated[-1] = True
    return steps


def _from_file(path: files.PathLike) -> dict[str, Any]:
    """The parts of a nested observation are named obs.NAME, or obs.0, obs.1 and so on."""
    try:
        with file_errors(f"read {path}"), files.local_path(path).open("rb") as file:
            flat = dict(np.load(file, allow_pickle=False))
    except (zipfile.BadZipFile, ValueError, TypeError, EOFError) as error:
        raise BdqnError(
            f"{path} is no .npz file of plain arrays ({error}). Write it with numpy.savez, "
            "from arrays whose rows all have one shape."
        ) from None
    return _nested(flat)


def _nested(flat: dict[str, Any]) -> Any:
    if "" in flat:
        return flat[""]
    parts: dict[str, Any] = {}
    for name, array in flat.items():
        first, _, rest = name.partition(".")
        parts.setdefault(first, {})[rest] = array
    parts = {name: _nested(part) for name, part in parts.items()}
    numbered = [str(number) for number in range(len(parts))]
    return tuple(map(parts.get, numbered)) if parts and parts.keys() == {*numbered} else parts


def _from_minari(name: str) -> dict[str, Any]:
    try:
        import minari
    except ImportError:
        raise BdqnError(
            "Minari's datasets need this package's minari extra: pip install '.[minari]'."
        ) from None

    def columns(episode: Any) -> dict[str, Any]:
        obs = episode.observations
        obs = {k: v for k, v in obs.items() if not _is_text(v)} if isinstance(obs, dict) else obs
        own = {
            x: getattr(episode, x) for x in ("actions", "rewards", "terminations", "truncations")
        }
        own |= {"obs": jax.tree.map(lambda x: x[:-1], obs)}
        own |= {"next_obs": jax.tree.map(lambda x: x[1:], obs)}
        mask = (episode.infos or {}).get(MASK_KEY)
        return (
            own if mask is None else own | {"action_mask": mask[:-1], "next_action_mask": mask[1:]}
        )

    try:
        episodes = [*map(columns, minari.load_dataset(name).iterate_episodes())]
    except (FileNotFoundError, ValueError) as error:
        raise BdqnError(f"Minari cannot load {name}: {error} Try minari download {name}.") from None
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *episodes)


def _is_text(column: Any) -> bool:
    return isinstance(column, list) and isinstance(column[0], str)


def _arrays(name: str, column: Any) -> Tree:
    """A dictionary or a tuple is the parts of an observation, and a list is rows."""
    if isinstance(column, Mapping):
        return {key: _arrays(f"{name}.{key}", part) for key, part in column.items()}
    if isinstance(column, tuple) and name.startswith(("obs", "next_obs")):
        return tuple(_arrays(f"{name}.{n}", part) for n, part in enumerate(column))
    try:
        array = np.asarray(column)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise BdqnError(
            f"The dataset's {name} is ragged, or holds other things than numbers. Give one row "
            "for each step, all of one shape, and join the episodes end to end."
        )
    return array


def _frames(name: str, given: Tree, spaces: Spaces) -> Tree:
    frames = observations.conform(spaces.observation, given)
    for field, array in zip(*map(jax.tree.leaves, (spaces.observation, frames)), strict=True):
        if array.shape[1:] != field.shape:
            raise BdqnError(
                f"The dataset's {name} has rows of shape {array.shape[1:]}, but the environment's "
                f"observations have shape {field.shape}. Give single frames of that environment."
            )
    return frames


def _mask(obs: Tree, mask: Any) -> Any:
    return obs.get(MASK_KEY) if mask is None and isinstance(obs, dict) else mask


def _require(fine: Any, complaint: str) -> None:
    if not np.all(fine):
        raise BdqnError(f"In row {np.argmin(fine)} of the dataset, {complaint}. Mend or drop it.")
