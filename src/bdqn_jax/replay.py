"""Replay on the device, updated in place, with each frame stored once.

Frames of all environments share one ring, in order of arrival; an episode's final observation
is a frame like any other. A transition holds the ring rows of its two observations, and the
actor reads its own observation through the same rows, so a sampled stack is what it saw.
Transitions form a second ring, of ticks, in which each environment has a time-ordered lane.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from bdqn_jax import spaces
from bdqn_jax.config import Config
from bdqn_jax.spaces import Space
from bdqn_jax.types import Batch, Key, Step, Tree

RECENT_TICKS = 16
"""Among recent transitions, the chance of an age is in proportion to 1 / (this + age)."""
SPARE_BYTES = 2**27
"""Room for episodes' first frames: at least this, or a frame for every 32 steps if more."""


class Transitions(NamedTuple):
    """N records: tick by tick, one for each environment. An observation has F frames."""

    rows: Int[Array, "N F+1"]
    """The observation's frames, then the frame that followed."""
    action: Int[Array, "N"]
    reward: Float[Array, "N *K"]
    """One for each head, if there is reward noise."""
    terminal: Bool[Array, "N"]
    ended: Bool[Array, "N"]
    mask: Float[Array, "N K"]


class ReplayState(NamedTuple):
    """The two rings and their cursors."""

    frames: Tree
    next_row: Int[Array, ""]
    current: Int[Array, "E F"]
    """The rows of each environment's present observation."""
    transitions: Transitions
    cursor: Int[Array, ""]
    size: Int[Array, ""]
    """How many of the latest ticks are whole, with all their frames."""


