"""Bootstrapped DQN in JAX. Names are imported when first used, so that `bdqn --help` is quick."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bdqn_jax.api import (
        compare,
        evaluate,
        load_run,
        load_sweep,
        plot,
        resolve_config,
        resume,
        sweep,
        train,
    )
    from bdqn_jax.benchmarks.measure import bench
    from bdqn_jax.core import actors, bonuses, exploration, losses, masks
    from bdqn_jax.core.actors import Actor
    from bdqn_jax.core.bonuses import Bonus
    from bdqn_jax.core.objectives import Objective
    from bdqn_jax.envs.jax_env import JaxEnv
    from bdqn_jax.errors import BdqnError, InterruptedRunError
    from bdqn_jax.parallel.hosts import connect
    from bdqn_jax.policy import Policy, load_policy
    from bdqn_jax.replay import samplers
    from bdqn_jax.replay.samplers import Sampler
    from bdqn_jax.reports.statistics import interval
    from bdqn_jax.results import Run
    from bdqn_jax.settings.definitions import Config
    from bdqn_jax.standalone import make_agent, make_learner
    from bdqn_jax.types import Batch, Transition

_HOMES = {
    "api": "compare evaluate load_run load_sweep plot resolve_config resume sweep train",
    "benchmarks.measure": "bench",
    "core": "actors bonuses exploration losses masks",
    "core.actors": "Actor",
    "core.bonuses": "Bonus",
    "core.objectives": "Objective",
    "envs.jax_env": "JaxEnv",
    "errors": "BdqnError InterruptedRunError",
    "parallel.hosts": "connect",
    "policy": "Policy load_policy",
    "replay": "samplers",
    "replay.samplers": "Sampler",
    "reports.statistics": "interval",
    "results": "Run",
    "settings.definitions": "Config",
    "standalone": "make_agent make_learner",
    "types": "Batch Transition",
}
__all__ = [
    "Actor", "Batch", "BdqnError", "Bonus", "Config", "InterruptedRunError", "JaxEnv", "Objective",
    "Policy", "Run", "Sampler", "Transition", "actors", "bench", "bonuses", "compare", "connect",
    "evaluate", "exploration", "interval", "load_policy", "load_run", "load_sweep", "losses",
    "make_agent", "make_learner", "masks", "plot", "resolve_config", "resume", "samplers", "sweep",
    "train",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            module = importlib.import_module(f"{__name__}.{home}")
            return getattr(module, name, None) or importlib.import_module(
                f"{module.__name__}.{name}"
            )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
