"""Where a run's work goes: seeds side by side, or one learner across all devices.

State has a seed axis first. Under a data-parallel learner, what belongs to the actors
(environments and replay) has a shard axis after it. An actor is one seed's share of one device.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from bdqn_jax.config import Config
from bdqn_jax.errors import BdqnError
from bdqn_jax.sharding import devices, hosts
from bdqn_jax.types import Tree

Function = Callable[..., Any]

SPLIT_ABOVE = 2**16
"""Optimiser arrays with more values than this are split across a learner's devices."""

_SPLIT_SETTINGS = ("num_envs", "batch_size")
_VMAP = "local_seeds"


@dataclasses.dataclass(frozen=True)
class Placement:
    """The shape of one compiled call."""

    seeds: int = 1
    """Seeds in the call."""
    seed_devices: int = 1
    """Devices that share out those seeds."""
    shards: int = 1
    """Devices that make up each seed's learner."""

    @classmethod
    def choose(cls, config: Config) -> "Placement":
        """The placement that the settings ask for, or that suits this machine."""
        count, mode = jax.device_count(), config.parallel
        uneven = [name for name in _SPLIT_SETTINGS if getattr(config, name) % count]
        if mode == "none" and hosts.count() > 1:
            raise BdqnError("Several processes need parallel seeds or data, not none.")
        if mode == "auto" and config.num_seeds % count:
            mode = "data" if hosts.count() > 1 or (config.num_seeds == 1 and not uneven) else mode
        if mode == "data":
            _require_multiples(config, uneven, count)
            return cls(shards=count)
        if mode == "seeds" and config.num_seeds % count:
            _require_multiples(config, ["num_seeds"], count)
        used = max(n for n in range(1, count + 1) if config.num_seeds % n == 0)
        used = 1 if mode == "none" else used
        seeds = config.seeds_per_call or _seeds_per_call(config, used)
        if config.num_seeds % seeds or seeds % used:
            raise BdqnError(
                f"seeds_per_call ({seeds}) must divide num_seeds ({config.num_seeds}) and be a "
                f"multiple of the {used} device(s) in use. Change it, or leave it at 0."
            )
        return cls(seeds, used)

    def checked(self) -> "Placement":
        """This placement, if it can be repeated here: a saved run must go on as it was laid out."""
        count = jax.device_count()
        if self.device_count > count or (hosts.count() > 1 and self.device_count != count):
            raise BdqnError(
                f"This run's state is laid out for {self.device_count} device(s), and there are "
                f"{count} here. Resume it on {self.device_count}. Its policies load anywhere."
            )
        return self

    @property
    def device_count(self) -> int:
        """The devices that a call uses."""
        return self.seed_devices * self.shards

    def describe(self) -> str:
        """A phrase for the start of a run."""
        kind, total = devices.describe()[0], jax.device_count()
        where = f"{self.device_count} {kind} devices in {hosts.count()} process(es)"
        if self.shards > 1:
            return f"one data-parallel learner on {where}"
        if self.seed_devices > 1:
            return f"seeds spread over {where}"
        return f"one {kind} device" + (f" of {total} (see the parallel setting)" * (total > 1))

    def per_actor(self, config: Config) -> Config:
        """The settings as one actor sees them: its share of environments, batch and replay."""
        shares = {name: getattr(config, name) // self.shards for name in _SPLIT_SETTINGS}
        return dataclasses.replace(
            config, buffer_size=math.ceil(config.buffer_size / self.shards), **shares
        )

    def each_seed(self, function: Function) -> Function:
        """Map `function(own, *shared)` over the seed axis of `own`."""

        def vmapped(own: Tree, *shared: Tree) -> Tree:
            return jax.vmap(lambda one: function(one, *shared), axis_name=_VMAP)(own)

        local = vmapped if self.seeds > self.seed_devices else _singly(function)
        return local if self.seed_devices == 1 else self._spread(local, "seeds")

    def each_shard(self, function: Function) -> Function:
        """Within a seed, run `function(own, *shared)` on each device, without communication."""
        return function if self.shards == 1 else self._spread(_singly(function), "shards")

    def shard_ids(self) -> np.ndarray:
        """An `own` argument that tells each shard its number."""
        return np.arange(self.shards, dtype=np.int32).reshape(self.actor_axes[1:])

    def joined(self, batches: Tree) -> Tree:
        """Each shard's batch as one global batch. The rows stay where they are."""
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batches)

    def replicated(self, tree: Tree) -> Tree:
        """Arrays of which every shard holds the whole."""
        return lax.with_sharding_constraint(tree, NamedSharding(self.mesh, P()))

    def lockstep(self, counter: Tree) -> Tree:
        """A counter that all seeds share, made one value so that branches on it stay branches."""
        return lax.pmax(counter, _VMAP) if self.seeds > self.seed_devices else counter

    @property
    def actor_axes(self) -> tuple[int, ...]:
        """The leading axes of an actor's arrays."""
        return (self.seeds,) if self.shards == 1 else (self.seeds, self.shards)

    @property
    def local_actors(self) -> range:
        """The actors on this process, counted along the flattened actor axes."""
        each = self.seeds * self.shards // hosts.count()
        return range(hosts.index() * each, (hosts.index() + 1) * each)

    @functools.cached_property
    def mesh(self) -> Mesh:
        """The devices in use, process by process."""
        chosen = jax.local_devices()[: self.device_count]
        if len(chosen) < self.device_count:
            chosen = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
        return Mesh(np.reshape(chosen, (self.seed_devices, self.shards)), ("seeds", "shards"))

    @functools.cached_property
    def by_seed(self) -> NamedSharding:
        """The sharding of what each seed has once."""
        return NamedSharding(self.mesh, P("seeds"))

    @functools.cached_property
    def by_actor(self) -> NamedSharding:
        """The sharding of what each actor has."""
        return NamedSharding(self.mesh, P(*("seeds", "shards")[: len(self.actor_axes)]))

    def split(self, array: jax.ShapeDtypeStruct) -> NamedSharding:
        """The sharding of an optimiser's array: each device steps a slice of the parameters."""
        axes = [axis for axis, size in enumerate(array.shape) if axis and size % self.shards == 0]
        if self.shards == 1 or array.size <= SPLIT_ABOVE or not axes:
            return self.by_seed
        return NamedSharding(self.mesh, P("seeds", *[None] * (axes[0] - 1), "shards"))

    def from_actors(self, values: list[Tree]) -> Tree:
        """One value from each local actor, as arrays with the actor axes."""
        if len(values) == 1 and self.device_count == 1:
            return jax.tree.map(lambda array: array[None], values[0])

        def assemble(*arrays: np.ndarray) -> Any:
            local = np.stack(arrays) if self.shards == 1 else np.stack(arrays)[None]
            return jax.make_array_from_process_local_data(self.by_actor, local)

        return jax.tree.map(assemble, *values)

    def to_actors(self, array: jax.Array) -> np.ndarray:
        """The inverse of `from_actors` for one array: a row for each local actor."""
        if self.device_count == 1:
            return np.array(array)
        pieces = sorted(array.addressable_shards, key=lambda p: [s.start or 0 for s in p.index])
        local = np.concatenate([np.asarray(piece.data) for piece in pieces])
        return local.reshape(-1, *array.shape[len(self.actor_axes) :])

    def _spread(self, function: Function, axis: str) -> Function:
        def spread(own: Tree, *shared: Tree) -> Tree:
            specs = (P(axis), *[P()] * len(shared))
            return jax.shard_map(
                function, mesh=self.mesh, in_specs=specs, out_specs=P(axis), check_vma=False
            )(own, *shared)

        return spread


