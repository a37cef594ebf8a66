"""Replay: the storage of transitions, and a sampler that chooses among them."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from bdqn_jax.replay.samplers import Sampler, Stored
from bdqn_jax.replay.storage import Storage, StorageState
from bdqn_jax.spaces import Sizes
from bdqn_jax.types import Batch, Key, Metrics, Number, Transition, Tree


class ReplayState(NamedTuple):
    """What is stored, and what the sampler keeps about it."""

    storage: StorageState
    sampler: Tree


class Sample(NamedTuple):
    """A batch and where it came from. Its masks include the sampler's weights."""

    batch: Batch
    ids: Int[Array, "B"]
    is_stored: Bool[Array, "B"]
    """False where the sampler named an id that holds no transition."""
    novelty: Batch | None
    """Every other row, with novelty as its reward."""


@dataclasses.dataclass(frozen=True)
class Replay:
    """The pure functions of a replay buffer."""

    storage: Storage
    sampler: Sampler
    batch_size: int
    novelty_gamma: Number = None

    def init(self, key: Key, sizes: Sizes) -> ReplayState:
        """An empty buffer."""
        return ReplayState(self.storage.init(), self.sampler.init(key, sizes))

    def add(self, state: ReplayState, step: Transition, mask: Float[Array, "E K"]) -> ReplayState:
        """Record a step of each environment, with each head's weight for it."""
        storage, ids, dropped = self.storage.add(state.storage, step, mask)
        sampler = self.sampler.add(state.sampler, ids)
        if dropped is not None:
            sampler = self.sampler.remove(sampler, dropped)
        return ReplayState(storage, sampler)

    def truncate(self, state: ReplayState, where: Bool[Array, "E"]) -> ReplayState:
        """End some environments' running episodes."""
        return state._replace(storage=self.storage.truncate(state.storage, where))

    def sample(self, state: ReplayState, key: Key, step: Float[Array, ""]) -> Sample:
        """Draw a batch, after `step` environment steps."""
        storage, held, lanes = self.storage, state.storage, self.storage.num_envs
        stored = Stored(
            held.ticks * lanes, lambda rank: storage.ids(held, *divmod(rank, lanes)), lanes, step
        )
        ids, weights = self.sampler.sample(state.sampler, key, stored, self.batch_size)
        is_stored = (ids >= 0) & (ids < storage.capacity) & (storage.ages(held, ids) < held.ticks)
        batch = storage.gather(held, ids)
        weights = jnp.where(is_stored, weights, 0)
        novelty = None
        if storage.cell_levels:
            novelty = storage.gather_novelty(held, ids[::2], self.novelty_gamma)
        return Sample(batch._replace(mask=batch.mask * weights[:, None]), ids, is_stored, novelty)

    def update(self, state: ReplayState, ids: Int[Array, "B"], metrics: Metrics) -> ReplayState:
        """Tell the sampler what an update found."""
        return state._replace(sampler=self.sampler.update(state.sampler, ids, metrics))
