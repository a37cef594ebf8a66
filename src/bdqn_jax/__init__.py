"""Bootstrapped DQN in JAX. Names are imported when first used, so that `bdqn --help` is quick."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bdqn_jax import exploration, losses, masks
    from bdqn_jax.api import Run, compare, evaluate, load_run, plot, resume, train
    from bdqn_jax.benchmarks.measure import bench
    from bdqn_jax.config import Config
    from bdqn_jax.envs.pure import JaxEnv
    from bdqn_jax.errors import BdqnError, InterruptedRunError
    from bdqn_jax.policy import Policy, load_policy, make_learner
    from bdqn_jax.reports.statistics import interval
    from bdqn_jax.sharding.hosts import connect
    from bdqn_jax.types import Batch

__all__ = [
    "Batch",
    "BdqnError",
    "Config",
    "InterruptedRunError",
    "JaxEnv",
    "Policy",
    "Run",
    "bench",
    "compare",
    "connect",
    "evaluate",
    "exploration",
    "interval",
    "load_policy",
    "load_run",
    "losses",
    "make_learner",
    "masks",
    "plot",
    "resume",
    "train",
]

_HOMES = {
    "Batch": "types",
    "BdqnError": "errors",
    "Config": "config",
    "InterruptedRunError": "errors",
    "JaxEnv": "envs.pure",
    "Policy": "policy",
    "bench": "benchmarks.measure",
    "connect": "sharding.hosts",
    "interval": "reports.statistics",
    "load_policy": "policy",
    "make_learner": "policy",
}


def __getattr__(name: str) -> Any:
    if name in ("exploration", "losses", "masks"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
