"""Several processes as one run: joining them, and keeping them in step."""

import contextlib
import pickle
from collections.abc import Iterator
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from bdqn_jax.errors import BdqnError, LostProcessError

T = TypeVar("T")

HEARTBEAT_SECONDS = 30
"""A process that is silent for this long ends the others."""


def connect(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *,
    detect: bool = False,
) -> None:
    """Join the other processes of a run. Call it before anything else uses JAX.

    Give the first process's HOST:PORT, the process count and this one's id. Or let JAX `detect`
    them on Cloud TPU and Slurm, which may ask the cloud's metadata server.
    """
    if not detect and None in (coordinator, num_processes, process_id):
        raise BdqnError(
            "Give the coordinator, the number of processes and the process id together, "
            "or use --distributed to detect them on Cloud TPU or Slurm."
        )
    if coordinator is not None and not coordinator.rpartition(":")[2].isdigit():
        raise BdqnError(f"The coordinator must be HOST:PORT; got {coordinator!r}.")
    if num_processes is not None and process_id is not None and not 0 <= process_id < num_processes:
        raise BdqnError(f"The process id must be from 0 to {num_processes - 1}; got {process_id}.")
    try:
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            cluster_detection_method=None if detect else "deactivate",
            coordinator_bind_address=None if detect else coordinator,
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
    return jax.process_count()


def index() -> int:
    """This process's place among them."""
    return jax.process_index()


def is_first() -> bool:
    """Whether this process is the one that writes and prints."""
    return index() == 0


def share(value: T) -> list[T]:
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
