"""Keeps a run in its directory, and takes it out again. Only the first process writes."""

import dataclasses
import json
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from bdqn_jax import policy, results
from bdqn_jax.errors import BdqnError
from bdqn_jax.loops.program import State
from bdqn_jax.runs import arrays, checkpoints, directory, files, settings, tables, tensorboard
from bdqn_jax.runs.checkpoints import DamagedCheckpointError
from bdqn_jax.sharding import hosts
from bdqn_jax.sharding.placement import Placement
from bdqn_jax.training import memory
from bdqn_jax.training.fleet import Fleet
from bdqn_jax.training.history import History
from bdqn_jax.training.hooks import Report, episode_metrics

POINTS_PER_REPORT = 8
"""TensorBoard gets each episode while they are few, and otherwise this many means a chunk."""


class Archive:
    """The files of a run in progress."""

    def __init__(self, folder: directory.Directory, say: Callable[[str], None]) -> None:
        self.folder, self._say = folder, say
        self._checkpoints = checkpoints.Checkpoints(folder.path)

    def require_shared(self) -> None:
        """Check that every process sees what the first one writes."""
        if hosts.count() == 1:
            return
        witness = self.folder.path / f".witness-{hosts.share(uuid.uuid4().hex)[0]}"
        with hosts.together():
            if hosts.is_first():
                files.write_json(witness, {})
        blind = [n for n, sees in enumerate(hosts.share(witness.exists())) if not sees]
        if hosts.is_first():
            witness.unlink()
        if blind:
            raise BdqnError(
                f"Process {blind[0]} cannot see the first process's run directory. "
                "Give every process the same folder, on a file system that they share."
            )

    def saved_placement(self) -> Placement | None:
        """How the checkpoints' state is laid out, if there are any."""
        for path in self._checkpoints.newest_first():
            try:
                return Placement(**checkpoints.record(path)["placement"])
            except DamagedCheckpointError:
                continue  # `restore` reports it.
        return None

    def require_space(self, fleet: Fleet) -> None:
        """A new checkpoint is complete before the oldest goes, so one extra must fit."""
        shapes = fleet.loop.shapes
        each = memory.size(shapes) + 2 * memory.size(shapes.student.learner.weights)
        if fleet.config.checkpoint_every and hosts.is_first():
            saves = -(-fleet.config.total_timesteps // fleet.config.checkpoint_every)
            self.folder.require_space(min(saves, checkpoints.KEPT + 1) * len(fleet.groups) * each)

    def begin(self, fleet: Fleet, summary: dict[str, Any]) -> None:
        """Write the settings and the summary, and start the logs unless they were restored."""
        with hosts.together():
            if hosts.is_first():
                if self.folder.holds_run:  # An extended run is unfinished before it is longer.
                    files.write_json(self.folder.summary_path, summary)
                settings.write(self.folder.config_path, fleet.config)
                files.write_json(self.folder.summary_path, summary)
                events = map(directory.events_name, fleet.config.seeds)
                headers = dict.fromkeys(events, tensorboard.header())
                for name, dtype in tables.DTYPES.items():
                    headers[tables.file_name(name)] = tables.to_csv(np.zeros(0, dtype), header=True)
                if "probe" in fleet.config.python_objects:
                    headers[directory.PROBES] = b""
                for name in headers.keys() - self.folder.lengths.keys():
                    self.folder.append(name, headers[name])

    def log(self, reports: list[Report], rows: dict[str, np.ndarray], probes: list[Any]) -> None:
        """Append a chunk's news to the logs."""
        for name, new in rows.items():
            if len(new):
                self.folder.append(tables.file_name(name), tables.to_csv(new))
        for probe in probes:
            self.folder.append(directory.PROBES, json.dumps(probe).encode() + b"\n")
        for report in reports:
            self.folder.append(directory.events_name(report.seed), _events(report))

    def checkpoint(self, fleet: Fleet, seeds: list[History], clock: dict[str, Any]) -> None:
        """Save all that is needed to go on. `clock` holds the tick and the times so far."""

        def fill(path: Path) -> dict[str, Any]:
            self.folder.sync_logs()
            _write_seeds(path, seeds)
            return {
                "clock": clock,
                "placement": dataclasses.asdict(fleet.loop.placement),
                "logs": self.folder.lengths,
                "seeds": [history.record() for history in seeds],
            }

        self._checkpoints.save(clock["tick"] * fleet.config.num_envs, fleet.states, fill)

    def publish(self, seeds: list[History], summary: dict[str, Any]) -> None:
        """Write the policies, and then the summary that vouches for them."""
        with hosts.together():
            if hosts.is_first():
                _write_seeds(self.folder.path, seeds)
                files.write_json(self.folder.summary_path, summary)

    def restore(self, fleet: Fleet, seeds: list[History]) -> tuple[list[State], Any] | None:
        """Load the newest sound checkpoint: its states and its clock. None if there was none."""
        found = self._checkpoints.newest_first()
        if not found and self.folder.holds_run and self.folder.summary()["steps"]:
            raise BdqnError(
                f"{self.folder.path} has results but no checkpoint, so it cannot go on. "
                "Train in a new run directory, with checkpoint_every above 0."
            )
        for number, path in enumerate(found):
            try:
                record = checkpoints.record(path)
                with hosts.together():
                    self._restore_policies(path, fleet, seeds)
                states = checkpoints.restore(path, [fleet.loop.shapes] * len(fleet.groups))
            except DamagedCheckpointError as error:
                if path == found[-1]:
                    raise BdqnError(
                        f"{error} No older checkpoint is left. Restore a copy."
                    ) from None
                self._say(f"{error} Going back to the one before.")
                continue
            with hosts.together():
                if hosts.is_first():
                    self.folder.roll_back(record["logs"])
                    for damaged in found[:number]:
                        self._checkpoints.set_aside(damaged)
            with hosts.together():
                logged, probes = (
                    tables.read_all(self.folder.path),
                    results.read_probes(self.folder.path),
                )
                visits = results.read_visits(path)
            for history, own in zip(seeds, record["seeds"], strict=True):
                history.restore(own, logged)
                history.probes = [probe for probe in probes if probe["seed"] == history.seed]
                history.visits = visits.get(history.seed)
            return states, record["clock"]
        return None

    def _restore_policies(self, path: Path, fleet: Fleet, seeds: list[History]) -> None:
        for history in seeds:
            history.policies = {}
            for which in ("last", "best"):
                if (file := path / directory.policy_name(history.seed, which)).exists():
                    try:
                        stored = arrays.read(file)[0]
                    except BdqnError as error:
                        raise DamagedCheckpointError(
                            f"The checkpoint's {file} is damaged."
                        ) from error
                    history.policies[which] = policy.rebuild(fleet.loop.agent.learner, stored, file)


def _write_seeds(path: Path, seeds: list[History]) -> None:
    for history in seeds:
        for which, kept in history.policies.items():
            kept.save(path / directory.policy_name(history.seed, which))
    if visits := {str(h.seed): h.visits for h in seeds if h.visits is not None}:
        arrays.write(path / directory.VISITS, visits, {})


def _events(report: Report) -> bytes:
    groups = [rows for rows in np.array_split(report.episodes, POINTS_PER_REPORT) if len(rows)]
    points = [(int(rows["step"][-1]), episode_metrics(rows)) for rows in groups]
    others = {k: v for k, v in report.metrics.items() if not k.startswith("charts/episodic_")}
    return b"".join(tensorboard.scalars(*point) for point in [*points, (report.step, others)])
