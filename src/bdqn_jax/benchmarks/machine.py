"""What a reader of a report must know about the machine that it came from."""

import os
import platform
from typing import Any

import jax
import numpy as np

from bdqn_jax import api
from bdqn_jax.parallel import devices, hosts
from bdqn_jax.training.active import versions


def describe() -> dict[str, Any]:
    """The hardware, the software, and the options that change speed. It names no host or user."""
    return {
        "device": devices.describe()[0],
        "devices": jax.device_count(),
        "device_memory_gb": (devices.memory() or 0) / 1e9 or None,
        "runtime": " ".join(jax.devices()[0].client.platform_version.split()),
        "processes": hosts.count(),
        "cores": devices.cores(),
        "processor": platform.machine(),
        "system": platform.system(),
        **versions(),
        "xla_flags": os.environ.get("XLA_FLAGS") or None,
        "matmul_precision": jax.config.jax_default_matmul_precision,
    }


def resumes_exactly() -> bool:
    """Whether the default agent, stopped and resumed, ends bit for bit as if it had not been."""
    settings: Any = {"eval_every": 0, "log_every": 1_000, "parallel": "none", "progress": False}
    whole, part = (api.train("DeepSea-10", total_timesteps=n, **settings) for n in (1_600, 816))
    resumed = api.resume(part, total_timesteps=1_600, progress=False)
    weights = [run.policy().weights for run in (whole, resumed)]
    return jax.tree.all(jax.tree.map(np.array_equal, *weights))
