"""The devices at hand, and how to compile for them."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

# XLA's library convolutions and reductions lose to its own, and it shuns AVX-512 unless asked.
_CPU_OPTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_cpu_prefer_vector_width": 512,
}


def on_cpu() -> bool:
    """Whether computations run on the host's own cores."""
    return jax.default_backend() == "cpu"


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe() -> list[str]:
    """The kind of each device."""
    return [device.device_kind for device in jax.devices()]


def memory() -> int | None:
    """The bytes that an accelerator offers; None for the CPU, which uses the host's."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def memory_in_use() -> int | None:
    """The bytes taken on the first accelerator; None for the CPU."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_in_use")


def compile_all(lowered: dict[str, jax.stages.Lowered]) -> dict[str, Any]:
    """Compile programs side by side, with the compiler options that suit the learner."""
    options = _compiler_options()
    with ThreadPoolExecutor() as pool:
        programs = pool.map(lambda program: program.compile(options), lowered.values())
        return dict(zip(lowered, programs, strict=True))


@functools.cache
def _compiler_options() -> dict[str, Any] | None:
    if not on_cpu():
        return None
    try:
        jax.jit(lambda: 0, compiler_options=_CPU_OPTIONS).lower().compile()
    except jax.errors.JaxRuntimeError:
        return None  # This release of XLA has other options. They only ever changed the speed.
    return _CPU_OPTIONS
