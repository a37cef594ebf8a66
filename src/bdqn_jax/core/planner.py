"""The shortest way to an action that has seldom been tried, through the cells seen so far.

It serves where states recur, and knows nothing of rewards. It only gathers data for the heads.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from bdqn_jax.core.cells import NO_CELL, Cells
from bdqn_jax.types import Transition

DETOUR = 256.0
"""An action tried n times is as far as an untried one that is this times log(1 + n) steps away."""
MAX_LEAD = 4
NEVER = 2.0**24
"""The distance beyond an episode's end, and the tries of an illegal action."""
BLOCK = 256
"""Rows that are backed up together. Every level's room is a multiple of it."""
PASSES = 4
"""Backups of the whole table in a tick, on a GPU."""
RECENT_STEPS = 1_000
UNSURE, SURE = 0.45, 0.7
"""The accuracy at which a level begins to be trusted, and at which it wholly is."""


class PlannerState(NamedTuple):
    """Tables with a row for each cell of the F fine levels."""

    tries: Float[Array, "rows A"]
    successor: Int[Array, "rows A"]
    """The other cell that an action has led to most, lately."""
    lead: Int[Array, "rows A"]
    """Its lead over the rest, as in the Boyer-Moore majority vote."""
    distance: Float[Array, "rows"]
    predicted: Float[Array, "F"]
    tested: Float[Array, "F"]

    @property
    def accuracy(self) -> Float[Array, "F"]:
        """How well each level has foretold the steps that were new to their episodes."""
        return self.predicted / (self.tested + 1)

    @property
    def trust(self) -> Float[Array, "F"]:
        """From 0 to 1: how far each level's cells can stand for states."""
        return trusted(self.accuracy)


@dataclasses.dataclass(frozen=True)
class Planner:
    """The pure functions of the tables. It plans at the most accurate level."""

    cells: Cells
    num_actions: int

    def init(self) -> PlannerState:
        """Nothing has been tried."""
        shape, levels = (self.cells.fine_rows, self.num_actions), self.cells.fine_levels
        return PlannerState(
            tries=jnp.zeros(shape, jnp.float32),
            successor=jnp.full(shape, NO_CELL, jnp.int32),
            lead=jnp.zeros(shape, jnp.int8),
            distance=jnp.zeros(shape[0], jnp.float32),
            predicted=jnp.zeros(levels, jnp.float32),
            tested=jnp.zeros(levels, jnp.float32),
        )

    def costs(self, state: PlannerState, cells: Int[Array, "E F"]) -> Float[Array, "E A"]:
        """For each action, the distance to the best target by way of it."""
        cell = cells[:, state.accuracy.argmax()]
        costs = _costs(state.distance, state.tries[cell], state.successor[cell])
        return jnp.where((cell == NO_CELL)[:, None], 0, costs)

    def need(self, costs: Float[Array, "E A"]) -> Float[Array, "E"]:
        """1 while an untried action is in reach. Then it falls as the least tries squared."""
        return jnp.minimum(2.25 * jnp.exp(-2 * costs.min(axis=1) / DETOUR), 1)

    def observe(
        self,
        state: PlannerState,
        step: Transition,
        cells: Int[Array, "E F"],
        next_cells: Int[Array, "E F"],
        fresh: Bool[Array, "E F"],
    ) -> PlannerState:
        """Count the tries, and vote on their successors. A `fresh` cell is new to its episode."""
        at = cells, step.action[:, None]
        reached = jnp.where(step.terminated[:, None], NO_CELL, next_cells)
        expected, lead = state.successor[at], state.lead[at]
        known = (cells != NO_CELL) & (next_cells != NO_CELL) & (lead > 0)
        agrees, stays = known & (expected == reached), (reached == cells) & (cells != NO_CELL)
        tested = jnp.where(stays, known, fresh)
        decay = (1 - 1 / RECENT_STEPS) ** len(cells)
        replaces = ~agrees & (lead <= 1)
        lead = jnp.where(agrees, jnp.minimum(lead + 1, MAX_LEAD), jnp.maximum(lead - 1, 1))
        voted = jnp.where(stays, NO_CELL, cells), at[1]

        tries = state.tries.at[at].add(1, mode="drop")
        # A cell that is only ever reached as time runs out must not stay a target for good.
        cut_off = jnp.where(step.truncated[:, None], reached, NO_CELL)
        tries = tries.at[cut_off].add(0.25, mode="drop")
        for rows, legal in (cells, step.action_mask), (reached, step.next_action_mask):
            if legal is not None:
                tries = tries.at[rows].max(NEVER * ~legal[:, None], mode="drop")
        return state._replace(
            tries=tries,
            successor=state.successor.at[voted].set(
                jnp.where(replaces, reached, expected), mode="drop"
            ),
            lead=state.lead.at[voted].set(lead, mode="drop"),
            predicted=decay * state.predicted + (tested & agrees).sum(axis=0),
            tested=decay * state.tested + tested.sum(axis=0),
        )

    def sweep(self, state: PlannerState, counts: Int[Array, "L"]) -> PlannerState:
        """If a level is trusted, back up the distance of each of its cells."""
        distance = lax.platform_dependent(
            state, counts, cuda=self.all_at_once, rocm=self.all_at_once, default=self.latest_first
        )
        return state._replace(distance=distance)

    def all_at_once(self, state: PlannerState, counts: Int[Array, "L"]) -> Float[Array, "rows"]:
        """For a GPU, on which a whole table costs no more than a block."""
        distance = state.distance
        for _ in range(PASSES):
            distance = _costs(distance, state.tries, state.successor).min(axis=1)
        return jnp.where(state.trust.any(), distance, state.distance)

    def latest_first(self, state: PlannerState, counts: Int[Array, "L"]) -> Float[Array, "rows"]:
        """Only the blocks in use, in an order that carries news back from the frontier."""
        level, wanted = state.accuracy.argmax(), state.trust.any()
        first, blocks = jnp.asarray(self.cells.starts)[level], wanted * -(-counts[level] // BLOCK)

        def back_up(done: Array, distance: Array) -> Array:
            start = first + (blocks - 1 - done) * BLOCK
            own = (
                lax.dynamic_slice_in_dim(x, start, BLOCK) for x in (state.tries, state.successor)
            )
            best = _costs(distance, *own).min(axis=1)
            return lax.dynamic_update_slice_in_dim(distance, best, start, 0)

        return lax.fori_loop(0, blocks, back_up, state.distance)


def trusted(share: Array) -> Array:
    """From 0 at `UNSURE` to 1 at `SURE`."""
    return jnp.clip((share - UNSURE) / (SURE - UNSURE), 0, 1)


def _costs(distance: Array, tries: Float[Array, "N A"], successor: Int[Array, "N A"]) -> Array:
    onward = 1 + distance.at[successor].get(mode="fill", fill_value=NEVER)
    return jnp.minimum(DETOUR * jnp.log(1 + tries), onward)
