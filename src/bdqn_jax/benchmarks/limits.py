"""What one device can do at best, and the least that an update asks of it."""

import contextlib
import math
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import psutil

from bdqn_jax.parallel import devices
from bdqn_jax.settings.build import Builder
from bdqn_jax.settings.recipe import Parts, Recipe
from bdqn_jax.spaces import observations
from bdqn_jax.types import Batch

_COLLECTIVE = re.compile(
    r"= (.+?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-done)?\("
)


def arithmetic(dtype: str) -> float:
    """Operations a second in a large matrix product."""
    side = 1_536 if devices.on_cpu() else 8_192
    square = jnp.full((side, side), 1 / side, dtype)
    product = jax.jit(lambda x: jnp.dot(x, x, preferred_element_type=jnp.float32).astype(dtype))
    return 2 * side**3 / _fastest(product, square)


def bandwidth() -> float:
    """Bytes a second, read and written, through an array far larger than any cache."""
    array = jnp.zeros(2**26 if devices.on_cpu() else 2**28, jnp.float32)
    return 2 * array.nbytes / _fastest(jax.jit(lambda x: x + 1, donate_argnums=0), array)


def _fastest(function: Callable[[Any], Any], array: Any) -> float:
    times = []
    for _ in range(6):
        began = time.perf_counter()
        array = jax.block_until_ready(function(array))
        times.append(time.perf_counter() - began)
    return min(times)


def update_cost(recipe: Recipe) -> tuple[float, int]:
    """An update's operations, and its bytes: all state read, and what changes written, once.

    Of a table with a row for each state or cell, only a batch's rows need be touched.
    """
    learner, size = Builder(recipe, Parts()).learner(), recipe.config.batch_size
    state = jax.eval_shape(lambda key: learner.init(key, recipe.sizes), jax.random.PRNGKey(0))
    obs = jax.eval_shape(lambda: observations.zeros(learner.q.network.encoder.space, size))
    row, by_head = jnp.zeros(size), jnp.zeros((size, recipe.config.num_heads))
    batch = Batch(obs, row.astype(int), by_head, row, obs, by_head)
    moved = jax.tree.leaves((state, batch, state.params, state.opt_state))
    costs = jax.jit(learner.update).lower(state, batch).cost_analysis()
    operations = (costs or {}).get("flops", math.nan)
    tables = state.params.table, state.params.cell_values, state.cells and state.cells.slots
    lengths = {len(table) for table in jax.tree.leaves(tables)}
    shares = (min(1, size / len(x)) if x.ndim and len(x) in lengths else 1 for x in moved)
    sizes = (array.size * array.dtype.itemsize for array in moved)
    return operations, round(math.sumprod(shares, sizes))


def collectives(program: str) -> list[tuple[str, int]]:
    """Each operation between devices in a compiled program's text, and its result's bytes."""
    return [(kind, _bytes(shapes)) for shapes, kind in _COLLECTIVE.findall(program)]


def bytes_sent(program: str, count: int) -> float:
    """What each of `count` devices in a ring sends, if each collective in a program runs once."""
    others = (count - 1) / count
    factors = {"all-reduce": 2 * others, "reduce-scatter": count - 1, "collective-permute": 1}
    return sum(factors.get(kind, others) * size for kind, size in collectives(program))


def _bytes(shapes: str) -> int:
    return sum(
        math.prod(map(int, re.findall(r"\d+", dimensions))) * int(bits or 8) // 8
        for bits, dimensions in re.findall(r"\b(?:pred|b?f|s|u)(\d*)\[([\d,]*)\]", shapes)
    )


@contextlib.contextmanager
def peak_memory() -> Iterator[Callable[[], int]]:
    """Watches the memory in use: the process's on the CPU, and otherwise the first device's."""
    samples, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            samples.append(devices.memory_in_use() or psutil.Process().memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield lambda: max(samples)
    finally:
        done.set()
        watcher.join()
