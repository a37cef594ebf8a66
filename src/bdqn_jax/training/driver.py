"""Advances all seeds a chunk at a time, and between chunks evaluates, logs and saves."""

import contextlib
import dataclasses
import importlib.metadata
import platform
import time
from typing import Any

import jax
import numpy as np

from bdqn_jax.envs.registry import Source
from bdqn_jax.evaluation import Evaluator
from bdqn_jax.loops.compiled import CompiledLoop
from bdqn_jax.loops.host import HostLoop
from bdqn_jax.loops.schedule import Schedule
from bdqn_jax.policy import Policy
from bdqn_jax.runs import tables
from bdqn_jax.sharding import devices, hosts
from bdqn_jax.sharding.placement import Placement
from bdqn_jax.training import memory, signals
from bdqn_jax.training.archive import Archive
from bdqn_jax.training.fleet import Fleet, Outcome
from bdqn_jax.training.history import History
from bdqn_jax.training.hooks import Hooks, Report, Snapshot, episode_metrics
from bdqn_jax.training.progress import Progress
from bdqn_jax.types import Parts

CHUNK_SECONDS = 1.0
PACKAGES = ("bdqn-jax", "jax", "jaxlib", "flax", "optax", "rlax", "envpool", "gymnasium", "numpy")


@dataclasses.dataclass
class Clock:
    """A run's time, over all of its sittings."""

    tick: int = 0
    wall_seconds: float = 0.0
    compile_seconds: float = 0.0
    training_seconds: float = 0.0
    """Stepping and learning, without start-up, evaluation, logs or checkpoints."""
    evaluation_due: bool = False
    """Whether an evaluation belongs to this tick, and has not been completed."""


