"""All of a run's seeds, as a generator of chunks: plain arrays, seed by seed."""

import time
from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from bdqn_jax.core import explorer, faults
from bdqn_jax.core.faults import Fault
from bdqn_jax.loops.base import Loop, SeedGroup, State, Trace
from bdqn_jax.loops.schedule import Schedule
from bdqn_jax.parallel import devices, hosts
from bdqn_jax.parallel.placement import fetch
from bdqn_jax.settings import build
from bdqn_jax.types import Metrics, Tree

CHUNK_SECONDS = 1.0


class Outcome(NamedTuple):
    """One seed's part of a chunk."""

    trace: Trace
    """As arrays of [T, E]."""
    metrics: Metrics
    tally: float
    exploration: dict[str, float]
    """The explorer's report; empty without one."""


class Chunk(NamedTuple):
    """About a second of training. One ends wherever something is due."""

    tick: int
    """The ticks so far."""
    ticks: int
    seconds: float
    outcomes: dict[int, Outcome]


class Seeds:
    """The seed groups of a run. On the CPU each advances on a thread, which fills the cores."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.config, self.schedule = loop, loop.config, Schedule(loop.config)
        self.groups: list[SeedGroup] = []
        self.group_count = self.config.num_seeds // loop.placement.seeds
        # A user's gymnasium environment may not be safe in threads, and would gain little.
        alone = loop.placement.device_count == 1 and self.config.backend != "gymnasium"
        # More threads than cores, so that the system evens out an odd number of groups.
        self.threads = (
            min(self.group_count, 4 * devices.cores()) if alone and devices.on_cpu() else 1
        )
        self._pool = ThreadPoolExecutor(self.threads)

    @property
    def states(self) -> list[State]:
        """Each group's state."""
        return [group.state for group in self.groups]

    def start(self, tick: int, states: list[State] | None, layouts: dict[int, Any]) -> None:
        """Allocate every group, or take over its saved state and its seeds' layouts."""
        size = self.loop.placement.seeds
        for number in range(self.group_count):
            seeds = self.config.seeds[number * size :][:size]
            state = states[number] if states else self.loop.init(seeds)
            own = [layouts.get(seed, []) for seed in seeds]
            self.groups.append(self.loop.start(seeds, state, tick, own))
        jax.block_until_ready(self.states)

    def chunks(self, tick: int, live: Callable[[], set[int]]) -> Iterator[Chunk]:
        """Train on from `tick`, to the run's end or until no seed is `live`."""
        config, schedule, pace = self.config, self.schedule, 1
        warm = config.learning_starts // config.num_envs
        periods = config.eval_every, config.checkpoint_every, config.log_every
        while tick < schedule.last_tick and live():
            end = min(
                tick + min(pace, self.loop.max_ticks),
                warm if tick < warm < schedule.last_tick else schedule.last_tick,
                *(schedule.next_multiple(tick, period) for period in periods),
            )
            began, ticks = time.monotonic(), end - tick
            outcomes = self._advance(tick, ticks, live())
            # The processes' clocks differ, and their chunks must not.
            seconds, tick = max(hosts.share(time.monotonic() - began)), end
            yield Chunk(end, ticks, seconds, outcomes)
            # Ticks cost far more once learning starts, so the pace is found anew there.
            fitting = int(CHUNK_SECONDS * ticks / seconds)
            pace = 1 if end == warm else max(1, min(8 * max(ticks, pace // 8), fitting))

    def copies(self, part: Callable[[State], Tree], seeds: Container[int]) -> dict[int, Tree]:
        """A copy of a part of each of these seeds' state."""
        stacked = {group: fetch(part(group.state)) for group in self._with(seeds)}
        rows = ((group, *each) for group in stacked for each in enumerate(group.seeds))
        return {seed: _row(stacked[group], row) for group, row, seed in rows if seed in seeds}

    def weights(self, seeds: Container[int]) -> dict[int, Tree]:
        """A copy of these seeds' weights, which must be finite."""
        weights = self.copies(lambda state: state.agent.learner.policy_weights, seeds)
        for seed, own in weights.items():
            if not all(np.isfinite(array).all() for array in jax.tree.leaves(own)):
                faults.raise_first(Fault.LOSS, f"in seed {seed}", 0)
        return weights

    def layouts(self, seeds: Container[int]) -> dict[int, list[np.ndarray]]:
        """What makes another copy of each seed's environment the same task."""
        pairs = (zip(group.seeds, group.layouts(), strict=True) for group in self._with(seeds))
        return {seed: layout for each in pairs for seed, layout in each}

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        """Apply a function to each item, on the groups' threads."""
        return list((self._pool.map if self.threads > 1 else map)(function, items))

    def close(self) -> None:
        """Release the environments, the threads and the devices' memory."""
        self._pool.shutdown(cancel_futures=True)
        while self.groups:
            self.groups.pop().close()

    def _advance(self, tick: int, ticks: int, live: set[int]) -> dict[int, Outcome]:
        updates, groups = self.schedule.updates(tick, ticks), self._with(live)

        def run(group: SeedGroup) -> Tree:
            trace, (agent, metrics, world, _) = group.advance(updates, tick, live), group.state
            counts = agent.explorer and explorer.reported(agent.explorer, agent.learner.cells)
            return trace, *fetch((metrics, agent.faults, world and world.running.tally, counts))

        outcomes, count = {}, self.loop.recipe.spaces.actions.count
        for group, results in zip(groups, self.map(run, groups), strict=True):
            for row, seed in enumerate(group.seeds):
                if seed in live:
                    trace, metrics, bits, tally, counts = _row(results, row)
                    where = f"in seed {seed} by step {(tick + ticks) * self.config.num_envs:,}"
                    faults.raise_first(
                        int(bits) & build.fatal_faults(self.loop.parts), where, count
                    )
                    if bits:
                        self.weights({seed})
                    tally = float(np.sum(0 if tally is None else tally))
                    report = explorer.report(*counts) if counts else {}
                    outcomes[seed] = Outcome(trace, metrics, tally, report)
        return outcomes

    def _with(self, seeds: Container[int]) -> list[SeedGroup]:
        return [group for group in self.groups if any(seed in seeds for seed in group.seeds)]


def _row(tree: Tree, row: int) -> Tree:
    return jax.tree.map(lambda array: array[row], tree)
