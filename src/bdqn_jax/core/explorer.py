"""What the default agent adds to the heads: counts, a planner, and a value of novelty.

It sees no more of a reward than its sign, so it has no units. Evaluation runs none of it.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from bdqn_jax.core.actors import Guide
from bdqn_jax.core.cells import NO_CELL, Cells, CellsState, hashes
from bdqn_jax.core.elements import ElementCounts, Elements
from bdqn_jax.core.learner import CellRates, Learner, LearnerState
from bdqn_jax.core.planner import RECENT_STEPS, Planner, PlannerState, trusted
from bdqn_jax.core.recall import discoveries
from bdqn_jax.core.values import Weights
from bdqn_jax.networks.encoding import FieldStatistics
from bdqn_jax.spaces import Sizes, observations
from bdqn_jax.types import Batch, Key, Number, Transition, Tree, Visit

STAMPS = 4_096
"""Slots in which each environment notes the cells of its episode."""
MEAN_VALUE = 8.0
"""Novelty is scaled so that its mean over all steps, earned for good, would have this value."""
DOUBT, REPEAT = 1.2, 1.0
"""What an action's value of novelty gains for its elements' doubt, and loses for each repeat."""
DISCOVERY = 30
"""A step's novelty gains so many times itself for each thing that is new to its episode."""
LEAST_NEED = 0.15
"""Novelty is sought this part as often once every episode pays, or the planner has done."""
RECENT_EPISODES = 32
SHARPNESS = 16
"""A level weighs as its share of revisits to this power, so one that is always new is ignored."""
FULL_STEPS = 8.0
"""A cell's value moves by this over its tries for each sample, so it averages more as they grow."""
FAMILIAR = 100
FORGETTING = 0.1
"""The part of that rate at which the values of a level that has lost its trust return to 0."""


class Counts(NamedTuple):
    """What observing changes."""

    visits: Float[Array, "rows"]
    elements: ElementCounts | None
    planner: PlannerState
    stamps: UInt32[Array, "E slots"]
    episodes: UInt32[Array, "E"]
    fresh: Bool[Array, "E"]
    """Whether the latest frame was new to its episode."""
    revisited: Float[Array, "L"]
    """The share of recent steps that reached a known cell."""
    familiar: Float[Array, ""]
    """The share whose exact frame had been seen over `FAMILIAR` times."""
    mean_novelty: Float[Array, ""]
    recent_novelty: Float[Array, ""]
    paid: Bool[Array, "E"]
    """Whether the episode has had a positive reward."""
    paid_share: Float[Array, ""]
    """The share of recent episodes that had one."""


class ExplorerState(NamedTuple):
    """The counts, and the learner of novelty's value."""

    counts: Counts
    learner: LearnerState


