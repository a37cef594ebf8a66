"""Transitions on the device, updated in place, with each frame stored once.

Frames of all environments share one ring, in order of arrival; an episode's final observation
is a frame like any other. Transitions form a second ring, of ticks, in which each environment
has a time-ordered lane. A transition's id is its place there, and it holds its frames' rows.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from bdqn_jax.spaces import Spaces, observations
from bdqn_jax.types import Batch, Number, Transition, Tree, Visit

SPARE_BYTES = 2**27
"""Room for episodes' first frames: at least this, or a frame for every 32 steps if more."""
NO_FRAME = -1
NOVELTY_STEPS = 3


class Records(NamedTuple):
    """N transitions: tick by tick, one for each environment. An observation has F frames."""

    rows: Int[Array, "N F+1"]
    """The observation's frames, then the frame that followed."""
    action: Int[Array, "N"]
    reward: Float[Array, "N *K"]
    terminal: Bool[Array, "N"]
    ended: Bool[Array, "N"]
    mask: Float[Array, "N K"]
    action_masks: Any
    """The legal actions before and after the step, as packed bits: [N, 2, A / 8], or None."""
    visit: Visit | None
    recalled: Any
    """What was recalled before and after it, packed likewise."""


class StorageState(NamedTuple):
    """The two rings and their cursors."""

    frames: Tree
    next_row: Int[Array, ""]
    current: Int[Array, "E F"]
    """The rows of each environment's latest observation; `NO_FRAME` once its episode is over."""
    records: Records
    cursor: Int[Array, ""]
    ticks: Int[Array, ""]
    """How many of the latest ticks are whole, with all their frames."""