def fetch(tree: Tree) -> Tree:
    """A copy of whole arrays in every process's memory. All must call this at the same point."""
    if hosts.count() > 1:
        tree = multihost_utils.process_allgather(tree, tiled=True)
    return jax.tree.map(np.array, tree)  # A view would stop the buffer from being donated.


def _singly(function: Function) -> Function:
    """`vmap` over an axis of length 1, without the batched operations that it would bring."""

    def single(own: Tree, *shared: Tree) -> Tree:
        result = function(jax.tree.map(lambda x: lax.squeeze(x, [0]), own), *shared)
        return jax.tree.map(lambda x: lax.reshape(x, (1, *x.shape)), result)

    return single


def _seeds_per_call(config: Config, used: int) -> int:
    """All, on accelerators. On the CPU each core needs a call, and vmap only helps tiny ones."""
    if not devices.on_cpu() or used > 1:
        return config.num_seeds
    width = sum(config.torso_sizes) + config.num_heads * sum(config.hidden_sizes)
    tiny = config.backend in ("gymnax", "jax") and width * config.batch_size <= 2**14
    each, left_over = divmod(config.num_seeds, devices.cores())
    return each if tiny and not left_over else 1


def _require_multiples(config: Config, names: list[str], count: int) -> None:
    if names:
        sizes = " and ".join(f"{name} ({getattr(config, name)})" for name in names)
        raise BdqnError(
            f"{sizes} cannot be divided among {count} devices. "
            f"Use a multiple of {count}, or change the parallel setting."
        )
