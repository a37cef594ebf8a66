"""Where a run's work goes: seeds side by side, or one learner across all devices.

State has a seed axis first. A data-parallel learner is the ordinary agent on arrays whose
environments and batch are spread over the devices, so XLA adds the communication. Only its
replay is different: each device, or shard, keeps and samples its own.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from bdqn_jax.core.agent import Agent, AgentState, Components, Numbers
from bdqn_jax.core.learner import LearnerState
from bdqn_jax.errors import BdqnError
from bdqn_jax.parallel import devices, hosts
from bdqn_jax.parallel.replay import ShardedReplay
from bdqn_jax.settings.definitions import Config
from bdqn_jax.types import Tree

Function = Callable[..., Any]

SPLIT_ABOVE = 2**16
"""Optimiser arrays with more values than this are split across a learner's devices."""

LEAST_SHARD_BATCH = 256
"""With less of a batch than this for each device, `auto` does not spread one learner."""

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
        count, mode = hosts.device_count(), config.parallel
        uneven = [name for name in _SPLIT_SETTINGS if getattr(config, name) % count]
        if mode == "none" and hosts.count() > 1:
            raise BdqnError("Several processes need parallel seeds or data, not none.")
        if mode == "auto" and config.num_seeds % count:
            is_large = config.batch_size >= LEAST_SHARD_BATCH * count and not uneven
            mode = "data" if hosts.count() > 1 or (config.num_seeds == 1 and is_large) else mode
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

    @classmethod
    def side_by_side(cls, config: Config, count: int) -> "Placement":
        """The placement for `count` seeds of several runs. The last call may have room to spare."""
        used = 1 if config.parallel == "none" else min(count, hosts.device_count())
        step = config.seeds_per_call or used
        padded = dataclasses.replace(config, seed=0, num_seeds=-(-count // step) * step)
        return cls.choose(padded) if padded.num_seeds > 1 else cls()

    def checked(self) -> "Placement":
        """This placement, if it can be repeated here: a saved run must go on as it was laid out."""
        count = hosts.device_count()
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
        kind, total = devices.describe()[0], hosts.device_count()
        where = f"{self.device_count} {kind} devices in {hosts.count()} process(es)"
        if self.shards > 1:
            return f"one data-parallel learner on {where}"
        if self.seed_devices > 1:
            return f"seeds spread over {where}"
        return f"one {kind} device" + (f" of {total} (see the parallel setting)" * (total > 1))

    def wrap(self, agent: Agent) -> Agent:
        """The agent as one seed runs it here."""

        def components(numbers: Numbers) -> Components:
            parts = agent.components(numbers)
            return parts._replace(replay=ShardedReplay(parts.replay, self.mesh))  # type: ignore[arg-type]

        return agent if self.shards == 1 else dataclasses.replace(agent, components=components)

    def each_seed(self, function: Function) -> Function:
        """Map `function(own, *shared)` over the seed axis of `own`."""

        def local(own: Tree, *shared: Tree) -> Tree:
            if self.seeds > self.seed_devices:
                return jax.vmap(lambda one: function(one, *shared), axis_name=_VMAP)(own)
            # A vmap over one seed would only bring batched operations.
            result = function(jax.tree.map(lambda x: lax.squeeze(x, [0]), own), *shared)
            return jax.tree.map(lambda x: lax.reshape(x, (1, *x.shape)), result)

        def spread(own: Tree, *shared: Tree) -> Tree:
            specs = (P("seeds"), *[P()] * len(shared))
            return jax.shard_map(
                local, mesh=self.mesh, in_specs=specs, out_specs=P("seeds"), check_vma=False
            )(own, *shared)

        return local if self.seed_devices == 1 else spread

    def before_update(self, state: AgentState) -> AgentState:
        """Make the targets' age one value for all vmapped seeds, so that its branch stays one."""
        if self.seeds == self.seed_devices:
            return state

        def alike(learner: LearnerState) -> LearnerState:
            return learner._replace(target_age=lax.pmax(learner.target_age, _VMAP))

        explorer = state.explorer and state.explorer._replace(learner=alike(state.explorer.learner))
        return state._replace(learner=alike(state.learner), explorer=explorer)

    def after_update(self, state: AgentState) -> AgentState:
        """Each shard has stepped a slice of the parameters. Give every shard the whole."""
        if self.shards == 1:
            return state
        own, whole = state.learner, NamedSharding(self.mesh, P())
        copies = {name: getattr(own, name) for name in ("params", "target", "average")}
        return state._replace(learner=own._replace(**lax.with_sharding_constraint(copies, whole)))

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
    def by_env(self) -> NamedSharding:
        """The sharding of [S, E, ...], and of anything else that the shards share out."""
        return self.by_seed if self.shards == 1 else NamedSharding(self.mesh, P("seeds", "shards"))

    def placed(self, shapes: AgentState) -> AgentState:
        """An agent's shapes, with their shardings."""

        def split(array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            axes = [n for n, size in enumerate(array.shape) if n and size % self.shards == 0]
            if self.shards == 1 or array.size <= SPLIT_ABOVE or not axes:
                return array
            return on(
                NamedSharding(self.mesh, P("seeds", *[None] * (axes[0] - 1), "shards")), array
            )

        shapes = on(self.by_seed, shapes)
        acting, replay = on(self.by_env, (shapes.acting, shapes.replay))
        learner = shapes.learner._replace(opt_state=jax.tree.map(split, shapes.learner.opt_state))
        return shapes._replace(acting=acting, replay=replay, learner=learner)

    @property
    def local_devices(self) -> int:
        """How many of the devices in use are this process's."""
        return self.device_count // hosts.count()

    def local_envs(self, num_envs: int) -> tuple[range, int, int]:
        """What this process steps: the places of its seeds, which share of each, and its size."""
        if self.shards > 1:
            return range(1), hosts.index(), num_envs // hosts.count()
        each = self.seeds // hosts.count()
        return range(hosts.index() * each, (hosts.index() + 1) * each), 0, num_envs

    def from_local(self, values: list[Tree]) -> Tree:
        """One value for each of this process's seeds, as arrays of [S, E, ...]."""
        if len(values) == 1 and self.device_count == 1 and devices.on_cpu():  # No copy is needed.
            return jax.tree.map(lambda array: array[None], values[0])
        assemble = functools.partial(jax.make_array_from_process_local_data, self.by_env)
        return jax.tree.map(lambda *arrays: assemble(np.stack(arrays)), *values)

    def to_local(self, array: jax.Array) -> np.ndarray:
        """This process's part of an array of [S, E, ...]."""
        if self.device_count == 1:
            return np.array(array)
        pieces = sorted(array.addressable_shards, key=lambda p: [s.start or 0 for s in p.index])
        return np.concatenate([np.asarray(p.data) for p in pieces], axis=int(self.shards > 1))

    def joined(self, local: Tree) -> Tree:
        """Every process's arrays of [S, T, E], put together. All must call this together."""
        axis = -1 if self.shards > 1 else 0
        return jax.tree.map(lambda *each: np.concatenate(each, axis), *hosts.share(local))


def shardings_of(shapes: Tree) -> Tree:
    """Each leaf's sharding."""
    return jax.tree.map(lambda leaf: leaf.sharding, shapes)


def on(sharding: NamedSharding, shapes: Tree) -> Tree:
    """Shapes with a sharding."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)


def broadcast(values: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Values that every process has, broadcast into an array with a shape and a sharding."""
    whole = np.broadcast_to(np.asarray(values, like.dtype), like.shape)
    return jax.make_array_from_callback(like.shape, like.sharding, lambda at: np.array(whole[at]))


def fetch(tree: Tree) -> Tree:
    """A copy of whole arrays in every process's memory. All must call this at the same point."""
    if hosts.count() > 1:
        tree = multihost_utils.process_allgather(tree, tiled=True)
    elif not devices.on_cpu():
        jax.copy_to_host_async(tree)
    return jax.tree.map(np.array, tree)  # A view would stop the buffer from being donated.


def _seeds_per_call(config: Config, used: int) -> int:
    """All, on accelerators. On the CPU each core needs a call, and vmap only helps tiny ones."""
    if not devices.on_cpu() or used > 1:
        return config.num_seeds
    width = sum(config.torso_sizes) + config.num_heads * sum(config.hidden_sizes)
    tiny = config.backend in ("gymnax", "jax") and width * config.batch_size <= 2**14
    tiny &= not config.explorer  # Under vmap, every seed would pay for the largest plan.
    each, left_over = divmod(config.num_seeds, devices.cores())
    return each if tiny and not left_over else 1


def _require_multiples(config: Config, names: list[str], count: int) -> None:
    if names:
        sizes = " and ".join(f"{name} ({getattr(config, name)})" for name in names)
        raise BdqnError(
            f"{sizes} cannot be divided among {count} devices. "
            f"Use a multiple of {count}, or change the parallel setting."
        )
