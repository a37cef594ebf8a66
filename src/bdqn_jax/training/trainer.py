"""Consumes a loop's chunks: records each, and evaluates, reports and saves when those are due."""

import contextlib
import dataclasses
import time
from typing import Any

import numpy as np

from bdqn_jax.envs.registry import Environment
from bdqn_jax.loops.compiled import CompiledLoop
from bdqn_jax.loops.host import HostLoop
from bdqn_jax.loops.seeds import Chunk, Seeds
from bdqn_jax.parallel import hosts
from bdqn_jax.parallel.placement import Placement
from bdqn_jax.runs.logs import Rows
from bdqn_jax.settings.recipe import Parts, Recipe
from bdqn_jax.training import memory, metrics
from bdqn_jax.training.archive import Archive, Restored
from bdqn_jax.training.evaluations import Evaluations
from bdqn_jax.training.history import History
from bdqn_jax.training.hooks import Hooks, Report
from bdqn_jax.training.progress import Progress
from bdqn_jax.training.signals import Signals


class Trainer:
    """Trains a run from its start or last checkpoint, to its end, a signal or its time limit."""

    def __init__(
        self,
        env: Environment,
        recipe: Recipe,
        parts: Parts,
        hooks: Hooks,
        archive: Archive | None,
        progress: Progress,
    ) -> None:
        self._started, self._clock = time.monotonic(), metrics.Clock()
        self._config, self._hooks = recipe.config, hooks
        self._archive, self._progress = archive, progress
        saved = archive.saved_placement() if archive else None
        placement = saved.checked() if saved else Placement.choose(recipe.config)
        loop = (CompiledLoop if env.jax_env else HostLoop)(env, recipe, parts, placement)
        hosts.on_each(lambda _: memory.require(loop, {}))
        self._seeds = Seeds(loop)
        if archive:
            archive.require_space(self._seeds)
        self.histories = [History(seed, recipe, env.jax_env) for seed in recipe.config.seeds]
        self._signals = Signals()
        self._evaluations = Evaluations(self._seeds, hooks, self._signals)

    def run(self) -> int | None:
        """Train, and give the signal that ended it early, if one did."""
        config, schedule = self._config, self._seeds.schedule
        self._progress.announce(config, self._seeds.loop.placement.describe())
        with contextlib.closing(self._seeds), self._progress.showing(), self._signals.deferred():
            self._start()
            if self._due:
                self._evaluate_and_report(None)
            learning_seconds, is_paused = 0.0, False
            for chunk in self._seeds.chunks(self._clock.tick, lambda: {h.seed for h in self._live}):
                self._record(chunk)
                self._evaluate_and_report(chunk)
                is_warm = chunk.tick * config.num_envs > config.learning_starts
                learning_seconds += chunk.seconds * is_warm
                is_paused = 0 < config.time_limit <= learning_seconds and not self._is_over
                if self._is_over or is_paused or self._signals.agreed():
                    break
                if schedule.is_multiple(chunk.tick, config.checkpoint_every):
                    self._save(checkpoint=True)
            self._save(checkpoint=bool(config.checkpoint_every) or is_paused)
            return self._signals.agreed()

    def summary(self) -> dict[str, Any]:
        """The run so far."""
        wall_seconds = self._clock.wall_seconds + time.monotonic() - self._started
        clock = dataclasses.replace(self._clock, wall_seconds=wall_seconds)
        return metrics.summary(self._seeds, self.histories, clock, self._is_over and not self._due)

    @property
    def _live(self) -> list[History]:
        return [history for history in self.histories if not history.stopped]

    @property
    def _is_over(self) -> bool:
        return self._clock.tick >= self._seeds.schedule.last_tick or not self._live

    @property
    def _is_scheduled(self) -> bool:
        return self._seeds.schedule.is_multiple(self._clock.tick, self._config.eval_every)

    @property
    def _due(self) -> list[History]:
        """The seeds that are yet to have an evaluation which belongs to this tick."""
        belongs = self._is_scheduled or (self._is_over and self._config.eval_every)
        return [h for h in self._live if belongs and h.evaluated_at < h.step]

    def _start(self) -> None:
        seeds, restored = self._seeds, Restored(None, self._clock, Rows.none())
        if self._archive:
            restored = self._archive.restore(seeds, self.histories, self._evaluations.model)
        states, self._clock, rows = restored
        began = time.monotonic()
        seeds.loop.compile(fresh=not states)
        self._clock.compile_seconds += time.monotonic() - began
        if not states:
            hosts.on_each(lambda _: memory.require(seeds.loop, seeds.loop.programs, seeds.threads))
        layouts = {h.seed: h.policies["last"].layout for h in self.histories if h.policies}
        seeds.start(self._clock.tick, states, layouts)
        if self._archive:
            self._archive.begin(seeds, rows, self.summary())

    def _record(self, chunk: Chunk) -> None:
        config, schedule, tick = self._config, self._seeds.schedule, chunk.tick
        self._clock.tick = tick
        self._clock.training_seconds += chunk.seconds
        for history in self._live:
            trace, latest, history.tally, history.exploration = chunk.outcomes[history.seed]
            history.add_steps(trace)
            if schedule.is_multiple(tick, config.log_every) and schedule.updates_by(tick):
                history.add_values(np.asarray(latest.q_taken))
        scores = [h.recent_return for h in self.histories if h.recent_return is not None]
        score, speed = float(np.mean(scores)) if scores else None, metrics.speed(self._seeds, chunk)
        step, count = tick * config.num_envs, len(chunk.outcomes)
        shares = [h.exploration["new_share"] for h in self._live if h.exploration]
        new_share = float(np.mean(shares)) if shares else None
        self._progress.update(step, config.total_timesteps, speed, count, score, new_share)

    def _evaluate_and_report(self, chunk: Chunk | None) -> None:
        """Only a scheduled evaluation may stop a seed, so that an extended run equals a longer."""
        live, due = self._live, self._due
        returns = self._evaluations.run(due, may_stop=self._is_scheduled) if due else {}
        new, reports = [history.take_new() for history in live], []
        for history, rows in zip(live, new, strict=True):
            own = metrics.of_episodes(rows.tables["episodes"])
            own |= metrics.of_chunk(self._seeds, chunk, history.seed) if chunk else {}
            if history.seed in returns:
                own["eval/episodic_return"] = returns[history.seed]
            reports.append(Report(history.seed, history.step, own, rows.tables["episodes"]))

        def tell() -> None:
            if self._archive:
                self._archive.log(reports, Rows.merged(new))
            if self._hooks.callback:
                for report in reports:
                    self._hooks.callback(report)

        hosts.on_first(tell)

    def _save(self, checkpoint: bool) -> None:
        """An evaluation at this step has copied a seed's policy already."""
        self._evaluations.keep_policies([h for h in self._live if h.evaluated_at < h.step])
        if self._archive:
            self._archive.save(self._seeds, self.histories, self.summary(), checkpoint)
