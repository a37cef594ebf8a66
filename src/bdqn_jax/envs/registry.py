"""From what a user names or passes to an environment of which copies can be made."""

import copy
import dataclasses
import re
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp

from bdqn_jax.envs import protocols
from bdqn_jax.envs.chain import Chain
from bdqn_jax.envs.deep_sea import DeepSea
from bdqn_jax.envs.envpool import Envpool
from bdqn_jax.envs.gymnasium import Gymnasium, require_single
from bdqn_jax.envs.gymnax import Gymnax
from bdqn_jax.envs.host import HostEnvs
from bdqn_jax.envs.jax_env import JaxEnv, Task
from bdqn_jax.envs.swingup import CartpoleSwingup
from bdqn_jax.errors import BdqnError, blamed, suggestion
from bdqn_jax.settings.definitions import Config

Env = str | JaxEnv | Callable[..., gymnasium.Env[Any, Any] | JaxEnv]
"""An id, a pure JAX environment, or a function or class that makes an environment."""

TASKS: dict[str, type[Task]] = {
    "Chain": Chain,
    "DeepSea": DeepSea,
    "CartpoleSwingup": CartpoleSwingup,
}


@dataclasses.dataclass(frozen=True)
class Environment:
    """An environment that has been found. A compiled one is a `jax_env`; others are opened."""

    name: str
    backend: str
    jax_env: JaxEnv | None = None
    make: Callable[..., Any] | None = None
    replaces_time_limit: bool = True

    def layout(self, key: Any) -> Any:
        """What stays fixed through a seed's run of a compiled environment."""
        return jax.tree.map(jnp.asarray, self.jax_env.layout(key)) if self.jax_env else None

    def open(
        self, config: Config, count: int, entropy: list[int], render: bool = False
    ) -> HostEnvs:
        """Copies of a host environment. Each gets arguments of its own, which it may change."""
        config = dataclasses.replace(config, env=self.name)
        if self.backend == "envpool":
            return Envpool(config, count, entropy, render, self.replaces_time_limit)

        def make() -> Any:
            arguments: Any = copy.deepcopy(dict(config.env_args))
            if self.make:
                return self.make(**arguments)
            if config.max_episode_steps:
                arguments["max_episode_steps"] = config.max_episode_steps
            return gymnasium.make(
                self.name, **arguments | ({"render_mode": "rgb_array"} if render else {})
            )

        return Gymnasium(make, config, count, entropy, self.replaces_time_limit)


def find(env: Env, config: Config, replaces_time_limit: bool = True) -> Environment:
    """The environment, under the `backend`, `env_args` and `max_episode_steps` of `config`."""
    arguments = copy.deepcopy(dict(config.env_args))
    if isinstance(env, JaxEnv):
        if arguments:
            raise BdqnError("env_args cannot reach an instance. Pass its class, or leave them out.")
        return Environment(type(env).__name__, "jax", env)
    if callable(env):
        with blamed(getattr(env, "__name__", "function")):
            made = env(**arguments)
            if isinstance(made, JaxEnv):
                return Environment(type(made).__name__, "jax", made)
            require_single(made).close()
        name = made.spec.id if made.spec else type(made.unwrapped).__name__
        return Environment(name, "gymnasium", None, env, replaces_time_limit)
    if not isinstance(env, str):
        require_single(env)
        raise BdqnError(
            f"{env!r} cannot be copied for each seed and for evaluation. Pass its class, "
            "or a function that makes the environment: lambda: MyEnv()."
        )
    backend = _backend(env, config.backend)
    if backend == "gymnax":
        replaced = config.max_episode_steps and replaces_time_limit
        return Environment(env, backend, Gymnax(env, arguments, time_limit=not replaced))
    task = _task(env, arguments) if backend == "builtin" else None
    return Environment(env, backend, task, None, replaces_time_limit)


def envpool_ids(near: str = "") -> list[str]:
    """Every task of envpool's."""
    import envpool

    return envpool.list_all_envs()


def _builtin_ids(near: str) -> list[str]:
    size = re.search(r"\d+$", near)
    return [f"{task}-{size[0] if size else 10}" for task in TASKS]


def _gymnasium_ids(near: str) -> list[str]:
    return [*gymnasium.registry, *([near] if ":" in near else [])]


_CATALOGUES = {"builtin": _builtin_ids, "envpool": envpool_ids, "gymnasium": _gymnasium_ids}


def _backend(name: str, asked: str) -> str:
    if asked == "gymnax" or (asked == "auto" and name.endswith("-MinAtar")):
        return "gymnax"
    known: list[str] = []
    for candidate, list_ids in _CATALOGUES.items():
        if asked in ("auto", candidate):
            known += list_ids(name)
            if name in known:
                return candidate
    where = "" if asked == "auto" else f" in the {asked} backend"
    advice = (
        (name not in envpool_ids() and protocols.atari_pointer(name, envpool_ids()))
        or suggestion(name, known)
        or " Use Chain-N, DeepSea-N, an envpool id, or a gymnasium id such as module:Id."
    )
    raise BdqnError(f"There is no environment {name!r}{where}.{advice}")


def _task(name: str, arguments: dict[str, Any]) -> Task:
    kind, _, size = name.rpartition("-")
    if int(size) not in (sizes := TASKS[kind].SIZES):
        raise BdqnError(f"There is no {name}. Choose a number from {sizes[0]} to {sizes[-1]}.")
    fields = {field.name: field.type for field in dataclasses.fields(TASKS[kind])[1:]}
    for argument, value in arguments.items():
        if argument not in fields:
            raise BdqnError(f"{name} has no argument {argument!r}. It takes {', '.join(fields)}.")
        expected: Any = fields[argument]
        if not isinstance(value, expected):
            wanted = getattr(expected, "__name__", expected)
            raise BdqnError(f"{name}'s {argument} must be of type {wanted}; got {value!r}.")
    return TASKS[kind](int(size), **arguments)
