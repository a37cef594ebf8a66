"""Several processes as one run: joining them, and keeping them in step."""

import contextlib
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from bdqn_jax.errors import BdqnError, LostProcessError

HEARTBEAT_SECONDS = 30
"""A process that is silent for this long ends the others."""
_alone = threading.Event()


def connect(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *,
    detect: bool = False,
    bind_address: str | None = None,
    local_device_ids: Sequence[int] | None = None,
) -> None:
    """Join the other processes of a run. Call it before anything else uses JAX.

    Give the first process's HOST:PORT, the process count and this one's id. Or let JAX `detect`
    them on Cloud TPU and Slurm, which may ask the cloud's metadata server. The first process
    listens on `bind_address`, by default the coordinator's own. `local_device_ids` are the
    accelerators that this process takes.
    """
    if not detect and None in (coordinator, num_processes, process_id):
        raise BdqnError(
            "Give the coordinator, the number of processes and the process id together, "
            "or use --distributed to detect them on Cloud TPU or Slurm."
        )
    for name, address in (("coordinator", coordinator), ("bind address", bind_address)):
        if address is not None and not address.rpartition(":")[2].isdigit():
            raise BdqnError(f"The {name} must be HOST:PORT; got {address!r}.")
    if num_processes is not None and process_id is not None and not 0 <= process_id < num_processes:
        raise BdqnError(f"The process id must be from 0 to {num_processes - 1}; got {process_id}.")
    try:
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            local_device_ids=local_device_ids,
            cluster_detection_method=None if detect else "deactivate",
            coordinator_bind_address=bind_address or (None if detect else coordinator),
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
            shutdown_timeout_seconds=2 * HEARTBEAT_SECONDS,
        )
    except (ValueError, RuntimeError) as error:
        raise BdqnError(
            f"Could not join the other processes: {error} Outside Cloud TPU and Slurm, "
            "give --coordinator, --num-processes and --process-id."
        ) from error


def count() -> int:
    """How many processes take part."""
    return 1 if _alone.is_set() else jax.process_count()


def index() -> int:
    """This process's place among them."""
    return 0 if _alone.is_set() else jax.process_index()


def device_count() -> int:
    """The devices of all that take part."""
    return jax.local_device_count() if _alone.is_set() else jax.device_count()


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """The time during which this process works by itself, on its own devices."""
    _alone.set()
    try:
        yield
    finally:
        _alone.clear()


def is_first() -> bool:
    """Whether this process is the one that writes and prints."""
    return index() == 0


def share[T](value: T) -> list[T]:
    """Every process's value, in order. All must call this at the same point."""
    if count() == 1:
        return [value]
    data = pickle.dumps(value)
    longest = int(multihost_utils.process_allgather(np.int32(len(data))).max())
    padded = data.ljust(1 << max(12, longest.bit_length()), b"\0")  # Few sizes, few compilations.
    gathered = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [pickle.loads(row.tobytes()) for row in gathered]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Local work that all processes finish, or all abandon. It must not communicate."""
    try:
        yield
    except Exception as error:
        share(str(error) or type(error).__name__)
        raise
    for process, message in enumerate(share("")):
        if message:
            raise BdqnError(f"Process {process} failed: {message}")


def on_first[T](work: Callable[[], T]) -> T:
    """Work that the first process does alone. All get its result, or its failure."""
    with together():
        result: Any = work() if is_first() else None
    return share(result)[0]


def on_each[T](work: Callable[[int], T]) -> list[T]:
    """Local work that each process does, given its number. All get every result, or any failure."""
    with together():
        result = work(index())
    return share(result)


def divide[T](work: Callable[[list[Any]], list[T]], items: list[Any]) -> list[T]:
    """The results for all items, of which each process works on its share."""
    shares = on_each(lambda number: work(items[number :: count()]))
    return [shares[place % count()][place // count()] for place in range(len(items))]


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Report a failure to communicate as the loss of a process."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if count() == 1 or not any(word in str(error) for word in ("Gloo", "UNAVAILABLE", "NCCL")):
            raise
        raise LostProcessError(
            "Lost contact with another process. Start them all again to resume from the last "
            f"checkpoint. The cause: {str(error).splitlines()[0]}"
        ) from error
