"""One seed's record, kept on the host: its episodes, evaluations and policies."""

from typing import Any

import numpy as np

from bdqn_jax.envs.jax_env import JaxEnv, Task
from bdqn_jax.loops.base import Trace
from bdqn_jax.loops.evaluation import Scores
from bdqn_jax.policy import Policy
from bdqn_jax.runs import tables
from bdqn_jax.runs.logs import Rows
from bdqn_jax.settings.recipe import Recipe

RECENT = 20
"""Episodes in the running mean of returns."""


class History:
    """A seed so far. A `stop` rule is given this, and should only read it."""

    def __init__(self, seed: int, recipe: Recipe, jax_env: JaxEnv | None, slot: int = 0) -> None:
        self.seed, self.recipe, self.config, self._jax_env = seed, recipe, recipe.config, jax_env
        self.slot = slot
        """Its place among all the seeds that train together."""
        self.step = 0
        self.evaluated_at = 0
        """The step of the latest evaluation."""
        self.stopped = False
        self.tally = 0.0
        """The sum of a `JaxEnv`'s `tally` over the training episodes."""
        self.first_reward_at: int | None = None
        """The step of the first positive reward in training."""
        self.exploration: dict[str, float] = {}
        """The explorer's latest report."""
        self.probes: list[dict[str, Any]] = []
        self.visits: np.ndarray | None = None
        self.policies: dict[str, Policy] = {}
        """The last policy, and the best once there has been an evaluation."""
        self.tables = {name: tables.Table(dtype) for name, dtype in tables.DTYPES.items()}
        self._best_return = -np.inf
        self._logged_probes = 0
        self._running_returns: np.ndarray
        self._running_lengths: np.ndarray
        self.drop_running()

    @property
    def episodes(self) -> np.ndarray:
        """The finished training episodes."""
        return self.tables["episodes"].rows

    @property
    def evaluations(self) -> np.ndarray:
        """A row for each policy at each evaluation."""
        return self.tables["evaluations"].rows

    @property
    def votes(self) -> np.ndarray:
        """The evaluations of the vote."""
        return self.evaluations[self.evaluations["policy"] == "vote"]

    @property
    def recent_return(self) -> float | None:
        """The mean of the latest training returns."""
        return float(self.episodes["return"][-RECENT:].mean()) if len(self.episodes) else None

    @property
    def recent_length(self) -> float | None:
        """The mean length of those episodes."""
        return float(self.episodes["length"][-RECENT:].mean()) if len(self.episodes) else None

    @property
    def solved_at(self) -> int | None:
        """The episode at which a built-in task's criterion was met."""
        task = self._jax_env
        return (
            task.solved_at(self.episodes["return"], self.votes) if isinstance(task, Task) else None
        )

    def add_steps(self, trace: Trace) -> None:
        """Take in a chunk, as arrays of [T, E]."""
        ticks, envs = trace.ended.shape
        # Number each environment's episodes. Sums start from the carried ones and run in order
        # of time, so a return does not depend on where chunks begin.
        ended = trace.ended
        counts = ended.sum(axis=0) + 1
        first = np.cumsum(counts) - counts
        episode = first + np.cumsum(ended, axis=0) - ended
        ids = np.concatenate([first, episode.ravel()])
        returns, lengths = (
            np.bincount(ids, np.concatenate([carried, new.ravel()]), counts.sum())
            for carried, new in [
                (self._running_returns, trace.reward),
                (self._running_lengths, np.ones_like(ended)),
            ]
        )
        self._running_returns = returns[first + counts - 1]
        self._running_lengths = lengths[first + counts - 1].astype(int)

        rows = np.zeros(ended.sum(), self.episodes.dtype)
        rows["seed"], rows["head"] = self.seed, trace.head[ended]
        rows["episode"] = len(self.episodes) + 1 + np.arange(len(rows))
        rows["step"] = self.step + (ended.nonzero()[0] + 1) * envs
        rows["return"], rows["length"] = returns[episode[ended]], lengths[episode[ended]]
        self.tables["episodes"].extend(rows)
        if trace.info:
            self._add_info(rows, {name: trace.info[name][ended] for name in sorted(trace.info)})
        if self.first_reward_at is None and (paid := (trace.reward > 0).any(axis=1)).any():
            self.first_reward_at = self.step + (int(paid.argmax()) + 1) * envs
        self.step += ticks * envs
        if trace.obs is not None:
            space = self.recipe.spaces.observation
            if self.visits is None:
                self.visits = np.zeros(space.sizes[0], np.int64)
            np.add.at(self.visits, np.clip(trace.obs - space.starts[0], 0, space.sizes[0] - 1), 1)

    def _add_info(self, episodes: np.ndarray, columns: dict[str, np.ndarray]) -> None:
        values = np.stack([*columns.values()], axis=1)
        episode, name = np.isfinite(values).nonzero()
        rows = np.zeros(len(episode), tables.DTYPES["info"])
        for column in ("seed", "episode", "step"):
            rows[column] = episodes[column][episode]
        rows["name"], rows["value"] = np.array([*columns], object)[name], values[episode, name]
        self.tables["info"].extend(rows)

    def add_values(self, q_taken: np.ndarray) -> None:
        """Take in a batch's values [B, K]: each head's mean, and its distance from the others."""
        deviation = np.sqrt(np.square(q_taken - q_taken.mean(axis=1, keepdims=True)).mean(axis=0))
        pairs = enumerate(zip(q_taken.mean(axis=0), deviation, strict=True))
        self.tables["values"].extend([(*self._place, head, *pair) for head, pair in pairs])

    def add_evaluation(self, scores: dict[str, Scores]) -> dict[str, float]:
        """Take in an evaluation of the last policy, and give the vote's metrics."""
        means = {
            name: (s.returns.mean(dtype=float), s.lengths.mean()) for name, s in scores.items()
        }
        self.tables["evaluations"].extend([(*self._place, k, *mean) for k, mean in means.items()])
        if (score := float(means["vote"][0])) >= self._best_return:
            self._best_return, self.policies["best"] = score, self.policies["last"]
        info = scores["vote"].mean_info()
        self.tables["evaluation_info"].extend([(*self._place, *pair) for pair in info.items()])
        return {"eval/episodic_return": score} | {f"eval/info/{k}": v for k, v in info.items()}

    def add_probe(self, value: Any) -> None:
        """Take in a probe's value."""
        place = zip(("seed", "episode", "step"), self._place, strict=True)
        self.probes.append(dict(place, value=value))

    def drop_running(self) -> None:
        """Forget the unfinished episodes, whose environments are gone."""
        self._running_returns = np.zeros(self.config.num_envs)
        self._running_lengths = np.zeros(self.config.num_envs, int)

    def take_new(self) -> Rows:
        """The rows that were added since the last call."""
        probes, self._logged_probes = self.probes[self._logged_probes :], len(self.probes)
        return Rows({name: table.take_new() for name, table in self.tables.items()}, probes)

    def summary(self) -> dict[str, Any]:
        """This seed's part of summary.json."""
        return {
            "seed": self.seed,
            "steps": self.step,
            "episodes": len(self.episodes),
            "recent_return": self.recent_return,
            "eval_return": float(self.votes["return"][-1]) if len(self.votes) else None,
            "solved_at": self.solved_at,
            "first_reward_at": self.first_reward_at,
            "exploration": self.exploration,
            "tally": self.tally,
        }

    @property
    def _place(self) -> tuple[int, int, int]:
        return self.seed, len(self.episodes), self.step

    def record(self) -> dict[str, Any]:
        """What a checkpoint must hold, beyond the logs, the visits and the policies."""
        running = [self._running_returns.tolist(), self._running_lengths.tolist()]
        return {
            "step": self.step,
            "evaluated_at": self.evaluated_at,
            "stopped": self.stopped,
            "tally": self.tally,
            "first_reward_at": self.first_reward_at,
            "exploration": self.exploration,
            "running": running,
        }

    def restore(self, record: dict[str, Any], logged: Rows) -> None:
        """Go on from a checkpoint. Only a compiled environment's episodes carry on."""
        self.step, self.stopped, self.tally = record["step"], record["stopped"], record["tally"]
        self.evaluated_at = record["evaluated_at"]
        self.first_reward_at, self.exploration = record["first_reward_at"], record["exploration"]
        for name, rows in logged.tables.items():
            self.tables[name].extend(rows[rows["seed"] == self.seed])
        self.probes = [probe for probe in logged.probes if probe["seed"] == self.seed]
        self.take_new()
        self._best_return = self.votes["return"].max(initial=-np.inf)
        if self._jax_env:
            self._running_returns, self._running_lengths = map(np.array, record["running"])
