"""What a run says of itself as it trains: metrics under CleanRL's tags, and TensorBoard events."""

from typing import Any

import numpy as np

from bdqn_jax.core.actors import Epsilon
from bdqn_jax.loops.schedule import Schedule
from bdqn_jax.loops.seeds import Chunk
from bdqn_jax.runs import tensorboard
from bdqn_jax.runs.logs import Rows
from bdqn_jax.settings.definitions import Config
from bdqn_jax.training.history import History
from bdqn_jax.training.hooks import Report

POINTS_PER_REPORT = 8
"""TensorBoard gets each episode while they are few, and otherwise this many means a chunk."""


def speed(config: Config, chunk: Chunk) -> float:
    """Steps a second in a chunk, over all its seeds."""
    return chunk.ticks * config.num_envs * len(chunk.outcomes) / chunk.seconds


def progress(histories: list[History], losses: list[Any]) -> dict[str, float]:
    """The means over seeds that the progress line shows, as far as they are known."""
    each = {
        "return": [history.recent_return for history in histories],
        "length": [history.recent_length for history in histories],
        "loss": losses,
        "new": [history.exploration.get("new_share") for history in histories],
    }
    known = {name: [x for x in values if x is not None] for name, values in each.items()}
    return {name: float(np.mean(values)) for name, values in known.items() if values}


def of_chunk(history: History, schedule: Schedule, chunk: Chunk) -> dict[str, float]:
    """A seed's metrics at the end of a chunk."""
    config, latest = history.config, chunk.outcomes[history.slot].metrics
    epsilon = Epsilon(config.epsilon_start, config.epsilon_end, config.epsilon_steps)
    metrics = {"charts/SPS": speed(config, chunk)}
    metrics["charts/epsilon"] = float(epsilon.at(np.float64(chunk.tick * config.num_envs)))
    metrics |= {f"exploration/{k}": v for k, v in history.exploration.items()}
    if schedule.updates_by(chunk.tick):
        metrics["losses/td_loss"] = float(latest.loss)
        metrics["losses/q_values"] = float(latest.q_taken.mean())
        metrics["ensemble/disagreement"] = float(latest.q_taken.std(axis=1).mean())
        metrics |= {f"objective/{name}": float(value) for name, value in latest.extra.items()}
    return metrics


def of_rows(rows: Rows) -> dict[str, float]:
    """The means of some episodes, and of their info."""
    info = rows.tables["info"]
    means = {x: float(info["value"][info["name"] == x].mean()) for x in dict.fromkeys(info["name"])}
    return _of_episodes(rows.tables["episodes"]) | {f"info/{k}": v for k, v in means.items()}


def _of_episodes(episodes: np.ndarray) -> dict[str, float]:
    """The means of some episodes."""
    names = ("return", "length") if len(episodes) else ()
    return {f"charts/episodic_{name}": float(episodes[name].mean()) for name in names}


def events(report: Report) -> bytes:
    """A report, for TensorBoard."""
    groups = [rows for rows in np.array_split(report.episodes, POINTS_PER_REPORT) if len(rows)]
    points = [(int(rows["step"][-1]), _of_episodes(rows)) for rows in groups]
    others = {k: v for k, v in report.metrics.items() if not k.startswith("charts/episodic_")}
    return b"".join(tensorboard.scalars(*point) for point in [*points, (report.step, others)])