@dataclasses.dataclass(frozen=True)
class Explorer:
    """The pure functions of that state."""

    cells: Cells
    elements: Elements | None
    planner: Planner
    learner: Learner
    """With one head."""
    planned_share: Number
    novelty_share: Number
    cell_rate: Number

    def init(self, key: Key, sizes: Sizes) -> ExplorerState:
        """Before anything is seen."""
        counts = Counts(
            visits=jnp.zeros(self.cells.sizes.sum(), jnp.float32),
            elements=self.elements.init() if self.elements else None,
            planner=self.planner.init(),
            stamps=jnp.zeros((sizes.num_envs, STAMPS), jnp.uint32),
            episodes=jnp.zeros(sizes.num_envs, jnp.uint32),
            fresh=jnp.ones(sizes.num_envs, bool),
            revisited=jnp.zeros(len(self.cells.sizes), jnp.float32),
            familiar=jnp.float32(0),
            mean_novelty=jnp.float32(0),
            recent_novelty=jnp.float32(0),
            paid=jnp.zeros(sizes.num_envs, bool),
            paid_share=jnp.float32(0),
        )
        return ExplorerState(counts, self.learner.init(key, sizes)._replace(statistics={}))

    def guide(
        self,
        state: ExplorerState,
        weights: Weights,
        frame: Tree,
        obs: Tree,
        cells: Int[Array, "E F"],
        recalled: Bool[Array, "E R"] | None,
        repeats: Float[Array, "E A"] | float,
    ) -> Guide:
        """What each environment's actor needs in order to explore. `obs` ends with `frame`."""
        counts, own = state.counts, state.learner.weights._replace(statistics=weights.statistics)
        novelty = self.learner.q(own, obs, recalled=recalled)[:, 0] - REPEAT * repeats
        if self.elements and counts.elements:
            novelty += DOUBT * self.elements.doubt(counts.elements, frame)
        costs, trust = self.planner.costs(counts.planner, cells), counts.planner.trust.max()
        need = self.planner.need(costs)
        unmet = (1 - trust + trust * need) * (1 - counts.paid_share) ** 2
        return Guide(
            novelty=novelty,
            recent_novelty=jnp.full(len(costs), counts.recent_novelty),
            cost=costs,
            fresh=counts.fresh,
            planned_share=self.planned_share * trust * need,
            novelty_share=self.novelty_share * jnp.maximum(unmet, LEAST_NEED),
        )

    def observe(
        self, counts: Counts, weights: Weights, step: Transition, steps: Number
    ) -> tuple[Counts, CellsState, Visit]:
        """Count a step of each environment, which makes so many `steps` in all."""
        assert step.first is not None and weights.cells is not None
        found, visits, (before, after) = self.cells.add(
            weights.cells, weights.statistics, counts.visits, step.obs, step.next_obs, step.first
        )
        episodes = counts.episodes + step.first
        stamps, _ = _stamped(counts.stamps, episodes, step.obs, before)
        stamps, fresh = _stamped(stamps, episodes, step.next_obs, after)

        def averaged(old: Array, new: Array, window: Number = RECENT_STEPS) -> Array:
            return old + (new.mean(axis=0) - old) * len(new) / jnp.clip(window, len(new), steps)

        times = visits.at[after].get(mode="fill", fill_value=1)
        revisited = averaged(counts.revisited, times > 1)
        shares = jax.nn.softmax(SHARPNESS * jnp.log(revisited + 1e-6))
        novelty, elements = (fresh * jax.lax.rsqrt(times)) @ shares, counts.elements
        if self.elements and elements:
            elements, rarity = self.elements.observe(
                elements, step.obs, step.action, step.next_obs, steps
            )
            novelty *= rarity
        if step.recalled is not None:
            novelty *= (1 + DISCOVERY * discoveries(step.recalled)) / 2

        before, after, fresh = (x[:, : self.cells.fine_levels] for x in (before, after, fresh))
        planner = self.planner.observe(counts.planner, step, before, after, fresh)
        paid = (counts.paid & ~step.first) | (step.reward > 0)
        shift = (step.ended * (paid.astype(jnp.float32) - counts.paid_share)).sum()
        counts = Counts(
            *(visits, elements, self.planner.sweep(planner, found.counts)),
            *(stamps, episodes, fresh[:, 0], revisited),
            familiar=averaged(counts.familiar, times[:, 0] > FAMILIAR),
            mean_novelty=averaged(counts.mean_novelty, novelty, window=steps),
            recent_novelty=averaged(counts.recent_novelty, novelty),
            paid=paid,
            paid_share=counts.paid_share + shift / jnp.maximum(step.ended.sum(), RECENT_EPISODES),
        )
        # Among few states with random steps, a long return keeps the errors of an earlier policy.
        is_random = (times[:, 0] > FAMILIAR) & (counts.planner.trust[0] == 0)
        ends_returns = is_random & observations.is_index(self.cells.encoder.space)
        return counts, found, Visit(before, after, novelty, ends_returns)

    def learn(self, state: ExplorerState, statistics: FieldStatistics, batch: Batch) -> Tree:
        """The learner after an update on a batch whose rewards are novelty."""
        scale = (1 - self.learner.gamma) / (state.counts.mean_novelty + 1e-9)
        # Another episode follows a last step, and holds as much novelty as any.
        reward = MEAN_VALUE * (scale * batch.reward + (batch.discount == 0))
        own = state.learner._replace(statistics=statistics)
        own, _ = self.learner.update(own, batch._replace(reward=reward[:, None]))
        return own._replace(statistics={})

    def cell_rates(self, counts: Counts, cells: Int[Array, "B F"], action: Array) -> CellRates:
        """For the heads' update. Samples of one action in one cell share a single step."""
        same = (cells.T[:, :, None] == cells.T[:, None]) & (action[:, None] == action[None])[None]
        tries = counts.planner.tries[cells, action[:, None]]
        # Exact frames that keep recurring are states, however random the steps between them.
        trust = counts.planner.trust.at[0].max(trusted(counts.familiar))
        rates = jnp.minimum(1 / same.sum(axis=2).T, FULL_STEPS / tries)
        shares = self.cell_rate * trust / jnp.maximum(trust.sum(), 1)
        return CellRates(rates * shares[None], FORGETTING * rates * (trust == 0)[None])


def reported(state: ExplorerState, cells: Any) -> tuple[Array, ...]:
    """The small arrays that `report` takes."""
    own = state.counts
    return cells.counts, own.revisited, own.recent_novelty, own.planner.accuracy


def report(cells: Any, revisited: Any, novelty: Any, accuracy: Any) -> dict[str, float]:
    """How exploration is going, at the finest level where most steps reach a known cell."""
    level = np.argmax(revisited >= min(0.5, revisited.max()))
    return {
        "cells": float(cells[level]),
        "new_share": float(1 - revisited[level]),
        "novelty": float(novelty),
        "planner_accuracy": float(accuracy.max()),
    }


def _stamped(stamps: Array, episodes: Array, obs: Tree, cells: Array) -> tuple[Array, Array]:
    """The stamps with these frames' cells, and which of those were new to their episodes."""
    levels = np.arange(cells.shape[1], dtype=np.uint32)[None]
    # Outside the cells of a full level, a frame stands for itself.
    names = jnp.where(cells == NO_CELL, hashes(obs)[:, None] + levels, cells.astype(jnp.uint32))
    keys = jax.vmap(lambda name: hashes((name, episodes)), 1, 1)(names)
    at = np.arange(len(stamps))[:, None], (keys >> 1) % STAMPS
    return stamps.at[at].set(keys), stamps[at] != keys
