"""Each command: a call to the library, and its result as text."""

import datetime
import io
import os
import re
import sys
import uuid
from collections.abc import Callable, Sequence
from json import dumps
from pathlib import Path
from typing import Any

import jax
import tomli_w

import bdqn_jax as bdqn
from bdqn_jax.cli import printing
from bdqn_jax.parallel import hosts


def run(arguments: dict[str, Any]) -> None:
    """Carry out a parsed command line."""
    command = _COMMANDS[arguments.pop("command")]
    _cache_compilations()
    sys.path.append(os.getcwd())  # So that my_module:MyEnv-v0 can name a file that lies here.
    names = "coordinator", "num_processes", "process_id", "bind_address", "local_device_ids"
    joining = {name: arguments.pop(name) for name in names if name in arguments}
    if (detect := arguments.pop("distributed", False)) or joining:
        hosts.connect(**joining, detect=detect)
    text = command(**arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Labels and paths can hold anything.
    if hosts.is_first():
        print(text)


def _cache_compilations() -> None:
    """Keep compiled programs between commands, unless JAX has been told where to keep them."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ and os.access(root.parent, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(root / "bdqn_jax"))
        jax.config.update("jax_compilation_cache_max_size", 2**30)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _train(show_config: bool = False, **arguments: Any) -> Any:
    if not show_config:
        return printing.run(bdqn.train(**_with_run_dir(arguments)))
    settings = {k: v for k, v in arguments.items() if k not in ("run_dir", "resume")}
    return tomli_w.dumps(bdqn.resolve_config(**settings).as_dict()).rstrip()


def _sweep(grid: dict[str, list[Any]], env: list[str] | None = None, **arguments: Any) -> str:
    arguments = _with_run_dir(arguments, "sweep")
    return printing.run(
        bdqn.sweep(env[0] if env and len(env) == 1 else env or None, grid, **arguments)
    )


def _with_run_dir(arguments: dict[str, Any], name: str = "") -> dict[str, Any]:
    if "run_dir" in arguments or "resume" in arguments:
        return arguments
    name = re.sub(r"[^\w.-]+", "_", name or arguments.get("env", "run"))
    unique = f"{datetime.datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"
    return arguments | {"run_dir": Path("runs", f"{name}-{hosts.share(unique)[0]}")}


def _resume(run: str, **arguments: Any) -> str:
    arguments = _with_run_dir(arguments) if Path(run).is_file() else arguments
    return printing.run(bdqn.resume(run, **arguments))


def _evaluate(runs: list[str], json: bool = False, **arguments: Any) -> str:
    result = bdqn.evaluate(runs[0] if len(runs) == 1 else runs, **arguments)
    return _json(result) if json else printing.evaluation(result)


def _plot(runs: list[str], output: str | None = None, **arguments: Any) -> str:
    output = output or str(Path(runs[0], f"{arguments.get('kind', 'plot')}.png"))
    bdqn.plot(*runs, output=output, **arguments)
    return output


def _compare(runs: list[str], json: bool = False, format: str = "text", **arguments: Any) -> str:
    result = bdqn.compare(*runs, **arguments)
    for note in result["notes"]:
        print(note, file=sys.stderr)
    return result.format("json" if json else format)


def _bench(workloads: Sequence[str] = (), json: bool = False, **arguments: Any) -> str:
    result = bdqn.bench(*workloads, **arguments)
    return _json(result) if json else printing.bench(result)


def _json(result: Any) -> str:
    return dumps(result, indent=2)


_COMMANDS: dict[str, Callable[..., str]] = {
    "train": _train,
    "sweep": _sweep,
    "resume": _resume,
    "evaluate": _evaluate,
    "plot": _plot,
    "compare": _compare,
    "bench": _bench,
}
