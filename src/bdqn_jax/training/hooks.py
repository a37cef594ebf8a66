"""How a user's code watches a run, and ends it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bdqn_jax.core.values import QFunction, Weights
from bdqn_jax.spaces import observations
from bdqn_jax.training.history import History
from bdqn_jax.types import Tree


class Report(NamedTuple):
    """One seed's news, about once a second."""

    seed: int
    step: int
    metrics: dict[str, float]
    """Under TensorBoard's tags."""
    episodes: np.ndarray
    """The rows of episodes.csv since the last report."""
    label: str
    """The run's, which tells a sweep's cells apart."""


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """The agent as a probe sees it."""

    _q: QFunction
    weights: Weights
    layout: Tree
    states: dict[str, Tree]
    """Those of the "actor" (with an axis of environments), "bonus" and "objective"."""

    def q_values(self, obs: Tree) -> Any:
        """[B, K, A] for a batch of observations, priors included."""
        obs = observations.conform(self._q.network.encoder.space, obs)
        return self._q.in_rewards(self.weights, obs)


@dataclasses.dataclass(frozen=True)
class Hooks:
    """A user's functions. None of them can change what the agent does."""

    callback: Callable[[Report], Any] | None = None
    probe: Callable[[Snapshot], Tree] | None = None
    """Pure, and jitted: gives an array, or a dictionary of them, at each evaluation."""
    stop: Callable[[History], bool] | None = None
    """Asked after each evaluation, for each seed."""

    @property
    def names(self) -> tuple[str, ...]:
        """Those that shape what a run stores, and so must be passed again to resume it."""
        return tuple(name for name in ("probe", "stop") if getattr(self, name))
