"""Trains a sweep's cells: together where one program serves them, in waves that fit in memory."""

import contextlib
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bdqn_jax.errors import BdqnError, InterruptedRunError
from bdqn_jax.parallel import devices, hosts
from bdqn_jax.parallel.placement import Placement
from bdqn_jax.results import Run
from bdqn_jax.runs import sweeps
from bdqn_jax.runs.directory import Directory
from bdqn_jax.settings import build
from bdqn_jax.training import job, memory
from bdqn_jax.training.archive import Archive, DirectoryArchive, shared_lock
from bdqn_jax.training.hooks import Hooks
from bdqn_jax.training.plans import Plan, Request
from bdqn_jax.training.progress import Progress
from bdqn_jax.training.trainer import Trainer

MAX_WAVE = 256
"""The most seeds that train at once; on the CPU, `WAVE_PER_CORE` for each core if that is fewer."""
WAVE_PER_CORE = 32


class Cell(NamedTuple):
    """A run of a sweep."""

    plan: Plan
    archive: Archive


class Sweep:
    """One call of `sweep`, or of `resume` on a sweep."""

    def __init__(self, path: Path | None, hooks: Hooks, progress: Progress) -> None:
        if path is None and hosts.count() > 1:
            raise BdqnError("Several processes share a sweep through its folder. Give a run_dir.")
        self._path, self._hooks, self._progress = path, hooks, progress
        self._trainers: dict[Any, Trainer] = {}

    def start(self, asked: list[tuple[Request, Plan]], resume: bool) -> list[Run]:
        """Train a grid's points, or go on with them. Points that come to the same share a run."""
        if any(plan.recipe.config.time_limit for _, plan in asked):
            raise BdqnError("A sweep has no time_limit. Interrupt it, and resume it later.")
        numbers: dict[Any, int] = {}
        order = [
            sweeps.folder_name(numbers.setdefault(_identity(plan), len(numbers)), plan.recipe)
            for _, plan in asked
        ]
        wanted = dict(zip(order, asked, strict=True))
        with self._claimed(resume):
            if not (self._path and sweeps.holds_sweep(self._path)):
                return self._run(order, {name: plan for name, (_, plan) in wanted.items()})
            stored_order, recipes = sweeps.read(self._path)
            if stored_order != order:
                raise BdqnError(
                    f"{self._path} was started with another grid. Repeat that, or choose "
                    "another run directory."
                )
            plans = {
                name: request.repeated(plan.recipe, recipes[name], self._path / name)
                for name, (request, plan) in wanted.items()
            }
            return self._run(order, plans)

    def resume(self, request: Request) -> list[Run]:
        """Go on with the sweep in the folder, or lengthen each of its cells."""
        assert self._path is not None
        with self._claimed(resume=True):
            order, recipes = sweeps.read(self._path)
            plans = {}
            for name, recipe in recipes.items():
                folder = Directory(self._path / name)
                stored = folder.recipe() if folder.holds_run else None
                plans[name] = request.lengthened(stored or recipe, folder.summary().get("steps", 0))
            return self._run(order, plans)

    @contextlib.contextmanager
    def _claimed(self, resume: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(hosts.watched())
            if self._path:
                stack.enter_context(shared_lock(self._path, sweeps.locked(self._path, resume)))
            yield

    def _run(self, order: list[str], plans: dict[str, Plan]) -> list[Run]:
        """Each process trains its share of the cells, on its own devices."""
        recipes, *others = hosts.share({name: plan.recipe for name, plan in plans.items()})
        if any(
            [x.config for x in other.values()] != [x.config for x in recipes.values()]
            for other in others
        ):
            raise BdqnError("The processes have different settings. Give each the same command.")
        if path := self._path:
            hosts.on_first(lambda: sweeps.write(path, order, recipes))
        cells = {name: Cell(plan, self._archive(name)) for name, plan in plans.items()}
        done = {name: run for name, cell in cells.items() if (run := _ended(cell))}
        left = hosts.share([name for name in cells if name not in done])[0]
        seeds = sum(cells[name].plan.recipe.config.num_seeds for name in left)
        self._progress.say(f"{len(cells)} cells, of which {len(left)} are to train: {seeds} seeds.")
        own = {name: cells[name] for name in left[hosts.index() :: hosts.count()]}
        with hosts.together(), hosts.alone():
            number = self._train(own, done)
        if number := next(filter(None, hosts.share(number)), None):
            raise InterruptedRunError(
                f"Stopped by {signal.Signals(number).name}."
                + (f" The sweep is saved in {path}; bdqn resume continues it." if path else ""),
                number,
                [done[name] for name in order if name in done],
            )
        for name in cells.keys() - done.keys():
            done[name] = Run.load(cells[name].archive.path or "", **plans[name].objects)
        return [done[name] for name in order]

    def _archive(self, name: str) -> Archive:
        if self._path is None:
            return Archive()
        return DirectoryArchive(Directory(self._path / name), self._progress.say)

    def _train(self, cells: dict[str, Cell], done: dict[str, Run]) -> int | None:
        """Put each cell's result into `done`, and give any signal that ended that early."""
        groups: dict[Any, list[str]] = {}
        for name, cell in cells.items():
            key = name if _is_solitary(cell) else _schedule(cell)
            groups.setdefault((_programs(cell.plan), key), []).append(name)
        for (programs, _), names in sorted(groups.items(), key=lambda item: item[0][0]):
            self._trainers = {k: v for k, v in self._trainers.items() if k[0] == programs}
            trainer, waves = self._waves({name: cells[name] for name in names})
            for wave in waves:
                members = [cells[name] for name in wave]
                self._progress.say(_described(members, trainer))
                with contextlib.ExitStack() as stack:
                    for cell in members:
                        stack.enter_context(cell.archive.claimed(resume=True))
                    is_shared = not _is_solitary(members[0])
                    runs, number = trainer.train(members, is_shared, survives=True)
                done |= dict(zip(wave, runs, strict=True))
                if number is not None:
                    return number
        return None

    def _waves(self, cells: dict[str, Cell]) -> tuple[Trainer, list[list[str]]]:
        """Whole cells in waves of about one size, which take half of the memory at most."""
        first = next(iter(cells.values()))
        if _is_solitary(first):
            return self._trainer(first.plan, job.placement_of(*first)), [[*cells]]
        config = first.plan.recipe.config
        most = min(MAX_WAVE, WAVE_PER_CORE * devices.cores()) if devices.on_cpu() else MAX_WAVE
        most = min(most, memory.seeds_that_fit(self._trainer(first.plan, Placement()).loop) // 2)
        counts = {name: cell.plan.recipe.config.num_seeds for name, cell in cells.items()}
        most, total = 1 if config.single_copy else max(1, most), sum(counts.values())
        even, sizes = total / -(-total // most), [0]
        waves: list[list[str]] = [[]]
        for name, count in counts.items():
            if sizes[-1] and (sizes[-1] >= even or sizes[-1] + count > most):
                waves, sizes = [*waves, []], [*sizes, 0]
            waves[-1].append(name)
            sizes[-1] += count
        return self._trainer(first.plan, Placement.side_by_side(config, max(sizes))), waves

    def _trainer(self, plan: Plan, placement: Placement) -> Trainer:
        key = _programs(plan), placement
        if key not in self._trainers:
            self._trainers[key] = Trainer(plan, placement, self._hooks, self._progress)
        return self._trainers[key]


def _identity(plan: Plan) -> Any:
    return repr(plan.recipe.config), _programs(plan), id(plan.start)


def _programs(plan: Plan) -> Any:
    """What cells have in common if the same compiled programs serve them."""
    return build.structure(plan.recipe), tuple(map(id, plan.objects.values()))


def _schedule(cell: Cell) -> Any:
    """What they must also have in common in order to advance in step."""
    config = cell.plan.recipe.config
    return (
        *(getattr(config, x) for x in build.SCHEDULE),
        id(cell.plan.start),
        cell.archive.saved_step(),
    )


def _is_solitary(cell: Cell) -> bool:
    """Whether the cell's state is laid out in a way that others cannot join."""
    is_laid_out = cell.archive.saved_placement() not in (None, Placement())
    return is_laid_out or cell.plan.recipe.config.parallel == "data"


def _ended(cell: Cell) -> Run | None:
    """The stored run, if it has finished or failed."""
    if cell.archive.path and Directory(cell.archive.path).summary().get("failure"):
        return Run.load(cell.archive.path, **cell.plan.objects)
    return cell.archive.finished(cell.plan)


def _described(cells: Sequence[Cell], trainer: Trainer) -> str:
    config, others = cells[0].plan.recipe.config, len(cells) - 1
    more = f" and {others} more" if others else ""
    where = trainer.loop.placement.describe()
    return f"{config.env}: {config.label or config.algorithm}{more}, {where}"
