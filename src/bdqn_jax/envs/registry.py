"""From what a user names or passes to an environment that a loop can run."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import jax

from bdqn_jax import presets, spaces
from bdqn_jax.config import Config, parse
from bdqn_jax.envs import host
from bdqn_jax.envs.chain import Chain
from bdqn_jax.envs.deep_sea import DeepSea
from bdqn_jax.envs.gymnax import Gymnax
from bdqn_jax.envs.pure import JaxEnv, Task
from bdqn_jax.envs.swingup import CartpoleSwingup
from bdqn_jax.errors import BdqnError, suggestion
from bdqn_jax.spaces import Space

Env = str | JaxEnv | Callable[[], gymnasium.Env[Any, Any]]
"""An id, a pure JAX environment, or a function that makes a gymnasium environment."""

TASKS: dict[str, type[Task]] = {
    "Chain": Chain,
    "DeepSea": DeepSea,
    "CartpoleSwingup": CartpoleSwingup,
}

# envpool arguments that the library sets itself, and the setting to use in their place.
_MANAGED = {
    "num_envs": "num_envs",
    "batch_size": "num_envs",
    "seed": "seed",
    "env_seed": "seed",
    "stack_num": "frame_stack",
    "noop_max": "noop_max",
    "reward_clip": "clip_rewards",
    "episodic_life": "terminal_on_life_loss",
    "zero_discount_on_life_loss": "terminal_on_life_loss",
    "full_action_space": "full_action_space",
    "repeat_action_probability": "sticky_actions",
}


@dataclasses.dataclass(frozen=True)
class Source:
    """An environment, found and described, of which any number of copies can be made."""

    config: Config
    space: Space
    actions: range
    pure: JaxEnv | None = None
    make: Callable[[], Any] | None = None

    def open(self, count: int, entropy: list[int], render: bool = False) -> host.HostEnvs:
        """Copies of a host environment."""
        return _open(self.config, self.make, count, entropy, render)


def find(env: Env, *layers: Mapping[str, Any]) -> Source:
    """Find the environment, and resolve the run's settings with the preset that suits it."""
    parsed = [parse(layer) for layer in layers]
    arguments = dict(presets.env_args(*parsed))
    name, backend = _identify(env, presets.last("backend", *parsed) or "auto")
    if arguments and not isinstance(env, str):
        raise BdqnError("env_args apply to an environment id. Pass them to your own constructor.")
    pure = env if isinstance(env, JaxEnv) else _pure(name, backend, tuple(arguments.items()))
    make = env if callable(env) and pure is None else None
    if backend == "envpool":
        _check_envpool_arguments(name, arguments)

    identity = {"env": name, "backend": backend}
    described: Any = pure
    if pure is None:
        described = _open(presets.resolve(*parsed, identity), make, 1, [0], render=False)
        described.close()
        identity["env"] = described.name if make else name
    actions = spaces.actions(described.action_space)
    space = spaces.observations(described.observation_space)
    named = {key: value for layer in parsed for key, value in layer.items()}
    suggested = pure.suggested(named) if isinstance(pure, Task) else _suggest(name, backend, space)
    config = presets.resolve(*parsed, identity, suggested=suggested)
    return Source(config, space, actions, pure, make)


def _suggest(name: str, backend: str, space: Space) -> dict[str, Any]:
    if backend == "envpool" and host.is_atari(name):
        return {"preset": "atari"}
    if name.endswith("-MinAtar"):
        return {"preset": "minatar"}
    if any(field.is_image for field in jax.tree.leaves(space)):
        return {"preset": "pixels"}
    if all(field.sizes for field in jax.tree.leaves(space)):
        return {"preset": "discrete"}
    if name.startswith(("MiniGrid-", "BabyAI-")):
        return {"preset": "classic", "byte_scale": 8.0}  # Their bytes are small codes, not pixels.
    return {"preset": "classic"}


def _identify(env: Env, backend: str) -> tuple[str, str]:
    """The environment's name and backend."""
    if isinstance(env, JaxEnv):
        return type(env).__name__, "jax"
    if callable(env):
        return "that your function makes", "gymnasium"  # Named once one has been made.
    if not isinstance(env, str):
        raise BdqnError(
            f"{env!r} cannot be copied for each seed and for evaluation. Pass an id, "
            "a bdqn_jax.JaxEnv, or a function that makes the environment: lambda: MyEnv()."
        )
    if backend == "gymnax" or (backend == "auto" and env.endswith("-MinAtar")):
        return env, "gymnax"
    known = []
    for candidate, list_ids in _CATALOGUES.items():
        if backend in ("auto", candidate):
            known += list_ids(env)
            if env in known:
                return env, candidate
    where = "" if backend == "auto" else f" in the {backend} backend"
    advice = " Use Chain-N, DeepSea-N, an envpool id, or a gymnasium id such as module:Id."
    raise BdqnError(f"There is no environment {env!r}{where}.{suggestion(env, known) or advice}")


def _builtin_ids(near: str) -> list[str]:
    size = re.search(r"\d+$", near)
    return [f"{task}-{size[0] if size else 10}" for task in TASKS]


def _envpool_ids(near: str) -> list[str]:
    import envpool

    return envpool.list_all_envs()


def _gymnasium_ids(near: str) -> list[str]:
    return [*gymnasium.registry, *([near] if ":" in near else [])]


_CATALOGUES = {"builtin": _builtin_ids, "envpool": _envpool_ids, "gymnasium": _gymnasium_ids}


def _pure(name: str, backend: str, arguments: tuple[tuple[str, Any], ...]) -> JaxEnv | None:
    if backend == "gymnax":
        return Gymnax(name, dict(arguments))
    if backend != "builtin":
        return None
    kind, _, size = name.rpartition("-")
    if int(size) not in (sizes := TASKS[kind].SIZES):
        raise BdqnError(f"There is no {name}. Choose a number from {sizes[0]} to {sizes[-1]}.")
    fields = {field.name: field.type for field in dataclasses.fields(TASKS[kind])[1:]}
    for argument, value in arguments:
        if argument not in fields:
            raise BdqnError(f"{name} has no argument {argument!r}. It takes {', '.join(fields)}.")
        expected: Any = fields[argument]
        if not isinstance(value, int | float if expected is float else expected):
            wanted = getattr(expected, "__name__", expected)
            raise BdqnError(f"{name}'s {argument} must be of type {wanted}; got {value!r}.")
    return TASKS[kind](int(size), **dict(arguments))


def _check_envpool_arguments(name: str, arguments: dict[str, Any]) -> None:
    import envpool

    with host.blamed(name):
        known = envpool.make_spec(name).config._fields
    for argument in arguments:
        if argument in _MANAGED:
            raise BdqnError(f"Do not pass {argument} to envpool: set {_MANAGED[argument]} instead.")
        if argument not in known:
            raise BdqnError(
                f"envpool's {name} has no argument {argument!r}.{suggestion(argument, known)} "
                "For gymnasium's version of the environment, add --backend gymnasium."
            )


def _open(
    config: Config, make: Callable[[], Any] | None, count: int, entropy: list[int], render: bool
) -> host.HostEnvs:
    if config.backend == "envpool":
        return host.Envpool(config, count, entropy, render)
    arguments: Any = dict(config.env_args) | ({"render_mode": "rgb_array"} if render else {})
    if config.max_episode_steps:
        arguments["max_episode_steps"] = config.max_episode_steps
    make = make or functools.partial(gymnasium.make, config.env, **arguments)
    return host.Gymnasium(make, config, count, entropy)
