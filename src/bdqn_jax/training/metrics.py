"""What a run says of itself: metrics under CleanRL's tags, TensorBoard events, and a summary."""

import dataclasses
import importlib.metadata
import platform
from typing import Any

import numpy as np

from bdqn_jax.core.actors import Epsilon
from bdqn_jax.loops.seeds import Chunk, Seeds
from bdqn_jax.parallel import devices
from bdqn_jax.runs import tensorboard
from bdqn_jax.training.history import History
from bdqn_jax.training.hooks import Report

PACKAGES = ("bdqn-jax", "jax", "jaxlib", "flax", "optax", "rlax", "envpool", "gymnasium", "numpy")
POINTS_PER_REPORT = 8
"""TensorBoard gets each episode while they are few, and otherwise this many means a chunk."""


@dataclasses.dataclass
class Clock:
    """A run's time, from its very start."""

    tick: int = 0
    wall_seconds: float = 0.0
    compile_seconds: float = 0.0
    training_seconds: float = 0.0
    """Stepping and learning, without start-up, evaluation, logs or checkpoints."""


def speed(seeds: Seeds, chunk: Chunk) -> float:
    """Steps a second in a chunk, over all its seeds."""
    return chunk.ticks * seeds.config.num_envs * len(chunk.outcomes) / chunk.seconds


def of_chunk(seeds: Seeds, chunk: Chunk, seed: int) -> dict[str, float]:
    """A seed's metrics at the end of a chunk."""
    config, latest = seeds.config, chunk.outcomes[seed].metrics
    epsilon = Epsilon(config.epsilon_start, config.epsilon_end, config.epsilon_steps)
    metrics = {"charts/SPS": speed(seeds, chunk)}
    metrics["charts/epsilon"] = float(epsilon.at(np.float64(chunk.tick * config.num_envs)))
    metrics |= {f"exploration/{k}": v for k, v in chunk.outcomes[seed].exploration.items()}
    if seeds.schedule.updates_by(chunk.tick):
        metrics["losses/td_loss"] = float(latest.loss)
        metrics["losses/q_values"] = float(latest.q_taken.mean())
        metrics["ensemble/disagreement"] = float(latest.q_taken.std(axis=1).mean())
        metrics |= {f"objective/{name}": float(value) for name, value in latest.extra.items()}
    return metrics


def of_episodes(episodes: np.ndarray) -> dict[str, float]:
    """The means of some episodes."""
    names = ("return", "length") if len(episodes) else ()
    return {f"charts/episodic_{name}": float(episodes[name].mean()) for name in names}


def events(report: Report) -> bytes:
    """A report, for TensorBoard."""
    groups = [rows for rows in np.array_split(report.episodes, POINTS_PER_REPORT) if len(rows)]
    points = [(int(rows["step"][-1]), of_episodes(rows)) for rows in groups]
    others = {k: v for k, v in report.metrics.items() if not k.startswith("charts/episodic_")}
    return b"".join(tensorboard.scalars(*point) for point in [*points, (report.step, others)])


def summary(seeds: Seeds, histories: list[History], clock: Clock, finished: bool) -> dict[str, Any]:
    """The contents of summary.json."""
    steps = sum(history.step for history in histories)
    installed = (name for name in PACKAGES if any(importlib.metadata.distributions(name=name)))
    return {
        "finished": finished,
        "steps": clock.tick * seeds.config.num_envs,
        "updates": seeds.schedule.updates_by(clock.tick),
        "wall_seconds": clock.wall_seconds,
        "compile_seconds": clock.compile_seconds,
        "training_seconds": clock.training_seconds,
        "steps_per_second": steps / clock.training_seconds if steps else 0.0,
        "seeds": [history.summary() for history in histories],
        "versions": {"python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in installed},
        "devices": devices.describe(),
        "placement": seeds.loop.placement.describe(),
    }
