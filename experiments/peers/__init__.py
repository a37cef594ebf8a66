"""Other libraries, each in an environment of its own, and the scripts that measure them."""

import functools
import json
import subprocess
import venv
from pathlib import Path
from typing import Any

import jax

from bdqn_jax.parallel import devices

HOME = Path(__file__).parents[2] / ".peers"
_JAX = f"jax=={jax.__version__}"
PACKAGES = {
    "bsuite": ["bsuite==0.3.6", "dm-haiku", "optax", "rlax", _JAX],
    "rejax": ["rejax==0.1.3", "gymnax==0.0.9", _JAX],
    "torch": ["torch==2.16.0", "stable-baselines3==2.9.2", "sbx-rl==0.28.0", "envpool", _JAX],
}
"""Those that use JAX get the release that we run on."""


@functools.cache
def interpreter(home: str) -> Path:
    """The Python of a peer's own environment, installed on first use."""
    folder = HOME / f"{home}-{jax.__version__}"
    python, done = folder / "bin" / "python", folder / "installed.txt"
    if not done.exists():
        venv.create(folder, with_pip=True, clear=True)
        subprocess.run([python, "-m", "pip", "install", "-qq", *PACKAGES[home]], check=True)
        done.write_bytes(subprocess.check_output([python, "-m", "pip", "freeze"]))
    return python


def command(home: str, script: str, settings: dict[str, Any]) -> list[Any]:
    """What runs one of the scripts here. It is told our compiler options, which it may use."""
    given = {"compiler_options": devices.compiler_options()} | settings
    return [interpreter(home), "-W", "ignore", Path(__file__).with_name(script), json.dumps(given)]
