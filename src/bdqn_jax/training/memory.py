"""Refuses a run that cannot fit, before anything is allocated."""

import math
from pathlib import Path
from typing import Any

import jax
import psutil

from bdqn_jax.errors import BdqnError
from bdqn_jax.loops.base import Loop
from bdqn_jax.parallel import devices
from bdqn_jax.types import Tree

OWN_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
"""By the name of the hierarchy: version 2 has none."""


def size(shapes: Tree, per_device: bool = False) -> int:
    """The bytes in some arrays, or in one device's share of them."""
    return sum(
        math.prod(x.sharding.shard_shape(x.shape) if per_device else x.shape) * x.dtype.itemsize
        for x in jax.tree.leaves(shapes)
    )


def seeds_that_fit(loop: Loop) -> int:
    """How many seeds' states this process's devices have room for."""
    room = devices.memory()
    room = _host_room() if room is None else room * jax.local_device_count()
    return room * loop.placement.seeds // size(loop.shapes)


def require(loop: Loop, seeds: int, programs: dict[str, Any], threads: int = 1) -> None:
    """Check that so many seeds fit, with the scratch space of the programs compiled so far."""
    calls = -(-seeds // loop.placement.seeds)
    scratch = max((p.memory_analysis().temp_size_in_bytes for p in programs.values()), default=0)
    needed = calls * size(loop.shapes, per_device=True) + min(calls, threads) * scratch
    replay = calls * size(loop.shapes.agent.replay, per_device=True)
    room = devices.memory()
    if room is None:  # All of this process's devices live in the host's memory.
        sharing = loop.placement.local_devices
        needed, replay, room = needed * sharing, replay * sharing, _host_room()
    if needed > room:
        mend = "buffer_size" if replay > needed / 2 else "num_heads, the layers' sizes, batch_size"
        raise BdqnError(
            f"This run needs {needed / 1e9:,.1f} GB of memory for all its seeds "
            f"({replay / 1e9:,.1f} GB of it replay), but {room / 1e9:,.1f} GB is available. "
            f"Lower {mend} or num_seeds."
        )


def _host_room() -> int:
    """Free memory, within the limits of this process's cgroup and of all that enclose it."""
    groups = {"": "/", "memory": "/"}
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        groups |= dict.fromkeys(controllers.split(","), path)
    rooms, used = [psutil.virtual_memory().available], psutil.Process().memory_info().rss
    for hierarchy, name in _LIMIT_FILES.items():
        own = Path(groups[hierarchy].lstrip("/"))
        for file in (CGROUP_ROOT / hierarchy / each / name for each in (own, *own.parents)):
            if file.exists() and (limit := file.read_text().strip()).isdigit():
                rooms.append(int(limit) - used)
    return min(rooms)
