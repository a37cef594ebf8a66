"""What happens at each tick. Time is counted here, in Python's unbounded integers."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from bdqn_jax.settings.definitions import Config

BLOCK_SIZE = 32
"""About so many ticks or updates make a block: enough to hide the cost of its call."""


class Block(NamedTuple):
    """A stretch of steady learning: some `rounds`, each of so many `ticks` and then `updates`."""

    rounds: int
    ticks: int
    updates: int

    @property
    def pattern(self) -> np.ndarray:
        """How many updates follow each of its ticks."""
        return np.tile(np.int32([0] * (self.ticks - 1) + [self.updates]), self.rounds)

    def split(self, updates: np.ndarray) -> list[np.ndarray | None]:
        """A chunk's updates in pieces, with None for each piece that is this block."""
        pattern, pieces, start, done = self.pattern, [], 0, 0
        while start + len(pattern) <= len(updates):
            if np.array_equal(updates[start : start + len(pattern)], pattern):
                pieces += [updates[done:start], None]
                start = done = start + len(pattern)
            else:
                start += 1
        return [piece for piece in (*pieces, updates[done:]) if piece is None or len(piece)]


class Schedule:
    """Turns settings in environment steps into ticks."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._ratio = Fraction(config.steps_per_update).limit_denominator(10**6)
        self.last_tick = self.tick_at(config.total_timesteps)

    @property
    def block(self) -> Block | None:
        """None unless one of `num_envs` and `steps_per_update` is a multiple of the other."""
        ticks, updates = (self._ratio / self.config.num_envs).as_integer_ratio()
        rounds = max(1, BLOCK_SIZE // max(ticks, updates))
        return Block(rounds, ticks, updates) if min(ticks, updates) == 1 else None

    def tick_at(self, steps: int) -> int:
        """The first tick by which `steps` steps have been taken."""
        return -(-steps // self.config.num_envs)

    def updates_by(self, tick: int) -> int:
        """All updates up to the end of a tick."""
        steps = max(0, tick * self.config.num_envs - self.config.learning_starts)
        return steps * self._ratio.denominator // self._ratio.numerator

    def updates(self, done: int, ticks: int) -> np.ndarray:
        """How many updates follow each of the next `ticks` ticks, after `done` of them."""
        totals = [self.updates_by(tick) for tick in range(done, done + ticks + 1)]
        return np.diff(totals).astype(np.int32)

    def next_multiple(self, done: int, period: int) -> int:
        """The next tick that reaches a multiple of `period` steps; past the run if that is 0."""
        if not period:
            return self.last_tick + 1
        return self.tick_at((done * self.config.num_envs // period + 1) * period)

    def is_multiple(self, tick: int, period: int) -> bool:
        """Whether this tick reaches a multiple of `period` steps."""
        return tick > 0 and self.next_multiple(tick - 1, period) == tick
