"""A sweep's grid: its points, and the plan of the cell at each."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from bdqn_jax.envs import survey
from bdqn_jax.errors import BdqnError
from bdqn_jax.settings import arguments, effects, labels
from bdqn_jax.settings.definitions import SETTINGS, TASK
from bdqn_jax.settings.parsing import parse
from bdqn_jax.settings.presets import Settings
from bdqn_jax.settings.recipe import Parts
from bdqn_jax.training.hooks import Hooks
from bdqn_jax.training.plans import Plan, Request, with_origin

MAX_CELLS = 100_000
_ARGUMENT = "env_args."
_UNLABELLED = (*TASK, "seed", "label")
"""Reports keep tasks apart and pool seeds, so a label leaves those out."""

Grid = Mapping[str, Iterable[Any] | Mapping[str, Mapping[str, Any]]]
"""Values for each setting; or under any other name, named groups of settings."""


class Choice(NamedTuple):
    """One value along an axis."""

    shown: Any
    """As plain data."""
    settings: Settings


def cells(
    env: Any, grid: Grid, common: Settings, base: list[Settings], hooks: Hooks
) -> list[tuple[Request, Plan]]:
    """Each point's request and plan. The last axis varies fastest."""
    if not isinstance(grid, Mapping):
        raise BdqnError('A grid is a dictionary of values to try: {"gamma": [0.9, 0.99]}.')
    given: dict[str, Any] = {"env": env} if isinstance(env, list | tuple) else {}
    given |= {name.replace("-", "_"): values for name, values in grid.items()}
    shared = common if env is None or isinstance(env, list | tuple) else common | {"env": env}
    if both := [x for x in given if x in shared and x != "env_args"]:
        raise BdqnError(f"{both[0]} is both in the grid and set for every cell. Remove one.")
    axes = {name: _choices(name, values) for name, values in given.items()}
    if (count := math.prod(map(len, axes.values()))) > MAX_CELLS:
        raise BdqnError(f"The grid has {count:,} cells, and the limit is {MAX_CELLS:,}. Split it.")
    bare = ("algorithm", *(name for name in axes if isinstance(given[name], Mapping)))
    named = [x for x in axes if len(axes[x]) > 1 and x.partition(".")[0] not in _UNLABELLED]
    cache: survey.Cache = {}
    found, applied = [], set()
    for point in itertools.product(*axes.values()):
        keywords = _combined([shared, *(choice.settings for choice in point)])
        request = Request(keywords.pop("env", None), keywords, hooks, cache)
        plan = request.new(base, is_lenient=True)
        idle = (
            SETTINGS.keys() - effects.applying(plan.recipe.config).keys() | request.ignored.keys()
        )
        applied |= {*plan.recipe.given} - idle
        place = {x: choice.shown for x, choice in zip(axes, point, strict=True) if x not in idle}
        words = (
            plan.recipe.config.label,
            labels.of({x: place[x] for x in named if x in place}, bare),
        )
        found.append((request, with_origin(plan, " ".join(filter(None, words)), grid=place)))
    for request, _ in found:
        for name in request.ignored.keys() - applied:
            raise request.ignored[name]
    return found


def _choices(name: str, values: Any) -> list[Choice]:
    if isinstance(values, Mapping) and all(isinstance(x, Mapping) for x in values.values()):
        if name in SETTINGS:
            raise BdqnError(f"{name} is a setting. Put groups of settings under another name.")
        choices = [Choice(str(key), dict(settings)) for key, settings in values.items()]
    elif isinstance(values, Iterable) and not isinstance(values, str | Mapping):
        choices = [_choice(name, value) for value in values]
    else:
        raise BdqnError(f"The grid's {name} must be a list of values; got {values!r}.")
    if not choices:
        raise BdqnError(f"The grid's {name} has no values. Give it some, or leave it out.")
    objects = [c.shown for c in choices if _is_object(name, c.settings.get(name, ""))]
    return [  # Two of a user's objects may have one name.
        choice._replace(shown=f"{choice.shown}-{number}")
        if objects.count(choice.shown) > 1
        else choice
        for number, choice in enumerate(choices, 1)
    ]


def _choice(name: str, value: Any) -> Choice:
    if name.startswith(_ARGUMENT):
        ((key, value),) = parse({"env_args": {name.removeprefix(_ARGUMENT): value}})["env_args"]
        return Choice(arguments.encode(((key, value),))[key], {"env_args": {key: value}})
    if _is_object(name, value):
        return Choice(labels.text(value), {name: value})
    parsed = parse({name: value})[name]
    shown = arguments.encode(parsed) if name == "env_args" else parsed
    return Choice(list(shown) if isinstance(shown, tuple) else shown, {name: parsed})


def _is_object(name: str, value: Any) -> bool:
    takes_objects = name in ("env", "init_from", "dataset", *vars(Parts()))
    return takes_objects and not isinstance(value, str)


def _combined(layers: list[Settings]) -> Settings:
    """One layer, as one call of `train` would have it."""
    given = [parse({"env_args": x["env_args"]})["env_args"] for x in layers if "env_args" in x]
    combined = {name: value for layer in layers for name, value in layer.items()}
    return combined | ({"env_args": dict(itertools.chain(*given))} if given else {})