class Replay:
    """The pure functions of a replay buffer, for frames from `space`."""

    def __init__(self, space: Space, config: Config, spare_bytes: int = SPARE_BYTES) -> None:
        self.space, self.config = space, config
        self.lanes, self.stack = config.num_envs, config.frame_stack
        self.length = math.ceil(config.buffer_size / self.lanes)
        frame_bytes = sum(
            math.prod(field.shape) * np.dtype(field.dtype).itemsize
            for field in jax.tree.leaves(space)
        )
        # A tick adds a frame per environment, and another for each episode that starts.
        steps = (self.length + self.stack + 1) * self.lanes
        least = 2 * (self.stack + 2) * self.lanes
        spare = min(steps, max(steps // 32, spare_bytes // max(1, frame_bytes), least))
        self.capacity = steps + spare
        self.rewards_by_head = bool(config.reward_noise or config.relative_noise)
        self._recent = round(config.recent_fraction * config.batch_size)

    def init(self, first_obs: Tree) -> ReplayState:
        """An empty buffer in which each environment stands at its first observation."""
        shape = (self.length * self.lanes,)
        by_head = (*shape, self.config.num_heads)
        zero = jnp.zeros((), jnp.int32)
        transitions = Transitions(
            rows=jnp.zeros((*shape, self.stack + 1), jnp.int32),
            action=jnp.zeros(shape, jnp.int32),
            reward=jnp.zeros(by_head if self.rewards_by_head else shape, jnp.float32),
            terminal=jnp.zeros(shape, bool),
            ended=jnp.zeros(shape, bool),
            mask=jnp.zeros(by_head, jnp.float32),
        )
        state = ReplayState(
            frames=spaces.zeros(self._flat_space, self.capacity),
            next_row=zero,
            current=jnp.zeros((self.lanes, self.stack), jnp.int32),
            transitions=transitions,
            cursor=zero,
            size=zero,
        )
        return self._begin(state, first_obs, jnp.ones(self.lanes, bool))

    def observation(self, state: ReplayState) -> Tree:
        """What each environment sees now."""
        return self._read(state, state.current)

    def add(
        self, state: ReplayState, action: Int[Array, "E"], step: Step, mask: Float[Array, "E K"]
    ) -> ReplayState:
        """Record one tick."""
        first_row = state.next_row
        state, row = self._write(state, step.obs, jnp.ones(self.lanes, bool))
        rows = jnp.concatenate([state.current, row[:, None]], axis=1)
        places = self._place(state, -1, jnp.arange(self.lanes))
        record = Transitions(rows, action, step.reward, step.terminal, step.ended, mask)
        state = state._replace(
            current=rows[:, 1:],
            transitions=jax.tree.map(
                lambda ring, new: _put(ring, places, new),
                state.transitions,
                record,
            ),
            cursor=(state.cursor + 1) % self.length,
            size=jnp.minimum(state.size + 1, self.length),
        )
        return self._retire(self._begin(state, step.first_obs, step.ended), first_row, spared=1)

    def restart(self, state: ReplayState, first_obs: Tree) -> ReplayState:
        """Truncate every running episode, and begin new ones."""
        ended = state.transitions.ended.at[self._place(state, 0, jnp.arange(self.lanes))].set(True)
        state = state._replace(transitions=state.transitions._replace(ended=ended))
        begun = self._begin(state, first_obs, jnp.ones(self.lanes, bool))
        return self._retire(begun, state.next_row, spared=0)

    def sample(self, state: ReplayState, key: Key) -> Batch:
        """A batch of n-step transitions, uniform over those stored but for its recent part."""
        size, recent = self.config.batch_size, self._recent
        index = jax.random.randint(key, (size,), 0, state.size * self.lanes)
        age = index // self.lanes
        if recent:
            share = jax.random.uniform(jax.random.fold_in(key, 1), (recent,))
            young = RECENT_TICKS * ((1 + state.size / RECENT_TICKS) ** share - 1)
            age = age.at[:recent].set(jnp.minimum(young.astype(jnp.int32), state.size - 1))
        return self.gather(state, age=age, lane=index % self.lanes)

    def gather(self, state: ReplayState, *, age: Int[Array, "B"], lane: Int[Array, "B"]) -> Batch:
        """The n-step transitions that began `age` ticks before the latest one."""
        stored, gamma = state.transitions, self.config.gamma
        ahead = jnp.arange(self.config.n_step)[None]
        window = self._place(state, age[:, None] - ahead, lane[:, None])

        # The window closes at an episode's end, or at the latest step that has happened.
        closes = stored.terminal[window] | stored.ended[window] | (ahead == age[:, None])
        extra_steps = jnp.where(closes, ahead, self.config.n_step - 1).min(axis=1)
        weights = jnp.asarray(gamma ** np.arange(self.config.n_step), jnp.float32)
        shares = jnp.where(ahead <= extra_steps[:, None], weights[None], 0.0)
        rewards = stored.reward[window]
        first, final = window[:, 0], self._place(state, age - extra_steps, lane)
        return Batch(
            obs=self._read(state, stored.rows[first][:, :-1]),
            action=stored.action[first],
            reward=(rewards * jnp.expand_dims(shares, range(2, rewards.ndim))).sum(axis=1),
            discount=jnp.where(stored.terminal[final], 0.0, weights[extra_steps]),
            next_obs=self._read(state, stored.rows[final][:, 1:]),
            mask=stored.mask[first],
        )

    def _place(self, state: ReplayState, age: Array | int, lane: Array) -> Array:
        """Where an environment's record of `age` ticks ago is."""
        return (state.cursor - 1 - age) % self.length * self.lanes + lane

    def _retire(self, state: ReplayState, first_row: Array, spared: int) -> ReplayState:
        """Drop the ticks that lost a frame to those written from `first_row` on.

        Only very short episodes make frames run out before records do. Only the oldest few ticks
        can be hit, and the `spared` newest own the written frames.
        """
        age = state.size - 1 - jnp.arange(self.stack + 3)[:, None]
        rows = state.transitions.rows[self._place(state, age, jnp.arange(self.lanes)[None])]
        written = (state.next_row - first_row) % self.capacity
        lost = ((rows - first_row) % self.capacity < written).any(axis=-1)
        return state._replace(size=jnp.where(lost & (age >= spared), age, state.size).min())

    def _begin(self, state: ReplayState, first_obs: Tree, where: Bool[Array, "E"]) -> ReplayState:
        """Start episodes. The first frame fills the whole stack."""
        state, row = self._write(state, first_obs, where)
        return state._replace(current=jnp.where(where[:, None], row[:, None], state.current))

    def _write(
        self, state: ReplayState, obs: Tree, where: Bool[Array, "E"]
    ) -> tuple[ReplayState, Int[Array, "E"]]:
        """Append some environments' frames, and say which rows they took."""
        count = jnp.cumsum(where, dtype=jnp.int32)
        row = jnp.where(where, (state.next_row + count - 1) % self.capacity, self.capacity)
        frames = jax.tree.map(
            lambda ring, new: _put(ring, row, new.reshape(self.lanes, -1)),
            state.frames,
            obs,
        )
        next_row = (state.next_row + count[-1]) % self.capacity
        return state._replace(frames=frames, next_row=next_row), row

    def _read(self, state: ReplayState, rows: Int[Array, "B F"]) -> Tree:
        return jax.tree.map(
            lambda field, ring: ring[rows].reshape(len(rows), *field.stack(self.stack).shape),
            self.space,
            state.frames,
        )

    @property
    def _flat_space(self) -> Space:
        """Frames are stored flat, so that an accelerator need not pad their axes."""
        return jax.tree.map(lambda f: spaces.Field((math.prod(f.shape),), f.dtype), self.space)


def _put(ring: Array, places: Int[Array, "E"], values: Array) -> Array:
    """Write rows in place, but for those whose place is out of range."""
    if len(places) == 1:
        # XLA would rewrite a scatter of one row into a form for which it copies the whole ring.
        places, values = jnp.append(places, len(ring)), jnp.repeat(values, 2, axis=0)
    return ring.at[places].set(values, mode="drop")
