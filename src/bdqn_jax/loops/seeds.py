"""The seeds that train together, as a generator of chunks: plain arrays, seed by seed."""

import itertools
import time
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from bdqn_jax.core import explorer, faults
from bdqn_jax.core.agent import Numbers
from bdqn_jax.core.faults import Fault
from bdqn_jax.loops.base import Loop, SeedGroup, State, Trace
from bdqn_jax.loops.schedule import Schedule
from bdqn_jax.parallel import devices, hosts
from bdqn_jax.parallel.placement import Placement, broadcast, fetch, on
from bdqn_jax.settings import build
from bdqn_jax.settings.definitions import Config
from bdqn_jax.types import Metrics, Tree

CHUNK_SECONDS = 1.0
SECONDS_PER_SEED = 0.02
"""A chunk of many seeds lasts this much for each, or their fixed costs would fill it."""


class Member(NamedTuple):
    """A seed of some run. Its place among those that train together is its slot."""

    seed: int
    numbers: Numbers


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
    """By slot."""


class Seeds:
    """Seed groups on one schedule. On the CPU each advances on a thread, which fills the cores."""

    def __init__(self, loop: Loop, config: Config, members: list[Member], is_shared: bool) -> None:
        """If the groups are shared among runs, each seed's state is stored by itself."""
        self.loop, self.config, self.schedule = loop, config, Schedule(config)
        self.members, self._size = members, loop.placement.seeds
        self.groups: list[SeedGroup] = []
        self.group_count = -(-len(members) // self._size)
        self.faults: dict[int, str] = {}
        """What has gone wrong, by slot."""
        self.stored_placement = Placement() if is_shared else loop.placement
        # A user's gymnasium environment may not be safe in threads, and would gain little.
        alone = loop.placement.device_count == 1 and self.config.backend != "gymnasium"
        # More threads than cores, so that the system evens out an odd number of groups.
        self.threads = (
            min(self.group_count, 4 * devices.cores()) if alone and devices.on_cpu() else 1
        )
        self._pool = ThreadPoolExecutor(self.threads)

    def stored_shapes(self, count: int) -> list[State]:
        """The shapes in which a run of `count` seeds is stored."""
        if self.stored_placement == self.loop.placement:
            return [self.loop.shapes] * (count // self._size)
        one = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype), self.loop.shapes
        )
        return [on(self.stored_placement.by_seed, one)] * count

    def stored_states(self, slots: range) -> list[State]:
        """A run's state, in those shapes."""
        if self.stored_placement == self.loop.placement:
            return [self.groups[slot // self._size].state for slot in slots[:: self._size]]
        return [_one_seed(self.groups[x // self._size].state, x % self._size) for x in slots]

    def start(
        self,
        tick: int,
        stored: list[State] | None,
        layouts: dict[int, Any],
        prepare: Callable[[Sequence[int], State], State],
    ) -> None:
        """Take over `stored` states; or allocate each group, and let `prepare` change its state."""
        for number in range(self.group_count):
            slots = [min(slot, len(self.members) - 1) for slot in self._slots(number)]
            seeds, numbers = zip(*(self.members[slot] for slot in slots), strict=True)
            if not stored:
                each = {name: [own[name] for own in numbers] for name in numbers[0]}
                state = prepare(seeds, self.loop.init(seeds, each))
            elif self.stored_placement == self.loop.placement:
                state = stored[number]
            else:
                state = jax.tree.map(_stacked, self.loop.shapes, *(stored[x] for x in slots))
            own = [layouts.get(slot, []) for slot in slots]
            self.groups.append(self.loop.start(seeds, state, tick, own))
        jax.block_until_ready([group.state for group in self.groups])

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
            fitting = int(max(CHUNK_SECONDS, SECONDS_PER_SEED * len(outcomes)) * ticks / seconds)
            pace = 1 if end == warm else max(1, min(8 * max(ticks, pace // 8), fitting))

    def copies(self, part: Callable[[State], Tree], slots: Container[int]) -> dict[int, Tree]:
        """A copy of a part of each of these slots' state."""
        stacked = [(fetch(part(group.state)), rows) for group, rows in self._with(slots)]
        return {slot: _row(tree, row) for tree, rows in stacked for row, slot in rows.items()}

    def weights(self, slots: Container[int]) -> dict[int, Tree]:
        """A copy of these slots' weights. Any that are not finite are a fault."""
        weights = self.copies(lambda state: state.agent.learner.policy_weights, slots)
        for slot, own in weights.items():
            if not all(np.isfinite(array).all() for array in jax.tree.leaves(own)):
                where = f"in seed {self.members[slot].seed}"
                self.faults.setdefault(slot, faults.describe(Fault.LOSS, where, 0))
        return weights

    def layouts(self, slots: Container[int]) -> dict[int, list[np.ndarray]]:
        """What makes another copy of each slot's environment the same task."""
        found = [(group.layouts(), rows) for group, rows in self._with(slots)]
        return {slot: each[row] for each, rows in found for row, slot in rows.items()}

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

        def run(pair: tuple[SeedGroup, dict[int, int]]) -> Tree:
            trace, (agent, metrics, world, _) = (
                pair[0].advance(updates, tick, pair[1]),
                pair[0].state,
            )
            counts = agent.explorer and explorer.reported(agent.explorer, agent.learner.cells)
            return trace, *fetch((metrics, agent.faults, world and world.running.tally, counts))

        outcomes, count = {}, self.loop.recipe.spaces.actions.count
        step = (tick + ticks) * self.config.num_envs
        for (_, rows), results in zip(groups, self.map(run, groups), strict=True):
            for row, slot in rows.items():
                trace, metrics, bits, tally, counts = _row(results, row)
                if fatal := int(bits) & build.fatal_faults(self.loop.parts):
                    where = f"in seed {self.members[slot].seed} by step {step:,}"
                    self.faults[slot] = faults.describe(fatal, where, count)
                elif bits:
                    self.weights({slot})
                tally = float(np.sum(0 if tally is None else tally))
                report = explorer.report(*counts) if counts else {}
                outcomes[slot] = Outcome(trace, metrics, tally, report)
        return outcomes

    def _slots(self, group: int) -> range:
        """The last group may have more than there are members. It then repeats the last."""
        return range(group * self._size, (group + 1) * self._size)

    def _with(self, slots: Container[int]) -> list[tuple[SeedGroup, dict[int, int]]]:
        """The groups that hold any of these slots, each with the slot in each such row."""
        every = map(self._slots, range(len(self.groups)))
        rows = [{row: slot for row, slot in enumerate(own) if slot in slots} for own in every]
        return list(itertools.compress(zip(self.groups, rows, strict=True), rows))


@jax.jit
def _one_seed(state: State, row: int) -> State:
    return jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, row, 1), state)


def _stacked(like: jax.ShapeDtypeStruct, *rows: jax.Array) -> jax.Array:
    return broadcast(np.concatenate(rows), like)


def _row(tree: Tree, row: int) -> Tree:
    return jax.tree.map(lambda array: array[row], tree)