class Driver:
    """Runs one sitting of a run, from its start or its last checkpoint."""

    def __init__(
        self,
        source: Source,
        parts: Parts,
        hooks: Hooks,
        archive: Archive | None,
        progress: Progress,
    ) -> None:
        self._started = time.monotonic()
        self.config, self.hooks, self.archive = source.config, hooks, archive
        self.progress, self.schedule, self.clock = progress, Schedule(source.config), Clock()
        saved = archive.saved_placement() if archive else None
        placement = saved.checked() if saved else Placement.choose(self.config)
        loop = (CompiledLoop if source.pure else HostLoop)(source, parts, placement)
        with hosts.together():
            memory.require(loop, {})
            self.fleet = Fleet(loop)
            if archive:
                archive.require_space(self.fleet)
        self.seeds = [History(seed, source) for seed in self.config.seeds]
        self.signal: int | None = None
        """The signal that ended the sitting early."""
        self._caught: list[int] = []
        self._evaluator = Evaluator(source, loop.agent.learner, self._caught)
        self._probe = jax.jit(self._run_probe)
        self._pace, self._finished = 1, False
        self._saved_tick = self._copied_tick = -1
        self._learning_seconds = 0.0

    def run(self) -> None:
        """Train to the end, or to a signal."""
        config = self.config
        self.progress.say(
            f"{config.env} ({config.backend}): {config.algorithm}, preset {config.preset}, "
            f"{config.num_seeds} seed(s), {self.fleet.loop.placement.describe()}"
        )
        if not self.schedule.updates_by(self.schedule.last_tick):
            self.progress.say(
                f"It ends before any update: learning_starts is {config.learning_starts:,}."
            )
        with (
            contextlib.closing(self.fleet),
            self.progress.showing(),
            signals.deferred(self._caught),
        ):
            self._start()
            if self.clock.evaluation_due:
                self._announce({history.seed: {} for history in self._live})
            while not (self._over or self._paused):
                self._chunk()
                if not self._over and self._reaches(config.checkpoint_every):
                    self._checkpoint()
                    self._publish()
                    self._share_signal()
            self._checkpoint()
            # After the checkpoint, so that an extended run's logs equal those of a longer one.
            if (
                self._over
                and self._live
                and config.eval_every
                and not self._reaches(config.eval_every)
            ):
                self.clock.evaluation_due = True
                self._announce({history.seed: {} for history in self._live})
            self._finished = self._over and not self.clock.evaluation_due
            self._publish()
            self._share_signal()

    def summary(self) -> dict[str, Any]:
        """The contents of summary.json."""
        clock, steps = self._clock_now(), sum(history.step for history in self.seeds)
        seeds = [
            {
                "seed": history.seed,
                "steps": history.step,
                "episodes": len(history.episodes),
                "recent_return": history.recent_return,
                "eval_return": float(history.votes["return"][-1]) if len(history.votes) else None,
                "solved_at": history.solved_at,
                "tally": history.tally,
            }
            for history in self.seeds
        ]
        return {
            "finished": self._finished,
            "steps": clock.tick * self.config.num_envs,
            "updates": self.schedule.updates_by(clock.tick),
            "wall_seconds": clock.wall_seconds,
            "compile_seconds": clock.compile_seconds,
            "training_seconds": clock.training_seconds,
            "steps_per_second": steps / clock.training_seconds if steps else 0.0,
            "seeds": seeds,
            "versions": {"python": platform.python_version()}
            | {name: importlib.metadata.version(name) for name in PACKAGES if _installed(name)},
            "devices": devices.describe(),
            "placement": self.fleet.loop.placement.describe(),
        }

    @property
    def _live(self) -> list[History]:
        return [history for history in self.seeds if not history.stopped]

    @property
    def _over(self) -> bool:
        return self.clock.tick >= self.schedule.last_tick or not self._live

    @property
    def _paused(self) -> bool:
        return self.signal is not None or 0 < self.config.time_limit <= self._learning_seconds

    def _share_signal(self) -> None:
        self.signal = next((n for caught in hosts.share(self._caught[:1]) for n in caught), None)

    def _reaches(self, period: int) -> bool:
        return self.schedule.is_multiple(self.clock.tick, period)

    def _start(self) -> None:
        restored = self.archive.restore(self.fleet, self.seeds) if self.archive else None
        if restored:
            self.clock = Clock(**restored[1])
            self._saved_tick = self.clock.tick
            self.progress.say(f"Resuming from step {self.clock.tick * self.config.num_envs:,}.")
        began = time.monotonic()
        self.fleet.loop.compile(fresh=not restored)
        self.clock.compile_seconds += time.monotonic() - began
        with hosts.together():
            if not restored:
                memory.require(self.fleet.loop, self.fleet.loop.programs, self.fleet.threads)
        self.fleet.start(self.clock.tick, restored[0] if restored else None)
        if self.archive:
            self.archive.begin(self.fleet, self.summary())

    def _chunk(self) -> None:
        """Advance to the next event, or for about `CHUNK_SECONDS`."""
        config, schedule, clock = self.config, self.schedule, self.clock
        began, live = time.monotonic(), self._live
        warm = config.learning_starts // config.num_envs
        periods = config.eval_every, config.checkpoint_every, config.log_every
        end = min(
            clock.tick + min(self._pace, self.fleet.loop.max_ticks),
            warm if clock.tick < warm < schedule.last_tick else schedule.last_tick,
            *(schedule.next_multiple(clock.tick, period) for period in periods),
        )
        ticks, step = end - clock.tick, end * config.num_envs
        outcomes = self.fleet.advance(
            schedule.plan(clock.tick, ticks), {h.seed for h in live}, step
        )
        clock.tick = end
        for history in live:
            history.add_steps(outcomes[history.seed].trace)
            history.tally = outcomes[history.seed].tally
            if self._reaches(config.log_every) and schedule.updates_by(end):
                history.add_values(outcomes[history.seed].q_taken)
        seconds = time.monotonic() - began
        clock.training_seconds += seconds

        speed = ticks * config.num_envs * len(live) / seconds
        metrics = {seed: self._metrics(outcome, speed) for seed, outcome in outcomes.items()}
        clock.evaluation_due = self._reaches(config.eval_every)
        self._announce(metrics)
        scores = [h.recent_return for h in self.seeds if h.recent_return is not None]
        score = float(np.mean(scores)) if scores else None
        self.progress.update(step, config.total_timesteps, speed, len(live), score)

        # The processes' clocks differ, and their plans must not.
        seconds = max(hosts.share(seconds))
        self._learning_seconds += seconds * (end > warm)
        # Ticks cost far more once learning starts, so the pace is found anew there.
        fitting = int(CHUNK_SECONDS * ticks / seconds)
        self._pace = 1 if end == warm else max(1, min(8 * max(ticks, self._pace // 8), fitting))

    def _metrics(self, outcome: Outcome, speed: float) -> dict[str, float]:
        epsilon = float(self.schedule.epsilon(self.clock.tick))
        metrics = {"charts/SPS": speed, "charts/epsilon": epsilon}
        if self.schedule.updates_by(self.clock.tick):
            metrics["losses/td_loss"] = outcome.loss
            metrics["losses/q_values"] = float(outcome.q_taken.mean())
            metrics["ensemble/disagreement"] = float(outcome.q_taken.std(axis=1).mean())
        return metrics

    def _announce(self, metrics: dict[int, dict[str, float]]) -> None:
        """Log what is new and tell the callback. With an evaluation, see which seeds stop."""
        live = self._live
        findings = self._examine_all() if self.clock.evaluation_due else {}
        self._share_signal()
        if self.signal is not None:
            findings = {}  # A signal may have cut the evaluation short. Resuming repeats it.
        self.clock.evaluation_due &= not findings
        probes = []
        for history in live if findings else ():
            scores, value = findings[history.seed]
            if scores:
                metrics[history.seed]["eval/episodic_return"] = history.add_evaluation(scores)
            if self.hooks.probe:
                probes.append(history.add_probe(value))
        new = {name: [h.tables[name].take_new() for h in live] for name in tables.DTYPES}
        reports = [
            Report(h.seed, h.step, episode_metrics(episodes) | metrics[h.seed], episodes)
            for h, episodes in zip(live, new["episodes"], strict=True)
        ]
        with hosts.together():
            if self.archive and hosts.is_first():
                self.archive.log(reports, {k: tables.merged(v) for k, v in new.items()}, probes)
            if self.hooks.callback and hosts.is_first():
                for report in reports:
                    self.hooks.callback(report)
            stops = [bool(findings) and self._stops(history) for history in live]
        for history, stop in zip(live, hosts.share(stops)[0], strict=True):
            history.stopped = stop
        self._share_signal()

    def _examine_all(self) -> dict[int, tuple[Any, Any]]:
        """Each live seed's scores and probe value. The processes share out the work."""
        self._copy_policies()
        with hosts.together():
            mine = self._live[hosts.index() :: hosts.count()]
            found = self.fleet.map(self._examine, mine)
        own = {history.seed: each for history, each in zip(mine, found, strict=True)}
        return {seed: each for theirs in hosts.share(own) for seed, each in theirs.items()}

    def _examine(self, history: History) -> tuple[Any, Any]:
        policy: Policy = history.policies["last"]
        scores, value = {}, None
        if self.config.eval_episodes:
            scores = self._evaluator.play(policy, history.seed, history.step)
        if self.hooks.probe:
            value = self._probe(policy.weights, policy.layout)
            value = jax.tree.map(lambda array: np.asarray(array).tolist(), value)
        return scores, value

    def _run_probe(self, weights: Any, leaves: list[Any]) -> Any:
        assert self.hooks.probe is not None
        loop = self.fleet.loop
        layout = jax.tree.unflatten(jax.tree.structure(loop.shapes.layout), leaves)
        return self.hooks.probe(Snapshot(loop.agent.learner, weights, layout))

    def _stops(self, history: History) -> bool:
        solved = self.config.stop_when_solved and history.solved_at is not None
        return solved or bool(self.hooks.stop and self.hooks.stop(history))

    def _copy_policies(self) -> None:
        if self._copied_tick == self.clock.tick:
            return
        self._copied_tick = self.clock.tick
        for seed, policy in self.fleet.policies({history.seed for history in self._live}).items():
            self.seeds[seed - self.config.seed].policies["last"] = policy

    def _checkpoint(self) -> None:
        if self._saved_tick != self.clock.tick:
            self._saved_tick = self.clock.tick
            self._copy_policies()
            if self.archive and self.config.checkpoint_every:
                self.archive.checkpoint(self.fleet, self.seeds, vars(self._clock_now()))

    def _publish(self) -> None:
        if self.archive:
            self.archive.publish(self.seeds, self.summary())

    def _clock_now(self) -> Clock:
        wall_seconds = self.clock.wall_seconds + time.monotonic() - self._started
        return dataclasses.replace(self.clock, wall_seconds=wall_seconds)


def _installed(name: str) -> bool:
    return any(importlib.metadata.distributions(name=name))
