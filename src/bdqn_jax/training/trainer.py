"""Consumes a loop's chunks: records each, and evaluates, reports and saves when those are due."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence

import numpy as np

from bdqn_jax.errors import FaultError
from bdqn_jax.loops.base import State
from bdqn_jax.loops.seeds import Chunk, Member, Seeds
from bdqn_jax.parallel import hosts
from bdqn_jax.parallel.placement import Placement
from bdqn_jax.results import Run
from bdqn_jax.runs.logs import Rows
from bdqn_jax.settings import build
from bdqn_jax.training import memory, metrics, programs
from bdqn_jax.training.active import ActiveRun
from bdqn_jax.training.archive import Archive
from bdqn_jax.training.evaluations import Evaluations
from bdqn_jax.training.history import History
from bdqn_jax.training.hooks import Hooks, Report
from bdqn_jax.training.plans import Plan
from bdqn_jax.training.progress import Progress
from bdqn_jax.training.signals import Signals


class Trainer:
    """The programs for runs of one structure. It trains them to their end, a signal or a pause."""

    _seeds: Seeds
    _runs: dict[ActiveRun, Archive]
    """Those that are still training."""

    def __init__(self, plan: Plan, placement: Placement, hooks: Hooks, progress: Progress) -> None:
        self._timed_until, own = time.monotonic(), programs.of(plan, placement)
        self.loop, self._hooks, self._progress, self._signals = own.loop, hooks, progress, Signals()
        self._evaluations = Evaluations(own, hooks, self._signals)

    def require_memory(self, seeds: int) -> None:
        """Refuse so many seeds if their states cannot fit."""
        hosts.on_each(lambda _: memory.require(self.loop, seeds, {}))

    def train(
        self, runs: Sequence[tuple[Plan, Archive]], is_shared: bool = False, survives: bool = False
    ) -> tuple[list[Run], int | None]:
        """The results of runs that have one schedule, and any signal that ended them early.

        Several runs must be `is_shared`. A fault ends only its own run if the rest `survives` it.
        """
        self.require_memory(sum(plan.recipe.config.num_seeds for plan, _ in runs))
        self._survives, self._runs = survives, self._activated(runs)
        config, everyone = runs[0][0].recipe.config, dict(self._runs)
        members = [
            Member(seed, numbers)
            for run in everyone
            for seed, numbers in itertools.product(run.config.seeds, [build.numbers(run.config)])
        ]
        self._seeds = Seeds(self.loop, config, members, is_shared)
        with contextlib.closing(self._seeds), self._progress.showing(), self._signals.deferred():
            tick = self._start()
            if any(run.due for run in self._runs):
                self._evaluate_and_report(None)
            learning_seconds, is_paused = 0.0, False
            for chunk in self._seeds.chunks(tick, lambda: {h.slot for h in self._live}):
                self._end_failed()
                self._record(chunk)
                self._evaluate_and_report(chunk)
                self._save([run for run in self._runs if run.is_over], is_last=True)
                is_warm = chunk.tick * config.num_envs > config.learning_starts
                learning_seconds += chunk.seconds * is_warm
                is_paused = 0 < config.time_limit <= learning_seconds
                if not self._runs or is_paused or self._signals.agreed():
                    break
                if self._seeds.schedule.is_multiple(chunk.tick, config.checkpoint_every):
                    self._save([*self._runs], is_last=False)
            self._save([*self._runs], is_last=True, is_paused=is_paused)
            number = self._signals.agreed()
        return [archive.result(run) for run, archive in everyone.items()], number

    def _activated(self, runs: Sequence[tuple[Plan, Archive]]) -> dict[ActiveRun, Archive]:
        slots = itertools.accumulate((plan.recipe.config.num_seeds for plan, _ in runs), initial=0)
        where, pairs = self.loop.placement.describe(), zip(runs, slots, strict=False)
        if self.loop.programs:  # The time since the last runs ended was not spent on these.
            self._timed_until = time.monotonic()
        return {ActiveRun(plan, slot, where): archive for (plan, archive), slot in pairs}

    @property
    def _live(self) -> list[History]:
        return [history for run in self._runs for history in run.live]

    def _shares(self, seconds: float) -> Iterator[tuple[ActiveRun, float]]:
        total = sum(len(run.slots) for run in self._runs)
        return ((run, seconds * len(run.slots) / total) for run in self._runs)

    def _start(self) -> int:
        """Restore or begin every run, and give their tick."""
        states: list[State] = []
        seeds, kept = self._seeds, dict.fromkeys(self._runs, Rows.none())
        for run, archive in self._runs.items():
            if saved := archive.restore(run, seeds, self._evaluations.model_of(run.plan.recipe)):
                run.restore(saved)
                states, kept[run] = states + saved.states, saved.rows
        first, began = next(iter(self._runs)), time.monotonic()
        if states:
            self._progress.say(f"Resuming from step {first.tick * first.config.num_envs:,}.")
        self.loop.compile(fresh=not states)
        for run, seconds in self._shares(time.monotonic() - began):
            run.clock.compile_seconds += seconds
        everyone, start = [h for run in self._runs for h in run.histories], first.plan.start
        if states:
            layouts = {h.slot: h.policies["last"].layout for h in everyone if h.policies}
        else:
            compiled, count = self.loop.programs, len(everyone)
            hosts.on_each(lambda _: memory.require(self.loop, count, compiled, seeds.threads))
            layouts = {h.slot: start.statistics(h.seed) for h in everyone}
        seeds.start(first.tick, states, layouts, lambda *group: start.applied(self.loop, *group))
        for run, archive in self._runs.items():
            archive.begin(run, kept[run])
        return first.tick

    def _record(self, chunk: Chunk) -> None:
        config, schedule, tick = self._seeds.config, self._seeds.schedule, chunk.tick
        for run, seconds in self._shares(chunk.seconds):
            run.advance(tick, seconds)
        live, has_learned = self._live, bool(schedule.updates_by(tick))
        for history in live:
            trace, latest, history.tally, history.exploration = chunk.outcomes[history.slot]
            history.add_steps(trace)
            if schedule.is_multiple(tick, config.log_every) and has_learned:
                history.add_values(np.asarray(latest.q_taken))
        everyone = [history for run in self._runs for history in run.histories]
        losses = [chunk.outcomes[h.slot].metrics.loss for h in live if has_learned]
        self._progress.update(
            *(tick * config.num_envs, config.total_timesteps, metrics.speed(config, chunk)),
            len(chunk.outcomes),
            metrics.progress(everyone, losses),
        )

    def _evaluate_and_report(self, chunk: Chunk | None) -> None:
        """Only a scheduled evaluation may stop a seed, so that an extended run equals a longer."""
        live, due = {run: run.live for run in self._runs}, [h for r in self._runs for h in r.due]
        seeds, evaluated = self._seeds, {}
        if due:
            tick = due[0].step // seeds.config.num_envs
            may_stop = seeds.schedule.is_multiple(tick, seeds.config.eval_every)
            evaluated = self._evaluations.run(seeds, due, may_stop)
            self._end_failed()
        news = {run: [history.take_new() for history in live[run]] for run in self._runs}

        def report(history: History, rows: Rows) -> Report:
            own = metrics.of_rows(rows) | evaluated.get(history.slot, {})
            own |= metrics.of_chunk(history, seeds.schedule, chunk) if chunk else {}
            label = history.config.label or history.config.algorithm
            return Report(history.seed, history.step, own, rows.tables["episodes"], label)

        def tell() -> None:
            for run, archive in self._runs.items():
                if self._hooks.callback or archive.path:
                    reports = [*map(report, live[run], news[run], strict=True)]
                    archive.log(reports, news[run])
                    for each in reports if self._hooks.callback else ():
                        self._hooks.callback(each)  # type: ignore[misc]

        hosts.on_first(tell)

    def _end_failed(self) -> None:
        """End the runs in which a seed has had a fault."""
        faults = self._seeds.faults
        for run in [run for run in self._runs if faults.keys() & run.slots] if faults else ():
            run.failure = faults[min(faults.keys() & run.slots)]
            if not self._survives:
                raise FaultError(run.failure)
            self._progress.say(f"{run.config.env} {run.config.label} has failed. {run.failure}")
            self._runs.pop(run).save_failure(run)

    def _save(self, runs: list[ActiveRun], is_last: bool, is_paused: bool = False) -> None:
        """An evaluation at this step has copied a seed's policy already."""
        if not runs:
            return
        stale = [h for run in runs for h in run.live if h.evaluated_at < h.step]
        self._evaluations.keep_policies(self._seeds, stale)
        self._end_failed()
        began, self._timed_until = self._timed_until, time.monotonic()
        for run, seconds in self._shares(self._timed_until - began):
            run.clock.wall_seconds += seconds
        for run in [run for run in runs if not run.failure]:
            archive = self._runs.pop(run) if is_last else self._runs[run]
            archive.save(run, self._seeds, bool(run.config.checkpoint_every) or is_paused, is_last)
