"""Cells: which frames count as the same place, at several resolutions.

At the first level a cell is one exact frame, found by its hash. At each further level it is a ball
around a centre, whose radius comes from the frames' own statistics, so that no unit matters. At
half a step, the noisy sightings of one place fall together while its neighbours stay apart.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from bdqn_jax.networks.encoding import Encoder, FieldStatistics, one_hot
from bdqn_jax.networks.normalization import Statistics
from bdqn_jax.spaces import observations
from bdqn_jax.types import Tree

RADII = 0.5, 0.2, 0.6
"""Of the balls at each level: the first in typical steps, and the rest in standard deviations."""
BALLS = 1_024
"""The most at each level."""
MAX_WIDTH = 61
"""A frame with more elements is sketched into this many. A prime keeps clear of an image's rows."""
CHANCE_REPEATS = 12
"""An element repeats once it has been at one end of its range more often than this."""
PROBES = 8
NO_CELL = 2**30
"""Out of range for every table, so that it reads a default and writes nothing."""


class CellsState(NamedTuple):
    """The cells found so far. Each is a row of any table about them, in order of discovery."""

    slots: UInt32[Array, "slots 2"]
    """A hash table of exact frames: each slot's hash, 0 if it is free, and its cell."""
    centres: Float[Array, "balls D"]
    counts: Int[Array, "L"]
    """How many cells each level has."""
    points: Statistics
    steps: Statistics