@dataclasses.dataclass(frozen=True)
class Storage:
    """The pure functions of the rings."""

    spaces: Spaces
    num_envs: int
    buffer_size: int
    num_heads: int
    frame_stack: int = 1
    n_step: int = 1
    gamma: Number = 0.99
    rewards_by_head: bool = False
    spare_bytes: int = SPARE_BYTES
    cell_levels: int = 0
    """If not 0, a `Visit` with this many levels is kept for each transition."""
    num_recalled: int = 0

    @property
    def length(self) -> int:
        """Ticks in the ring of transitions."""
        return math.ceil(self.buffer_size / self.num_envs)

    @property
    def capacity(self) -> int:
        """Transitions in that ring."""
        return self.length * self.num_envs

    @functools.cached_property
    def _frame_counts(self) -> tuple[int, int]:
        """Room for a frame at every step, and spare room for those that begin episodes."""
        fields = jax.tree.leaves(self.spaces.observation)
        size = sum(math.prod(field.shape) * np.dtype(field.dtype).itemsize for field in fields)
        steps = (self.length + self.frame_stack + 1) * self.num_envs
        least = 2 * (self.frame_stack + 2) * self.num_envs
        return steps, min(steps, max(steps // 32, self.spare_bytes // max(1, size), least))

    def init(self) -> StorageState:
        """Empty rings. Frames are stored flat, so that an accelerator need not pad their axes."""
        size, frames, zero = self.capacity, sum(self._frame_counts), jnp.int32(0)

        def bits(count: int) -> Array | None:
            return jnp.zeros((size, 2, math.ceil(count / 8)), jnp.uint8) if count else None

        records = Records(
            rows=jnp.zeros((size, self.frame_stack + 1), jnp.int32),
            action=jnp.zeros(size, jnp.int32),
            reward=jnp.zeros((size, self.num_heads)[: 1 + self.rewards_by_head], jnp.float32),
            terminal=jnp.zeros(size, bool),
            ended=jnp.zeros(size, bool),
            mask=jnp.zeros((size, self.num_heads), jnp.float32),
            action_masks=bits(self.spaces.actions.count * self.spaces.masked),
            visit=self._no_visits() if self.cell_levels else None,
            recalled=bits(self.num_recalled),
        )
        rings = jax.tree.map(
            lambda f: jnp.zeros((frames, math.prod(f.shape)), f.dtype), self.spaces.observation
        )
        current = jnp.full((self.num_envs, self.frame_stack), NO_FRAME, jnp.int32)
        return StorageState(rings, zero, current, records, zero, zero)

    def _no_visits(self) -> Visit:
        cells = (jnp.zeros((self.capacity, self.cell_levels), jnp.int32) for _ in range(2))
        return Visit(*cells, *(jnp.zeros(self.capacity, kind) for kind in (jnp.float32, bool)))

    def add(
        self, state: StorageState, step: Transition, mask: Float[Array, "E K"]
    ) -> tuple[StorageState, Int[Array, "E"], Int[Array, "M"] | None]:
        """Record a tick. Also gives its ids, and those of any old ones that lost a frame to it."""
        first_row, begins = state.next_row, state.current[:, 0] == NO_FRAME
        state, first = self._write(state, step.obs, begins)
        state, last = self._write(state, step.next_obs, jnp.ones_like(begins))
        current = jnp.where(begins[:, None], first[:, None], state.current)
        rows = jnp.concatenate([current, last[:, None]], axis=1)
        terminal, bits = step.terminated | step.life_lost, None
        if step.action_mask is not None and step.next_action_mask is not None:
            bits = jnp.packbits(jnp.stack([step.action_mask, step.next_action_mask], 1), axis=-1)
        recalled = None if step.recalled is None else jnp.packbits(step.recalled, axis=-1)
        record = Records(
            rows, step.action, step.reward, terminal, step.ended, mask, bits, step.visit, recalled
        )
        ids = self.ids(state, -1, jnp.arange(self.num_envs))
        state = state._replace(
            current=jnp.where(step.ended[:, None], NO_FRAME, rows[:, 1:]),
            records=jax.tree.map(lambda ring, new: put(ring, ids, new), state.records, record),
            cursor=(state.cursor + 1) % self.length,
            ticks=jnp.minimum(state.ticks + 1, self.length),
        )
        state, dropped = self._drop_overwritten(state, first_row)
        return state, ids, dropped

    def truncate(self, state: StorageState, where: Bool[Array, "E"]) -> StorageState:
        """End some environments' running episodes at their latest step."""
        ids = jnp.where(where, self.ids(state, 0, jnp.arange(self.num_envs)), self.capacity)
        return state._replace(
            records=state.records._replace(ended=put(state.records.ended, ids, where)),
            current=jnp.where(where[:, None], NO_FRAME, state.current),
        )

    def latest_frames(self, state: StorageState) -> Tree:
        """The frame that each running episode was last left at."""
        return self._read(state, state.current[:, -1:], self.spaces.observation)

    def ids(self, state: StorageState, age: Array | int, lane: Array) -> Array:
        """The id of an environment's transition of `age` ticks before the latest."""
        return (state.cursor - 1 - age) % self.length * self.num_envs + lane

    def ages(self, state: StorageState, ids: Array) -> Array:
        """How many ticks before the latest one these transitions were stored."""
        return (state.cursor - 1 - ids // self.num_envs) % self.length

    def gather_novelty(self, state: StorageState, ids: Int[Array, "B"], gamma: Number) -> Batch:
        """The same for one head, with novelty as the reward and windows that no action cuts."""
        assert state.records.visit is not None
        records = state.records._replace(reward=state.records.visit.novelty, visit=None)
        own = dataclasses.replace(self, gamma=gamma, n_step=min(self.n_step, NOVELTY_STEPS))
        batch = own.gather(state._replace(records=records), ids)
        return batch._replace(mask=jnp.ones((len(ids), 1), jnp.float32))

    def gather(self, state: StorageState, ids: Int[Array, "B"]) -> Batch:
        """The n-step transitions that begin at `ids`."""
        stored, (reward, discount, final) = state.records, self._returns(state, ids)

        def at_both_ends(packed: Array | None, count: int) -> Any:
            if packed is None:
                return None
            bits = jnp.stack([packed[ids, 0], packed[final, 1]], axis=1)
            return jnp.unpackbits(bits, axis=-1, count=count).astype(bool)

        legal = at_both_ends(stored.action_masks, self.spaces.actions.count)
        visit = jax.tree.map(lambda column: column[ids], stored.visit)
        if stored.visit:
            visit = visit._replace(next_cells=stored.visit.next_cells[final])
        stacked = observations.stack(self.spaces.observation, self.frame_stack)
        return Batch(
            obs=self._read(state, stored.rows[ids][:, :-1], stacked),
            action=stored.action[ids],
            reward=reward,
            discount=jnp.where(stored.terminal[final], 0.0, discount),
            next_obs=self._read(state, stored.rows[final][:, 1:], stacked),
            mask=stored.mask[ids],
            next_action_mask=None if legal is None else legal[:, 1],
            action_mask=None if legal is None else legal[:, 0],
            visit=visit,
            recalled=at_both_ends(stored.recalled, self.num_recalled),
        )

    def _returns(self, state: StorageState, ids: Int[Array, "B"]) -> tuple[Array, Array, Array]:
        """The discounted sum of each window's rewards, its last one's discount, and its last id."""
        stored, ahead = state.records, jnp.arange(self.n_step)[None]
        window = (ids[:, None] + ahead * self.num_envs) % self.capacity
        # The window closes at an episode's end, or at the latest step that has happened.
        latest = ahead == self.ages(state, ids)[:, None]
        closes = stored.terminal[window] | stored.ended[window] | latest
        if stored.visit:  # It also closes before an action that the heads would not have taken.
            closes |= stored.visit.off_policy[(window + self.num_envs) % self.capacity]
        extra_steps = jnp.where(closes, ahead, self.n_step - 1).min(axis=1)
        weights = jnp.append(1.0, jnp.float32(self.gamma) ** ahead[0, 1:])
        shares = jnp.where(ahead <= extra_steps[:, None], weights[None], 0.0)
        rewards, final = stored.reward[window], (ids + extra_steps * self.num_envs) % self.capacity
        total = (rewards * jnp.expand_dims(shares, range(2, rewards.ndim))).sum(axis=1)
        return total, weights[extra_steps], final

    def _drop_overwritten(
        self, state: StorageState, first_row: Array
    ) -> tuple[StorageState, Array | None]:
        """Drop the ticks that lost a frame to those written from `first_row` on.

        Only very short episodes make frames run out before records do, and only the oldest few
        ticks can be hit. Their ids are padded with `capacity`.
        """
        steps, spare = self._frame_counts
        if spare == steps:
            return state, None
        age = state.ticks - 1 - jnp.arange(self.frame_stack + 3)[:, None]
        ids = self.ids(state, age, jnp.arange(self.num_envs)[None])
        written = (state.next_row - first_row) % (steps + spare)
        lost = ((state.records.rows[ids] - first_row) % (steps + spare) < written).any(axis=-1)
        ticks = jnp.where(lost & (age > 0), age, state.ticks).min()
        return state._replace(ticks=ticks), jnp.where(age >= ticks, ids, self.capacity).ravel()

    def _write(
        self, state: StorageState, obs: Tree, where: Bool[Array, "E"]
    ) -> tuple[StorageState, Int[Array, "E"]]:
        """Append some environments' frames, and say which rows they took."""
        size, count = sum(self._frame_counts), jnp.cumsum(where, dtype=jnp.int32)
        row = jnp.where(where, (state.next_row + count - 1) % size, size)
        frames = jax.tree.map(
            lambda ring, new: put(ring, row, new.reshape(len(row), -1)), state.frames, obs
        )
        return state._replace(frames=frames, next_row=(state.next_row + count[-1]) % size), row

    def _read(self, state: StorageState, rows: Int[Array, "B F"], space: Tree) -> Tree:
        return jax.tree.map(
            lambda field, ring: ring[rows].reshape(len(rows), *field.shape), space, state.frames
        )


def put(ring: Array, places: Int[Array, "N"], values: Array) -> Array:
    """Write rows in place, but for those whose place is out of range."""
    if len(places) == 1:
        # XLA would rewrite a scatter of one row into a form for which it copies the whole ring.
        places, values = jnp.append(places, len(ring)), jnp.repeat(values, 2, axis=0)
    return ring.at[places].set(values, mode="drop")
