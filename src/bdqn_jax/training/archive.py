"""Keeps a run in memory or in its directory, and takes it out again."""

import contextlib
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from bdqn_jax import policy, storing
from bdqn_jax.errors import BdqnError
from bdqn_jax.loops.seeds import Seeds
from bdqn_jax.parallel import hosts
from bdqn_jax.parallel.placement import Placement
from bdqn_jax.results import Run
from bdqn_jax.runs import checkpoints, directory, files, logs, schema
from bdqn_jax.runs.logs import Logs, Rows
from bdqn_jax.training import memory, metrics
from bdqn_jax.training.active import ActiveRun, Restored
from bdqn_jax.training.hooks import Report
from bdqn_jax.training.plans import Plan

_NO_CHECKPOINT = (
    "{} has results but no checkpoint, so it cannot go on. Start a new run from its policy with "
    "init_from, or train again with checkpoint_every above 0."
)


class Archive:
    """Keeps a run in memory: nothing as it trains, and at its end a compressed state."""

    path: Path | None = None

    def __init__(self, earlier: Run | None = None) -> None:
        """`earlier` is a run in memory to go on from."""
        self._earlier = earlier
        self._checkpoint = earlier._contents.checkpoint if earlier and earlier._contents else None

    def claimed(self, resume: bool) -> contextlib.AbstractContextManager[None]:
        """The time during which nothing else can write to the run."""
        return contextlib.nullcontext()

    def finished(self, plan: Plan) -> Run | None:
        """The stored run, if it already is the one that is planned."""
        run, total = self._earlier, plan.recipe.config.total_timesteps
        return (
            run if run and run.summary["finished"] and run.config.total_timesteps == total else None
        )

    def saved_placement(self) -> Placement | None:
        """How the checkpoint's state is laid out, if there is one."""
        return self._checkpoint.placement if self._checkpoint else None

    def saved_step(self) -> int:
        """The step from which the run would go on."""
        return self._earlier.summary["steps"] if self._earlier else 0

    def restore(self, run: ActiveRun, seeds: Seeds, model: policy.Model) -> Restored | None:
        """What the run had when it was last saved; None if it is new."""
        if not (earlier := self._earlier):
            return None
        if not (earlier._contents and self._checkpoint):
            raise BdqnError(_NO_CHECKPOINT.format("This run"))
        states = self._checkpoint.state.unpacked(seeds.stored_shapes(len(run.slots)))
        results = earlier.summary, earlier._rows, earlier._contents.policies, earlier.visits
        return Restored(states, self._checkpoint.records, *results)

    def begin(self, run: ActiveRun, kept: Rows) -> None:
        """Note what the run is, and the rows that are `kept` from before."""

    def log(self, reports: list[Report], rows: list[Rows]) -> None:
        """Note a chunk's news. The first process alone calls this."""

    def save(self, run: ActiveRun, seeds: Seeds, checkpoint: bool, is_last: bool) -> None:
        """Keep the results, and if asked a `checkpoint`. One process cannot keep several's."""
        if is_last:
            self._checkpoint = None
        if is_last and checkpoint and hosts.count() == 1:
            state = checkpoints.Packed.of(seeds.stored_states(run.slots))
            self._checkpoint = storing.Checkpoint(state, seeds.stored_placement, run.records())

    def save_failure(self, run: ActiveRun) -> None:
        """Note why the run has ended. What it saved before stays."""

    def result(self, run: ActiveRun) -> Run:
        """The run as it stands."""
        contents = run.contents(self._checkpoint)
        return Run.of(contents, run.summary(), run.rows(), self.path, run.plan.objects)


