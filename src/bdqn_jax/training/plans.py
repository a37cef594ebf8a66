"""From the arguments of `train` or `resume` to all that a run is to be."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from bdqn_jax.envs import survey
from bdqn_jax.envs.jax_env import Task
from bdqn_jax.envs.registry import Env, Environment
from bdqn_jax.errors import BdqnError, NoEffectError
from bdqn_jax.runs import directory
from bdqn_jax.runs import settings as settings_files
from bdqn_jax.runs.files import PathLike
from bdqn_jax.settings import resolution
from bdqn_jax.settings.definitions import Config
from bdqn_jax.settings.parsing import parse
from bdqn_jax.settings.presets import Settings
from bdqn_jax.settings.recipe import Parts, Recipe, require_objects
from bdqn_jax.training.hooks import Hooks
from bdqn_jax.training.warm_start import IN_MEMORY, WarmStart

Base = PathLike | Config | Mapping[str, Any] | None
"""Settings to build on: a TOML file, a run's config, or a dictionary."""

_SOURCES = ("init_from", "dataset")


class Plan(NamedTuple):
    """A run before it trains."""

    env: Environment
    recipe: Recipe
    parts: Parts
    start: WarmStart
    objects: dict[str, Any]
    """The Python objects that it takes to resume it, by their keywords."""


def base_layers(base: Base) -> list[Settings]:
    """The parsed settings that a `config` argument gives."""
    if isinstance(base, Config):
        is_resolved, blank = base.log_every and base.epsilon_steps, vars(Config())
        base = {k: v for k, v in vars(base).items() if is_resolved or v != blank[k]}
    if isinstance(base, Mapping):
        return [parse(base)]
    if not isinstance(base, str | os.PathLike | None):
        raise BdqnError(f"config takes a TOML file, a run's config or a dictionary; got {base!r}.")
    return [] if base is None else [settings_files.read(base)]


class Request:
    """One call's environment, settings and Python objects."""

    def __init__(
        self, env: Env | None, keywords: Settings, hooks: Hooks, cache: survey.Cache | None = None
    ) -> None:
        self._env, self._hooks, self._cache = env, hooks, {} if cache is None else cache
        self._parts, plain = Parts.split(keywords)
        self._sources = {k: plain.pop(k) for k in _SOURCES if k in plain}
        plain |= {k: _recorded(v) for k, v in self._sources.items() if v is not None}
        self.layer = parse(plain)
        self.ignored: dict[str, NoEffectError] = {}
        """The given settings that `new` has left out."""

    def new(self, base: list[Settings], is_lenient: bool = False) -> Plan:
        """A new run. If `is_lenient`, a setting that would have no effect is left out."""
        layers = [*base, self.layer]
        given = resolution.merged(layers)
        start = self._start(given)
        if given.get("init_from"):
            env, parts = start.objects(self._env, given, self._parts)
            self._env, self._parts = env, parts
            layers.insert(0, start.settings(given, has_env=env is not None))
        for layer in layers:
            require_objects(layer.get("python_objects", ()), self._names)
        layers.append({"python_objects": self._names})
        while True:
            try:
                found, recipe = self._surveyed(layers, start)
                break
            except NoEffectError as error:
                if error.setting in given:  # Any other is inherited.
                    if not is_lenient:
                        raise
                    self.ignored[error.setting] = error
                layers = [{k: v for k, v in x.items() if k != error.setting} for x in layers]
        config = recipe.config
        if (self._hooks.names or config.stop_when_solved) and not config.eval_every:
            raise BdqnError("Probes and stop rules run at each evaluation. Set eval_every above 0.")
        if config.stop_when_solved and not isinstance(found.jax_env, Task):
            raise BdqnError(
                f"{found.name} has no criterion for stop_when_solved. In Python, pass stop=."
            )
        return Plan(found, start.fitted(recipe), self._parts, start, self._objects)

    def stored(self, recipe: Recipe) -> Plan:
        """A stored run, whose Python objects must be the ones that are given."""
        require_objects(recipe.config.python_objects, self._names)
        if added := sorted({*self._names} - {*recipe.config.python_objects, "env"}):
            raise BdqnError(f"This run was started without your own {added[0]}. Leave it out.")
        found = survey.stored_run(self._env, recipe, self._cache)
        if found.name != recipe.config.env:
            raise BdqnError(f"This run trains on {recipe.config.env}, not {found.name}. Pass that.")
        return Plan(found, recipe, self._parts, self._start(vars(recipe.config)), self._objects)

    def repeated(self, asked: Recipe, stored: Recipe, where: Any) -> Plan:
        """The run that is stored `where`, which must be the one that is `asked` for again."""
        # What neither command names stays as it is stored, whatever its default is today.
        named = {x: getattr(asked.config, x) for x in sorted({*asked.given, *stored.given})}
        if changes := directory.differences(vars(stored.config), named, directory.INCIDENTAL):
            raise BdqnError(
                f"{where} was started with other settings: {changes}. Repeat those, or choose "
                "another run directory. To lengthen a run, use bdqn resume --total-timesteps."
            )
        return self.stored(stored.with_settings(**named))

    def lengthened(self, stored: Recipe, steps: int) -> Plan:
        """A stored run that has taken `steps`, with any `total_timesteps` that is given."""
        total = self.layer.get("total_timesteps", stored.config.total_timesteps)
        if total != stored.config.total_timesteps and total < steps:
            raise BdqnError(f"The run has taken {steps:,} steps already. Ask for more.")
        return self.stored(stored.with_settings(total_timesteps=total))

    @property
    def _objects(self) -> dict[str, Any]:
        own = {name: getattr(self._parts, name) for name in self._parts.names}
        own |= {name: getattr(self._hooks, name) for name in self._hooks.names}
        return own if isinstance(self._env, str | None) else own | {"env": self._env}

    @property
    def _names(self) -> tuple[str, ...]:
        return tuple(self._objects)

    def _start(self, settings: Settings) -> WarmStart:
        sources = [self._sources.get(name, settings.get(name, "")) for name in _SOURCES]
        network = self._parts.torso, self._parts.head
        key = tuple(x if isinstance(x, str) else id(x) for x in (*sources, *network))
        return self._cache.setdefault(key, WarmStart(sources[0], sources[1], *network))

    def _surveyed(self, layers: list[Settings], start: WarmStart) -> tuple[Environment, Recipe]:
        given = resolution.merged(layers)
        if self._env is None and given.get("dataset") and not given.get("env"):
            return survey.NOWHERE, survey.without_environment(start.spaces(), layers)
        return survey.new_run(self._env, layers, self._cache)


def _recorded(source: Any) -> str:
    """What the settings say of a policy, a run or a dataset."""
    path = source if isinstance(source, str | os.PathLike) else getattr(source, "path", None)
    return IN_MEMORY if path is None else os.fspath(path)


def with_origin(plan: Plan, label: str, **origin: Any) -> Plan:
    """The plan under another label, and with more said of its origin."""
    recipe = plan.recipe.with_settings(label=label)
    return plan._replace(recipe=dataclasses.replace(recipe, origin=recipe.origin | origin))