@dataclasses.dataclass(frozen=True)
class Cells:
    """Finds and adds the cells of single frames. L is the number of levels."""

    encoder: Encoder
    exact: int
    """The most exact cells."""

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """The room at each level. Categories have no neighbours, and so no balls."""
        balls = () if all(field.sizes for field in self.encoder.fields) else RADII
        return np.array([self.exact, *[BALLS] * len(balls)], np.int32)

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """Each level's first row."""
        return np.cumsum(self.sizes, dtype=np.int32) - self.sizes

    @property
    def fine_levels(self) -> int:
        """The first levels, whose cells are smaller than a step and so may stand for states."""
        return min(len(self.sizes), 2)

    @property
    def fine_rows(self) -> int:
        """The rows of those levels."""
        return int(self.sizes[: self.fine_levels].sum())

    def init(self) -> CellsState:
        """No cells."""
        width = self._points({}, observations.zeros(self.encoder.space, 1)).shape[1]
        return CellsState(
            slots=jnp.zeros((2 * self.exact + PROBES, 2), jnp.uint32),
            centres=jnp.zeros((self.sizes[1:].sum(), width), jnp.float32),
            counts=jnp.zeros(len(self.sizes), jnp.int32),
            points=Statistics.empty(width),
            steps=Statistics.empty(width),
        )

    def find(self, state: CellsState, statistics: FieldStatistics, obs: Tree) -> Int[Array, "B F"]:
        """Each frame's cell at the fine levels, or `NO_CELL`."""
        found = self._probe(state, hashes(obs))[0][:, None]
        if self.fine_levels == 1:
            return found
        nearest = self._nearest(state, self._points(statistics, obs), levels=1)
        return jnp.concatenate([found, nearest], axis=1)

    def add(
        self,
        state: CellsState,
        statistics: FieldStatistics,
        visits: Float[Array, "rows"],
        obs: Tree,
        next_obs: Tree,
        first: Bool[Array, "E"],
    ) -> tuple[CellsState, Array, Int[Array, "2 E L"]]:
        """Count a visit to each `next_obs`, and to each `obs` that is `first` in its episode.

        Gives the next state, the cells' `visits`, and both frames' cells. A full level adds none.
        """
        both = jax.tree.map(lambda *pair: jnp.concatenate(pair), obs, next_obs)
        counted = jnp.concatenate([first, jnp.ones_like(first)])
        state, cells = self._add_exact(state, hashes(both), counted)
        if len(self.sizes) > 1:
            x = self._points(statistics, both)
            before, after = jnp.split(x, 2)
            state = state._replace(
                points=state.points.updated(jnp.concatenate([before, after])),
                steps=state.steps.updated(after - before),
            )
            state, balls = self._add_balls(state, x, counted)
            cells = jnp.concatenate([cells, balls], axis=1)
        visited = jnp.where(counted[:, None], cells, NO_CELL)
        visits = visits.at[visited].add(1, mode="drop")
        if len(self.sizes) > 1:  # A centre is the mean of its visits. An unused one is still 0.
            rows = visited[:, 1:] - self.exact
            pull = (x[:, None] - state.centres[rows]) / visits[visited[:, 1:], None]
            state = state._replace(centres=state.centres.at[rows].add(pull, mode="drop"))
        return state, visits, cells.reshape(2, len(first), -1)

    def _probe(self, state: CellsState, keys: Array) -> tuple[Int[Array, "B"], Int[Array, "B"]]:
        """Each hash's cell, and the first free slot that it could take."""
        slots = ((keys >> 1) % (2 * self.exact)).astype(jnp.int32)[:, None] + np.arange(PROBES)[
            None
        ]
        held, cells = jnp.moveaxis(state.slots[slots], -1, 0)
        found = jnp.where(held == keys[:, None], cells.astype(jnp.int32), NO_CELL).min(axis=1)
        return found, jnp.where(held == 0, slots, NO_CELL).min(axis=1)

    def _add_exact(
        self, state: CellsState, keys: Array, counted: Array
    ) -> tuple[CellsState, Array]:
        found, slot = self._probe(state, keys)
        is_new = counted & (found == NO_CELL) & (slot != NO_CELL)
        new = self._numbered(0, state.counts[0], is_new, slot[:, None] == slot[None])
        entries = jnp.stack([keys, new.astype(jnp.uint32)], axis=1)
        state = state._replace(
            slots=state.slots.at[jnp.where(new == NO_CELL, new, slot)].set(entries, mode="drop"),
            counts=state.counts.at[0].add((new != NO_CELL).sum()),
        )
        joined = jnp.where(keys[:, None] == keys[None], new[None], NO_CELL).min(axis=1)
        return state, jnp.minimum(found, joined)[:, None]

    def _add_balls(self, state: CellsState, x: Array, counted: Array) -> tuple[CellsState, Array]:
        found = self._nearest(state, x, len(RADII))
        apart = _squared_distances(state, x, jnp.stack([x] * len(RADII)))
        near = (apart <= 1) | jnp.eye(len(x), dtype=bool)[None]
        is_new = counted[None] & (found.T == NO_CELL)
        levels = jnp.arange(1, len(self.sizes))
        new = jax.vmap(self._numbered)(levels, state.counts[1:], is_new, near)
        joined = jnp.where(near, new[:, None], NO_CELL).min(axis=2).T
        counts = state.counts.at[1:].add((new != NO_CELL).sum(axis=1))
        return state._replace(counts=counts), jnp.where(found == NO_CELL, joined, found)

    def _numbered(self, level: Array | int, count: Array, is_new: Array, clash: Array) -> Array:
        """The cells of new frames, while there is room. Of those that `clash`, the first wins."""
        earlier = jnp.tri(len(is_new), k=-1, dtype=bool)
        wins = is_new & ~(clash & is_new[None] & earlier).any(axis=1)
        place = count + (wins[None] & earlier).sum(axis=1)
        fits = wins & (place < jnp.asarray(self.sizes)[level])
        return jnp.where(fits, jnp.asarray(self.starts)[level] + place, NO_CELL)

    def _nearest(self, state: CellsState, x: Array, levels: int) -> Int[Array, "B levels"]:
        squares = _squared_distances(
            state, x, state.centres.reshape(-1, BALLS, x.shape[1])[:levels]
        )
        # Positive floats sort like their bits. With the index in the lowest ones, a plain minimum
        # finds it, far sooner than argmin.
        places = np.arange(BALLS, dtype=np.int32)[None, None]
        ranked = squares.view(jnp.int32) & -BALLS | places
        best = jnp.where(places < state.counts[1 : 1 + levels, None, None], ranked, 2**31 - 1).min(
            2
        )
        inside = best <= np.float32(1).view(np.int32)
        return jnp.where(inside, self.starts[1 : 1 + levels, None] + best % BALLS, NO_CELL).T

    def _points(self, statistics: FieldStatistics, obs: Tree) -> Float[Array, "B D"]:
        """A frame's elements; or if they are many, sums of them under fixed random signs."""
        if len(self.sizes) == 1:
            return jnp.zeros((len(jax.tree.leaves(obs)[0]), 1), jnp.float32)
        pairs = zip(self.encoder.fields, jax.tree.leaves(obs), strict=True)
        x = _joined([one_hot(field, array) if field.sizes else array for field, array in pairs])
        if x.shape[1] <= MAX_WIDTH:
            return x
        x = _joined(jax.tree.leaves(self.encoder(statistics, obs)))
        signs = 1 - 2 * (_mixed(jnp.arange(x.shape[1], dtype=jnp.uint32)) & 1).astype(jnp.float32)
        x = jnp.pad(x * signs[None], [(0, 0), (0, -x.shape[1] % MAX_WIDTH)])
        return x.reshape(len(x), -1, MAX_WIDTH).sum(axis=1)


