"""Runs workloads, and reports their speed against the machine's limits."""

import contextlib
import time
from typing import Any

import jax
import numpy as np

from bdqn_jax import api
from bdqn_jax.benchmarks import limits, machine
from bdqn_jax.benchmarks.noise import Noise
from bdqn_jax.benchmarks.workloads import DEFAULT, WORKLOADS, Workload
from bdqn_jax.envs import survey
from bdqn_jax.envs.registry import Environment
from bdqn_jax.errors import BdqnError, suggestion
from bdqn_jax.loops.compiled import CompiledLoop
from bdqn_jax.loops.schedule import BLOCK_SIZE
from bdqn_jax.parallel import hosts
from bdqn_jax.parallel.placement import Placement
from bdqn_jax.runs import files
from bdqn_jax.settings.parsing import number, parse
from bdqn_jax.settings.recipe import Parts, Recipe
from bdqn_jax.training import memory

Row = dict[str, Any]

_ENDLESS = {"total_timesteps": 10**12, "epsilon_steps": 10**5, "eval_every": 0}


def bench(
    *workloads: str,
    seconds: float = 3.0,
    trace: files.PathLike | None = None,
    scaling: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Time each workload for about `seconds` of steady work, with `settings` changed.

    `scaling` times a learner-only workload on 1, 2, 4, ... devices. `trace` is a folder for a
    profile, which slows the work that it records.
    """
    names = workloads or (("update-atari",) if scaling else DEFAULT)
    seconds = _checked(names, seconds, scaling)
    dtype = "bfloat16" if settings.get("compute_dtype") == "bfloat16" else "float32"
    operations, bandwidth = limits.arithmetic(dtype), limits.bandwidth()
    found = machine.describe() | {"gflops": operations / 1e9, "gb_per_second": bandwidth / 1e9}
    if not (workloads or scaling) and hosts.count() == 1:
        found["resumes_exactly"] = machine.resumes_exactly()
    rows = []
    profile = jax.profiler.trace(files.local_path(trace)) if trace else contextlib.nullcontext()
    with hosts.watched(), profile:
        for name in names:
            if scaling:
                rows += [
                    {"workload": name} | r for r in _scaling(WORKLOADS[name], settings, seconds)
                ]
                continue
            with limits.peak_memory() as peak:
                row, recipe = _measure(WORKLOADS[name], settings, seconds)
            per_device = row["updates_per_second"] / row["devices"]
            update_operations, update_bytes = limits.update_cost(recipe)
            shares = {
                "peak_memory_mb": peak() / 1e6,
                "arithmetic_share": per_device * update_operations / operations,
                "bandwidth_share": per_device * update_bytes / bandwidth,
            }
            rows.append({"workload": name} | row | shares)
    return {"machine": found, "settings": {k: str(v) for k, v in settings.items()}, "results": rows}


def _checked(names: tuple[str, ...], seconds: Any, scaling: bool) -> float:
    for name in names:
        if name not in WORKLOADS:
            known = f" The workloads are {', '.join(WORKLOADS)}."
            raise BdqnError(f"There is no workload {name!r}.{suggestion(name, WORKLOADS) or known}")
        if scaling and WORKLOADS[name].env:
            raise BdqnError(f"Scaling times the learner alone. Use update-atari, not {name}.")
    try:
        return number(seconds, whole=False, above=0)
    except ValueError as expected:
        raise BdqnError(f"seconds must be {expected}; got {seconds!r}.") from None


def _measure(workload: Workload, settings: Row, seconds: float) -> tuple[Row, Recipe]:
    if workload.env:
        # Several processes cannot leave devices idle, so each device gets seeds of its own.
        seeds = workload.settings.get("num_seeds", 1) * (
            jax.device_count() if hosts.count() > 1 else 1
        )
        spread = {} if settings.get("parallel") == "data" else {"num_seeds": seeds}
        return _training(workload.env, workload.settings | _ENDLESS | spread | settings, seconds)
    env, recipe = _noise(workload, settings | {"num_envs": jax.device_count()})
    return _updates(env, recipe, Placement.choose(recipe.config), seconds), recipe


def _training(env: str, settings: Row, seconds: float) -> tuple[Row, Recipe]:
    """Time `train` from the moment that learning starts, with all its bookkeeping."""
    marks: dict[int, float] = {}

    def mark(report: Any) -> None:
        marks[report.step] = time.perf_counter()

    settings = {**settings, "time_limit": seconds}
    run = api.train(env, progress=False, callback=mark, **settings)
    config, marks = run.config, hosts.share(marks)[0]
    steps = [step for step in marks if step >= config.learning_starts - config.num_envs + 1]
    if len(steps) < 2:
        raise BdqnError("The workload ended before it had learned. Lower learning_starts.")
    speed = config.num_seeds * (steps[-1] - steps[0]) / (marks[steps[-1]] - marks[steps[0]])
    row = {
        "devices": Placement.choose(config).device_count,
        "updates_per_second": speed / config.steps_per_update,
        "steps_per_second": speed,
        "compile_seconds": run.summary["compile_seconds"],
    }
    return row, run.policy().model.recipe


def _noise(workload: Workload, settings: Row) -> tuple[Environment, Recipe]:
    env = Noise(workload.obs_shape, workload.num_actions)
    own = {"buffer_size": 4_096, "steps_per_update": jax.device_count() / BLOCK_SIZE}
    return survey.new_run(env, [parse(workload.settings | own), parse(settings)])


def _updates(env: Environment, recipe: Recipe, placement: Placement, seconds: float) -> Row:
    """Time sampling and updating in training's own program, with next to no acting."""
    loop = CompiledLoop(env, recipe, Parts(), placement)
    memory.require(loop, recipe.config.num_seeds, {})
    began = time.perf_counter()
    loop.compile(fresh=True)
    compile_seconds = time.perf_counter() - began
    seeds = recipe.config.seeds[: placement.seeds]
    group = loop.start(seeds, loop.init(seeds), 0, [])

    def timed(updates: np.ndarray) -> float:
        began = time.perf_counter()
        group.advance(updates.astype(np.int32), 0, range(len(seeds)))
        jax.block_until_ready(group.state)
        return max(hosts.share(time.perf_counter() - began))

    def work(count: int) -> np.ndarray:
        return np.tile(loop.block.pattern, count) if loop.block else np.array([count])

    timed(np.zeros(min(64, loop.max_ticks)))
    timed(work(1))
    count = 1
    while (elapsed := timed(work(count))) < seconds / 8:
        count *= 2
    updates = work(max(1, round(count * seconds / elapsed / 3)))
    speed = (
        placement.seeds * int(updates.sum()) / float(np.median([timed(updates) for _ in range(3)]))
    )
    sent = limits.bytes_sent(loop.programs["chunk"].as_text(), placement.device_count)
    return {
        "devices": placement.device_count,
        "updates_per_second": speed,
        "compile_seconds": compile_seconds,
        "sent_mb_per_update": sent / 1e6 if placement.shards > 1 else None,
    }


def _scaling(workload: Workload, settings: Row, seconds: float) -> list[Row]:
    """Weak scaling keeps each device's batch. Strong scaling shares out one device's."""
    total = jax.device_count()
    counts = sorted({2**n for n in range(jax.local_device_count().bit_length())} | {total})
    env, recipe = _noise(workload, settings | {"num_envs": total, "parallel": "data"})
    Placement.choose(recipe.config)  # It refuses a batch that the devices cannot share.
    rows: list[Row] = []
    for kind, count in [
        ("one device", 1),
        *((k, n) for k in ("weak", "strong") for n in counts[1:]),
    ]:
        size = recipe.config.batch_size * (count if kind == "weak" else 1)
        if size % count == 0:
            sizes = {"num_envs": count, "steps_per_update": count / BLOCK_SIZE}
            sized = recipe.with_settings(batch_size=size, num_seeds=1, **sizes)
            row: Row = {"scaling": kind, "batch": size}
            row |= _updates(env, sized, Placement(shards=count), seconds)
            first = rows[0] if rows else row
            samples = [r["batch"] * r["updates_per_second"] / r["devices"] for r in (row, first)]
            rows.append(row | {"efficiency": samples[0] / samples[1]})
    return rows
