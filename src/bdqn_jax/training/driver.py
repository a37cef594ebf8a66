"""The driver: advances all seeds a chunk at a time, and between chunks evaluates, logs and saves."""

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
from bdqn_jax.sharding import devices, hosts
from bdqn_jax.sharding.placement import Placement
from bdqn_jax.training import memory, signals
from bdqn_jax.training.archive import Archive, episode_metrics
from bdqn_jax.training.fleet import Fleet, Outcome
from bdqn_jax.training.history import History
from bdqn_jax.training.hooks import Hooks, Report, Snapshot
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
    """Stepping, learning and logging: all but start-up, evaluation and checkpoints."""


class Driver:
    """Runs one sitting of a run, from its start or its last checkpoint."""

    def __init__(
        self, source: Source, parts: Parts, hooks: Hooks, archive: Archive | None, progress: Progress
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
        self._evaluator = Evaluator(source, loop.agent.learner)
        self._probe = jax.jit(self._run_probe)
        self._pace, self._saved_tick, self._finished = 1, -1, False

    def run(self) -> None:
        """Train to the end, or to a signal."""
        config = self.config
        self.progress.say(
            f"{config.env} ({config.backend}): {config.algorithm}, preset {config.preset or 'none'}, "
            f"{config.num_seeds} seed(s), {self.fleet.loop.placement.describe()}"
        )
        with contextlib.closing(self.fleet), self.progress.showing(), signals.deferred() as caught:
            self._start()
            while not self._over and self.signal is None:
                self._chunk(caught)
                if self.schedule.is_multiple(self.clock.tick, config.checkpoint_every):
                    self._checkpoint()
                    self._publish()
            self._checkpoint()
            # After the checkpoint, so that an extended run's logs equal those of a longer one.
            if self.signal is None and config.eval_every and self._live and not self._on_evaluation:
                self._take_stock([Report(h.seed, h.step, {}, h.episodes[:0]) for h in self._live])
            self._finished = self.signal is None
            self._publish()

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
    def _on_evaluation(self) -> bool:
        return self.schedule.is_multiple(self.clock.tick, self.config.eval_every)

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

    def _chunk(self, caught: list[int]) -> None:
        """Advance to the next event, or for about `CHUNK_SECONDS`."""
        config, schedule, clock = self.config, self.schedule, self.clock
        began, live = time.monotonic(), self._live
        warm = config.learning_starts // config.num_envs
        end = min(
            clock.tick + min(self._pace, self.fleet.loop.max_ticks),
            schedule.last_tick,
            schedule.next_multiple(clock.tick, config.eval_every),
            schedule.next_multiple(clock.tick, config.checkpoint_every),
            warm if clock.tick < warm else schedule.last_tick,
        )
        ticks = end - clock.tick
        plan, seeds = schedule.plan(clock.tick, ticks), {history.seed for history in live}
        outcomes = self.fleet.advance(plan, seeds, end * config.num_envs)
        episodes = [history.add_steps(outcomes[history.seed].trace) for history in live]
        seconds = time.monotonic() - began
        clock.tick, clock.training_seconds = end, clock.training_seconds + seconds

        speed = ticks * config.num_envs * len(live) / seconds
        reports = [
            Report(h.seed, h.step, self._metrics(outcomes[h.seed], rows, speed), rows)
            for h, rows in zip(live, episodes, strict=True)
        ]
        if self._on_evaluation:
            self._take_stock(reports)
        else:
            self._announce(reports, [], [])
        scores = [h.recent_return for h in self.seeds if h.recent_return is not None]
        score = float(np.mean(scores)) if scores else None
        self.progress.update(end * config.num_envs, config.total_timesteps, speed, len(live), score)

        # Ticks cost far more once learning starts, so the pace is found anew there.
        pace = 1 if end == warm else max(1, min(8 * self._pace, int(CHUNK_SECONDS * ticks / seconds)))
        paces, numbers = zip(*hosts.share((pace, caught[:1])), strict=True)
        self._pace, self.signal = min(paces), next((n for each in numbers for n in each), None)

    def _metrics(self, outcome: Outcome, episodes: np.ndarray, speed: float) -> dict[str, float]:
        metrics = episode_metrics(episodes)
        metrics |= {"charts/SPS": speed, "charts/epsilon": float(self.schedule.epsilon(self.clock.tick))}
        if self.schedule.updates_by(self.clock.tick):
            metrics["losses/td_loss"] = outcome.loss
            metrics["losses/q_values"] = float(outcome.q_taken.mean())
            metrics["ensemble/disagreement"] = float(outcome.q_taken.std(axis=1).mean())
        return metrics

    def _take_stock(self, reports: list[Report]) -> None:
        """Evaluate and probe each live seed, announce the results, and see which seeds stop."""
        live = self._live
        self._copy_policies()
        with hosts.together():
            mine = live[hosts.index() :: hosts.count()]
            own = dict(zip((h.seed for h in mine), self.fleet.map(self._examine, mine), strict=True))
        findings = {seed: found for each in hosts.share(own) for seed, found in each.items()}
        evaluations, probes = [], []
        for history, report in zip(live, reports, strict=True):
            scores, value = findings[history.seed]
            evaluations.append(history.add_evaluation(scores))
            if scores:
                report.metrics["eval/episodic_return"] = float(evaluations[-1]["return"][0])
            if self.hooks.probe:
                probes.append(history.add_probe(value))
        self._announce(reports, evaluations, probes)
        with hosts.together():
            stops = [self._stops(history) for history in live]
        for history, stop in zip(live, hosts.share(stops)[0], strict=True):
            history.stopped = stop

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

    def _announce(self, reports: list[Report], evaluations: list[Any], probes: list[Any]) -> None:
        with hosts.together():
            if self.archive and hosts.is_first():
                self.archive.log(reports, evaluations, probes)
            if self.hooks.callback and hosts.is_first():
                for report in reports:
                    self.hooks.callback(report)

    def _copy_policies(self) -> None:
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