def hashes(obs: Tree) -> UInt32[Array, "B"]:
    """An odd number for each of a batch, that depends on all its bits."""
    arrays = [jnp.reshape(x, (len(x), -1)) for x in jax.tree.leaves(obs)]
    words = [x if x.itemsize == 4 else x.astype(jnp.float32) for x in arrays]
    x = jnp.concatenate([x.view(jnp.uint32) for x in words], axis=1)
    salt = _mixed(jnp.arange(1, 1 + x.shape[1], dtype=jnp.uint32))
    return _mixed(x ^ salt[None]).sum(axis=1, dtype=jnp.uint32) | 1


def _mixed(x: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """MurmurHash3's finaliser: a bijection in which each bit changes about half the others."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def _joined(arrays: list[Array]) -> Float[Array, "B D"]:
    return jnp.concatenate([x.reshape(len(x), -1).astype(jnp.float32) for x in arrays], axis=1)


def _squared_distances(
    state: CellsState, x: Float[Array, "N D"], y: Float[Array, "levels M D"]
) -> Float[Array, "levels N M"]:
    """In each level's radii.

    An element that jumps about, and never has the same value twice, is likely to be noise. Beside
    others it weighs little. One that does repeat has the whole of the first radius to itself.
    """
    spread, mean = state.points.deviation, state.points.mean[None, None]
    step = jnp.maximum(jnp.hypot(state.steps.mean, state.steps.deviation), 0.01 * spread)
    repeats = state.points.at_ends.max(axis=0) > CHANCE_REPEATS
    correlation = jnp.where(repeats, 1, 1 - jnp.square(step / spread) / 2)
    weight = jnp.where(spread > 0, jnp.clip(2 * correlation, 0.5, 1) ** 8, 0)
    share = jnp.sqrt(weight / weight.sum())
    gains = [jnp.where(repeats, 1, share) / step, share / spread, share / spread]
    gain = jnp.stack([jnp.where(spread > 0, gains[n] / RADII[n], 0) for n in range(len(y))])[
        :, None
    ]
    x, y = (x[None] - mean) * gain, (y - mean) * gain
    products = jnp.einsum("lnd,lmd->lnm", x, y, precision=lax.Precision.HIGHEST)
    return jnp.abs((x**2).sum(axis=2)[:, :, None] + (y**2).sum(axis=2)[:, None] - 2 * products)
