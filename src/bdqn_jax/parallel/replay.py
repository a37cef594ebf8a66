"""A replay of which each device keeps and samples its own share, without communication."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from bdqn_jax.replay import Replay, ReplayState, Sample
from bdqn_jax.spaces import Sizes
from bdqn_jax.types import Key, Metrics, Transition, Tree


class ShardedReplay:
    """`Replay`'s functions, on all environments and a whole batch. Its state has a shard axis."""

    def __init__(self, whole: Replay, mesh: Mesh) -> None:
        self._mesh, self._count = mesh, mesh.shape["shards"]
        storage = dataclasses.replace(
            whole.storage,
            num_envs=whole.storage.num_envs // self._count,
            buffer_size=math.ceil(whole.storage.buffer_size / self._count),
        )
        self._share = dataclasses.replace(
            whole, storage=storage, batch_size=whole.batch_size // self._count
        )

    def init(self, key: Key, sizes: Sizes) -> ReplayState:
        """Empty shares."""
        share, keys = self._share, jax.random.split(key, self._count)
        own = {"num_envs": share.storage.num_envs, "capacity": sizes.capacity // self._count}
        sizes = dataclasses.replace(sizes, batch_size=share.batch_size, **own)
        return self._change(lambda key: share.init(key, sizes), keys, ())

    def add(self, state: ReplayState, step: Transition, mask: Array) -> ReplayState:
        """Each shard stores its own environments' steps."""
        return self._change(self._share.add, state, (step, mask))

    def truncate(self, state: ReplayState, where: Array) -> ReplayState:
        """End some environments' running episodes."""
        return self._change(self._share.truncate, state, (where,))

    def sample(self, state: ReplayState, key: Key, step: Array) -> Sample:
        """Each shard draws its own rows of the batch."""
        keys = jax.random.split(key, self._count)
        return self._each(
            lambda own, step: self._share.sample(own[0], own[1], step), (state, keys), (), step
        )

    def update(self, state: ReplayState, ids: Array, metrics: Metrics) -> ReplayState:
        """Each shard's sampler is told of its own rows."""

        def update(own: Tree, ids: Array, td_error: Array, q_taken: Array, *whole: Any) -> Tree:
            return self._share.sampler.update(
                own, ids, Metrics(whole[0], td_error, q_taken, whole[1])
            )

        rows = ids, metrics.td_error, metrics.q_taken
        sampler = self._change(update, state.sampler, rows, metrics.loss, metrics.extra)
        return state._replace(sampler=sampler)

    def _change(self, function: Callable[..., Tree], own: Tree, rows: Tree, *whole: Tree) -> Tree:
        """`_each`, for a function that gives a shard's state."""
        return self._each(
            lambda *given: jax.tree.map(lambda x: x[None], function(*given)), own, rows, *whole
        )

    def _each(self, function: Callable[..., Tree], own: Tree, rows: Tree, *whole: Tree) -> Tree:
        """Call `function(own, *rows, *whole)` on each shard, with its own part and its rows."""

        def local(own: Tree, rows: Tree, whole: Tree) -> Tree:
            return function(jax.tree.map(lambda x: x[0], own), *rows, *whole)

        specs = P("shards"), P("shards"), P()
        return jax.shard_map(
            local, mesh=self._mesh, in_specs=specs, out_specs=P("shards"), check_vma=False
        )(own, rows, whole)
