"""A run in progress: its seeds' histories and its clock."""

import dataclasses
import functools
import importlib.metadata
import platform
from typing import Any, NamedTuple

import numpy as np

from bdqn_jax.loops.base import State
from bdqn_jax.loops.schedule import Schedule
from bdqn_jax.parallel import devices
from bdqn_jax.policy import Policy
from bdqn_jax.runs.logs import Rows
from bdqn_jax.storing import Checkpoint, Contents
from bdqn_jax.training.history import History
from bdqn_jax.training.plans import Plan

PACKAGES = ("bdqn-jax", "jax", "jaxlib", "flax", "optax", "rlax", "envpool", "gymnasium", "numpy")
TIMELINE_POINTS = 100


@dataclasses.dataclass
class Clock:
    """A run's time, from its very start. Runs that train together share the seconds out."""

    wall_seconds: float = 0.0
    compile_seconds: float = 0.0
    training_seconds: float = 0.0
    """Stepping and learning, without start-up, evaluation, logs or checkpoints."""
    timeline: list[list[float]] = dataclasses.field(default_factory=list)
    """Pairs of a step and the training seconds up to it."""


class Restored(NamedTuple):
    """What a checkpoint gives back."""

    states: list[State]
    records: list[dict[str, Any]]
    summary: dict[str, Any]
    rows: Rows
    policies: dict[int, dict[str, Policy]]
    visits: dict[int, np.ndarray]


class ActiveRun:
    """Its seeds have consecutive slots among all that train together."""

    def __init__(self, plan: Plan, first_slot: int, placement: str) -> None:
        self.plan, self.config, self._placement = plan, plan.recipe.config, placement
        self.schedule, self.tick, self.clock = Schedule(self.config), 0, Clock()
        self.slots = range(first_slot, first_slot + self.config.num_seeds)
        self.histories = [
            History(seed, plan.recipe, plan.env.jax_env, slot)
            for seed, slot in zip(self.config.seeds, self.slots, strict=True)
        ]
        self.failure = ""
        """Why the run could not go on."""

    @property
    def live(self) -> list[History]:
        """The seeds that still train."""
        return [history for history in self.histories if not history.stopped]

    @property
    def is_over(self) -> bool:
        """Whether no step is left to take."""
        return self.tick >= self.schedule.last_tick or not self.live

    @property
    def due(self) -> list[History]:
        """The seeds that are yet to have an evaluation which belongs to this tick."""
        period = self.config.eval_every
        belongs = self.schedule.is_multiple(self.tick, period) or (self.is_over and period)
        return [h for h in self.live if belongs and h.evaluated_at < h.step]

    def advance(self, tick: int, seconds: float) -> None:
        """Note that training has reached `tick`, after so many more seconds."""
        self.tick, clock = tick, self.clock
        clock.training_seconds += seconds
        step, noted = tick * self.config.num_envs, clock.timeline[-1][0] if clock.timeline else 0
        if step >= noted + self.config.total_timesteps / TIMELINE_POINTS:
            clock.timeline.append([step, clock.training_seconds])

    def restore(self, saved: Restored) -> None:
        """Go on from a checkpoint."""
        summary: dict[str, Any] = {"timeline": []} | saved.summary
        self.tick = summary["steps"] // self.config.num_envs
        self.clock = Clock(**{name: summary[name] for name in vars(self.clock)})
        self.clock.timeline = list(self.clock.timeline)
        for history, record in zip(self.histories, saved.records, strict=True):
            history.restore(record, saved.rows)
            history.policies = dict(saved.policies[history.seed])
            if history.seed in saved.visits:
                history.visits = saved.visits[history.seed].copy()

    def records(self) -> list[dict[str, Any]]:
        """What a checkpoint holds of each seed's history."""
        return [history.record() for history in self.histories]

    def contents(self, checkpoint: Checkpoint | None) -> Contents:
        """What there is to store."""
        policies = {history.seed: history.policies for history in self.histories}
        visits = {h.seed: h.visits for h in self.histories if h.visits is not None}
        return Contents(self.plan.recipe, policies, visits, checkpoint)

    def rows(self) -> Rows:
        """The logs so far."""
        return Rows.merged(
            [Rows({k: v.rows for k, v in h.tables.items()}, h.probes) for h in self.histories]
        )

    def summary(self) -> dict[str, Any]:
        """The contents of summary.json."""
        steps = sum(history.step for history in self.histories)
        return {
            "finished": self.is_over and not self.due and not self.failure,
            "failure": self.failure or None,
            "steps": self.tick * self.config.num_envs,
            "updates": self.schedule.updates_by(self.tick),
            **dataclasses.asdict(self.clock),
            "steps_per_second": steps / self.clock.training_seconds if steps else 0.0,
            "seeds": [history.summary() for history in self.histories],
            "origin": self.plan.recipe.origin,
            "versions": versions(),
            "devices": devices.describe(),
            "placement": self._placement,
        }


@functools.cache
def versions() -> dict[str, str]:
    """Of Python, and of the packages that a result depends on."""
    installed = (name for name in PACKAGES if any(importlib.metadata.distributions(name=name)))
    packages = {name: importlib.metadata.version(name) for name in installed}
    return {"python": platform.python_version()} | packages
