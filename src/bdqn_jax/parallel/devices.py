"""The devices at hand, and how to compile for them."""

import functools
import os
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

# XLA's library convolutions and reductions lose to its own, and it shuns AVX-512 unless asked.
# LLVM's higher levels take half as long again, and give these loops no speed.
_CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_cpu_prefer_vector_width": 512,
    "xla_backend_optimization_level": 1,
}


def on_cpu() -> bool:
    """Whether computations run on the host's own cores."""
    return jax.default_backend() == "cpu"


def on_gpu() -> bool:
    """Whether the host drives loops, and so waits at each turn of one of unknown length."""
    return jax.default_backend() == "gpu"


def cores() -> int:
    """The cores that this process may use."""
    return os.process_cpu_count() or 1


def describe() -> list[str]:
    """The kind of each device."""
    return [device.device_kind for device in jax.devices()]


def memory() -> int | None:
    """The bytes that an accelerator offers; None for the CPU, which uses the host's."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def memory_in_use() -> int | None:
    """The bytes taken on the first accelerator; None for the CPU."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_in_use")


def compile_all(lowered: dict[str, jax.stages.Lowered], brief: Container[str]) -> dict[str, Any]:
    """Compile programs side by side. The `brief` ones are not worth optimising."""

    def compile_one(name: str) -> Any:
        hasty: Any = {"xla_backend_optimization_level": 0} if name in brief and on_cpu() else {}
        return lowered[name].compile(options | hasty)

    options = compiler_options()
    with ThreadPoolExecutor() as pool:
        return dict(zip(lowered, pool.map(compile_one, lowered), strict=True))


@functools.cache
def compiler_options() -> dict[str, Any]:
    """Those of our options that XLA knows and `XLA_FLAGS` leaves open. They are only for speed."""

    def is_open(name: str) -> bool:
        if name in os.environ.get("XLA_FLAGS", ""):
            return False
        try:
            jax.jit(lambda: 0).lower().compile({name: _CPU_OPTIONS[name]})
        except jax.errors.JaxRuntimeError:
            return False
        return True

    return {name: value for name, value in _CPU_OPTIONS.items() if on_cpu() and is_open(name)}
