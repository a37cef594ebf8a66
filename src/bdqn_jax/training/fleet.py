"""All of a run's seeds on their devices, as the host sees them: plain arrays, seed by seed."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from bdqn_jax.errors import BdqnError
from bdqn_jax.loops.program import Cohort, Loop, State, Trace
from bdqn_jax.loops.schedule import Plan
from bdqn_jax.policy import Policy
from bdqn_jax.sharding import devices, hosts
from bdqn_jax.sharding.placement import fetch
from bdqn_jax.types import Tree


class Outcome(NamedTuple):
    """One seed's chunk."""

    trace: Trace
    """As arrays of [T, E]."""
    loss: float
    q_taken: np.ndarray
    tally: float


class Fleet:
    """The cohorts of a run. On the CPU each advances on a thread, which fills the cores."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.config = loop, loop.source.config
        self.cohorts: dict[range, Cohort] = {}
        calls = self.config.num_seeds // loop.placement.seeds
        # A user's gymnasium environment may not be safe in threads, and would gain little.
        alone = loop.placement.device_count == 1 and self.config.backend != "gymnasium"
        # More threads than cores, so that the system evens out an odd number of cohorts.
        self.threads = min(calls, 4 * devices.cores()) if alone and devices.on_cpu() else 1
        self._pool = ThreadPoolExecutor(self.threads)

    @property
    def groups(self) -> list[range]:
        """Each cohort's seeds."""
        size, seeds = self.loop.placement.seeds, self.config.seeds
        return [seeds[start : start + size] for start in range(0, len(seeds), size)]

    @property
    def states(self) -> list[State]:
        """Each cohort's state."""
        return [cohort.state for cohort in self.cohorts.values()]

    def start(self, tick: int, saved: list[State] | None) -> None:
        """Allocate every cohort, or take over its saved state."""
        for number, seeds in enumerate(self.groups):
            self.cohorts[seeds] = self.loop.start(seeds, tick, saved[number] if saved else None)
        jax.block_until_ready(self.states)

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        """Apply a function to each item, on the fleet's threads."""
        return list((self._pool.map if self.threads > 1 else map)(function, items))

    def advance(self, plan: Plan, live: set[int], step: int) -> dict[int, Outcome]:
        """Run a chunk of the cohorts that have `live` seeds, and check that those are sound."""

        def run(cohort: Cohort) -> tuple[Trace, Tree]:
            trace, (student, actor, world, _) = cohort.advance(plan), cohort.state
            tally = world.running.tally if world else None
            return trace, fetch((student.loss, student.q_taken, actor.sound, tally))

        chosen = self._with(live)
        results = self.map(run, chosen.values())
        with hosts.together():
            for cohort in chosen.values():
                if cohort.failure:
                    raise cohort.failure
        outcomes = {}
        for seeds, (local, (loss, q_taken, sound, tally)) in zip(chosen, results, strict=True):
            trace = jax.tree.map(self._by_seed, *hosts.share(local))
            for row, seed in enumerate(seeds):
                if seed in live:
                    total = 0.0 if tally is None else float(tally[row].sum())
                    outcomes[seed] = Outcome(
                        _row(trace, row), float(loss[row]), q_taken[row], total
                    )
                    self._check(outcomes[seed], sound[row].all(), f"seed {seed} by step {step:,}")
        return outcomes

    def policies(self, live: set[int]) -> dict[int, Policy]:
        """A copy of the present policy of each seed in `live`."""
        policies = {}
        for seeds, cohort in self._with(live).items():
            stacked = fetch((cohort.state.student.learner.weights, cohort.state.layout))
            for row, seed in enumerate(seeds):
                weights, layout = _row(stacked, row)
                if not all(np.isfinite(array).all() for array in jax.tree.leaves(weights)):
                    raise _diverged(f"seed {seed}")
                policies[seed] = Policy(self.loop.agent.learner, weights, jax.tree.leaves(layout))
        return {seed: policy for seed, policy in policies.items() if seed in live}

    def close(self) -> None:
        """Release the environments, the threads and the devices' memory."""
        self._pool.shutdown(cancel_futures=True)
        while self.cohorts:
            self.cohorts.popitem()[1].close()

    def _with(self, live: set[int]) -> dict[range, Cohort]:
        return {seeds: cohort for seeds, cohort in self.cohorts.items() if live.intersection(seeds)}

    def _by_seed(self, *by_process: np.ndarray) -> np.ndarray:
        """From [actors, T, an actor's environments] to [S, T, E]."""
        actors, seeds = np.concatenate(by_process), self.loop.placement.seeds
        ticks = actors.shape[1]
        by_shard = actors.reshape(seeds, -1, *actors.shape[1:])
        return by_shard.swapaxes(1, 2).reshape(seeds, ticks, -1)

    def _check(self, outcome: Outcome, sound_obs: bool, where: str) -> None:
        faults = {
            "a NaN or infinite reward": not np.isfinite(outcome.trace.reward).all(),
            "a NaN or infinite observation, or a category outside its space": not sound_obs,
        }
        for fault, happened in faults.items():
            if happened:
                raise BdqnError(
                    f"The environment {self.config.env} gave {fault}, in {where}. Mend it."
                )
        if not np.isfinite(outcome.loss):
            raise _diverged(where)


def _row(tree: Tree, row: int) -> Tree:
    return jax.tree.map(lambda array: array[row], tree)


def _diverged(where: str) -> BdqnError:
    return BdqnError(
        f"The loss diverged to NaN or infinity in {where}. Lower learning_rate, set max_grad_norm, "
        "or scale the rewards; and if you passed a loss or a rule of your own, check it."
    )