class DirectoryArchive(Archive):
    """Keeps a run in its directory. Only the first process writes."""

    _logs: Logs

    def __init__(self, folder: directory.Directory, say: Callable[[str], None]) -> None:
        super().__init__()
        self.folder, self.path, self._say = folder, folder.path, say
        self._checkpointed: list[Any] = []
        """The seeds' records in the newest checkpoint."""

    @contextlib.contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Lock the folder."""
        with shared_lock(self.folder.path, self.folder.locked(resume)):
            yield

    def finished(self, plan: Plan) -> Run | None:
        """The stored run, if it already is the one that is planned."""
        folder = self.folder
        stored = folder.recipe() if folder.holds_run and folder.summary().get("finished") else None
        if stored is None or stored.config.total_timesteps != plan.recipe.config.total_timesteps:
            return None
        return Run.load(folder.path, **plan.objects)

    def saved_placement(self) -> Placement | None:
        """How the checkpoints' state is laid out, if there are any."""
        records = self.folder.checkpoints.records()
        return next((schema.decode(Placement, record["placement"]) for record in records), None)

    def saved_step(self) -> int:
        """That of the newest checkpoint that is whole."""
        for path in self.folder.checkpoints.newest_first():
            with contextlib.suppress(files.DamagedError):
                return checkpoints.verified_record(path)["summary"]["steps"]
        return 0

    def restore(self, run: ActiveRun, seeds: Seeds, model: policy.Model) -> Restored | None:
        """Load the newest checkpoint that is whole."""
        self._require_space(run, seeds)
        found = self.folder.checkpoints.newest_first()
        if not found and self.folder.has_results:
            raise BdqnError(_NO_CHECKPOINT.format(self.folder.path))
        for number, path in enumerate(found):
            try:
                restored = self._load(path, run, seeds, model)
            except files.DamagedError as error:
                if path == found[-1]:
                    raise BdqnError(
                        f"{error} No older checkpoint is left. Restore a copy."
                    ) from None
                self._say(f"{error} Going back to the one before.")
                continue
            for damaged in found[:number]:
                hosts.on_first(lambda: self.folder.checkpoints.set_aside(damaged))  # noqa: B023
            return restored
        return None

    def begin(self, run: ActiveRun, kept: Rows) -> None:
        """Write what the run is, and begin the logs."""

        def write() -> None:
            summary: Any = run.summary() | {"logs": logs.digests(kept, {})}
            if self.folder.holds_run:  # An extended run is unfinished before it is longer.
                self.folder.write_summary(summary)
            self.folder.write_recipe(run.plan.recipe)
            self._logs = Logs(self.folder.path, kept, run.config.seeds, summary["steps"])
            self.folder.write_summary(summary)

        hosts.on_first(write)

    def log(self, reports: list[Report], rows: list[Rows]) -> None:
        """Append a chunk's news to the logs."""
        self._logs.add(Rows.merged(rows))
        for report in reports:
            self._logs.add_events(report.seed, metrics.events(report))

    def save(self, run: ActiveRun, seeds: Seeds, checkpoint: bool, is_last: bool) -> None:
        """Once there is a checkpoint it must keep up, or resuming would undo later results."""
        records, new = run.records(), None
        if (checkpoint or self._checkpointed) and records != self._checkpointed:
            states = seeds.stored_states(run.slots)
            new = storing.Checkpoint(states, seeds.stored_placement, records)
        storing.write(self.folder, run.contents(new), self._vouching(run))
        self._checkpointed = records if new else self._checkpointed

    def save_failure(self, run: ActiveRun) -> None:
        """Write the summary alone."""
        self.folder.write_summary(self._vouching(run))

    def _vouching(self, run: ActiveRun) -> dict[str, Any]:
        """The summary, with the digests of logs that are on disk."""
        hosts.on_first(lambda: self._logs.sync())
        return run.summary() | {"logs": hosts.on_first(lambda: self._logs.digests)}

    def _require_space(self, run: ActiveRun, seeds: Seeds) -> None:
        """A new checkpoint is complete before the oldest goes, so one extra must fit."""
        shapes, config = seeds.loop.shapes, run.config
        each = memory.size(shapes) + 2 * memory.size(shapes.agent.learner.weights)
        if config.checkpoint_every:
            saves = min(-(-config.total_timesteps // config.checkpoint_every), checkpoints.KEPT + 1)
            needed = saves * each * config.num_seeds // seeds.loop.placement.seeds
            hosts.on_first(lambda: self.folder.require_space(needed))

    def _load(self, path: Path, run: ActiveRun, seeds: Seeds, model: policy.Model) -> Restored:
        record, loop = checkpoints.verified_record(path), seeds.loop
        home = self.folder.path / record["policies"]

        def policies(seed: int) -> dict[str, policy.Policy]:
            stored = {x: home / directory.policy_name(seed, x) for x in ("last", "best")}
            return {
                k: policy.read(v, loop.parts, seed, model) for k, v in stored.items() if v.exists()
            }

        with hosts.together():
            found = {seed: policies(seed) for seed in run.config.seeds}
            rows = logs.read(self.folder.path, record["summary"]["logs"], later_rows=False)
            visits = directory.read_visits(path)
        shapes = seeds.stored_shapes(len(run.slots))
        states = checkpoints.restore(path, record, shapes, loop.agent.numbers)
        self._checkpointed = record["seeds"] if home == path else [None]
        return Restored(states, record["seeds"], record["summary"], rows, found, visits)


@contextlib.contextmanager
def shared_lock(path: Path, lock: contextlib.AbstractContextManager[None]) -> Iterator[None]:
    """The first process holds a folder's lock, and every process must see what it writes there."""
    with contextlib.ExitStack() as stack:
        hosts.on_first(lambda: stack.enter_context(lock))
        if hosts.count() > 1:
            witness = path / hosts.share(f".witness-{uuid.uuid4().hex}")[0]
            hosts.on_first(lambda: files.write_json(witness, {}))
            sees = hosts.share(witness.exists())
            hosts.on_first(witness.unlink)
            if not all(sees):
                raise BdqnError(
                    f"Process {sees.index(False)} cannot see the first process's run directory. "
                    "Give every process the same folder, on a file system that they share."
                )
        yield
