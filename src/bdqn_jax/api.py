"""The functions that users call."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Unpack

from bdqn_jax import evaluating
from bdqn_jax.envs.registry import Env
from bdqn_jax.errors import BdqnError
from bdqn_jax.parallel import hosts
from bdqn_jax.policy import Policy
from bdqn_jax.results import Policies, Run
from bdqn_jax.runs import directory, files, sweeps
from bdqn_jax.runs.directory import Directory
from bdqn_jax.runs.files import PathLike
from bdqn_jax.settings.definitions import Config
from bdqn_jax.settings.keywords import Keywords
from bdqn_jax.settings.parsing import parse
from bdqn_jax.settings.recipe import Parts
from bdqn_jax.settings.signatures import takes_settings
from bdqn_jax.training import grid as grids
from bdqn_jax.training import job
from bdqn_jax.training.archive import Archive, DirectoryArchive
from bdqn_jax.training.history import History
from bdqn_jax.training.hooks import Hooks, Report, Snapshot
from bdqn_jax.training.plans import Base, Plan, Request, base_layers
from bdqn_jax.training.progress import Progress
from bdqn_jax.training.sweep import Sweep
from bdqn_jax.types import Tree

Runs = Run | PathLike | Sequence[Run | PathLike]
"""A run, the directory of a run or a sweep, or a list of those."""


@takes_settings
def train(
    env: Env | None = None,
    *,
    config: Base = None,
    run_dir: PathLike | None = None,
    resume: bool = False,
    progress: bool = True,
    callback: Callable[[Report], Any] | None = None,
    probe: Callable[[Snapshot], Tree] | None = None,
    stop: Callable[[History], bool] | None = None,
    **settings: Unpack[Keywords],
) -> Run:
    """Train on `env`: an id, a `JaxEnv`, or a function or class that makes an environment.

    Settings come from the preset, then `config` (a TOML file, a run's config or a dictionary),
    then the keywords. `torso`, `head`, `optimizer`, `mask`, `loss`, `target_rule`, `acting`,
    `actor`, `bonus`, `objective`, `sampler`, `init_from` and `dataset` may be Python objects.
    Nothing is written without `run_dir`. With `resume`, its run is started, continued or left as
    it is. `progress` goes to stderr. `callback` gets reports, and at each evaluation `probe` may
    measure the agent and `stop` may end a seed.
    """
    _require_folder(run_dir, resume)
    hooks, shown = Hooks(callback, probe, stop), Progress(progress and hosts.is_first())
    request, folder = (
        Request(env, {**settings}, hooks),
        None if run_dir is None else Directory(run_dir),
    )

    def planned() -> Plan:
        plan = request.new(base_layers(config))
        stored = folder.recipe() if folder and folder.holds_run else None
        return plan if stored is None else request.repeated(plan.recipe, stored, run_dir)

    archive = DirectoryArchive(folder, shown.say) if folder else Archive()
    return job.run(planned, archive, hooks, shown, resume)


@takes_settings
def resolve_config(
    env: Env | None = None, *, config: Base = None, **settings: Unpack[Keywords]
) -> Config:
    """Every setting that `train` would use, given the same arguments. Nothing is trained."""
    return Request(env, {**settings}, Hooks()).new(base_layers(config)).recipe.config


@takes_settings
def sweep(
    env: Env | Sequence[Env] | None,
    grid: grids.Grid,
    *,
    config: Base = None,
    run_dir: PathLike | None = None,
    resume: bool = False,
    progress: bool = True,
    callback: Callable[[Report], Any] | None = None,
    probe: Callable[[Snapshot], Tree] | None = None,
    stop: Callable[[History], bool] | None = None,
    **settings: Unpack[Keywords],
) -> list[Run]:
    """Train a run for each cell of a `grid`, whose last name varies fastest.

    The grid gives a list of values for each setting, or for `env_args.NAME`. Under any other name
    it may give named groups of settings: {"agent": {"mine": {...}, "dqn": {...}}}. `env` may be a
    list too. A cell that diverges has a `failure`, and the others go on. The rest is as in `train`.
    """
    _require_folder(run_dir, resume)
    hooks, shown = Hooks(callback, probe, stop), Progress(progress and hosts.is_first())
    with hosts.together():
        cells = grids.cells(env, grid, {**settings}, base_layers(config), hooks)
    path = None if run_dir is None else files.local_path(run_dir).absolute()
    return Sweep(path, hooks, shown).start(cells, resume)


def resume(
    run: Run | Policy | PathLike | None = None,
    *,
    total_timesteps: int | None = None,
    run_dir: PathLike | None = None,
    progress: bool = True,
    callback: Callable[[Report], Any] | None = None,
    **objects: Any,
) -> Any:
    """Continue a run or a sweep, or extend it to `total_timesteps`; give the run, or the runs.

    A directory needs its Python `objects` again, `env`, `probe` and `stop` included. A run in
    memory stays as it is, and goes on in `run_dir` if that is given. A policy has no replay, so
    it starts a new run of `total_timesteps`, as with `init_from`. The rest is as in `train`.
    """
    longer: Any = {} if total_timesteps is None else {"total_timesteps": total_timesteps}
    if isinstance(run, Policy) or (isinstance(run, str | os.PathLike) and Path(run).is_file()):
        own = {"run_dir": run_dir, "progress": progress, "callback": callback, "init_from": run}
        return train(**own | longer | objects)
    if isinstance(run, Run):
        run, objects = run if run_dir is None else run.save(run_dir), run._objects | objects
    elif (run is None) == (run_dir is None) or not isinstance(run, str | os.PathLike | None):
        raise BdqnError("Give one thing to resume: a run, a policy, or the path of a run or sweep.")
    env = objects.pop("env", None)
    hooks = Hooks(callback, objects.pop("probe", None), objects.pop("stop", None))
    Parts.only(objects)
    request, shown = Request(env, objects | longer, hooks), Progress(progress and hosts.is_first())
    if isinstance(run, Run) and run._contents and not run.path:
        plan = request.lengthened(run._contents.recipe, run.summary["steps"])
        return job.run(lambda: plan, Archive(run), hooks, shown, resume=True)
    folder = Directory((run.path if isinstance(run, Run) else run) or run_dir or "")
    if sweeps.holds_sweep(folder.path):
        return Sweep(folder.path, hooks, shown).resume(request)

    def planned() -> Plan:
        if (stored := folder.recipe()) is None:
            return request.new(base_layers(folder.path / directory.SETTINGS))
        return request.lengthened(stored, folder.summary().get("steps", 0))

    return job.run(planned, DirectoryArchive(folder, shown.say), hooks, shown, resume=True)


def load_run(run_dir: PathLike, **objects: Any) -> Run:
    """Read a run directory, finished or not. Its policies need any `torso` and `head` it had."""
    Parts.only(objects)
    return Run.load(run_dir, **objects)


def load_sweep(run_dir: PathLike, **objects: Any) -> list[Run]:
    """Read a sweep's cells in the order of its grid, but for those that have not yet begun."""
    folders = _cells(files.local_path(run_dir))
    runs = {folder: load_run(folder, **objects) for folder in dict.fromkeys(folders)}
    return [runs[folder] for folder in folders]


def evaluate(
    run: Runs | Policy,
    *,
    episodes: int = 100,
    seed: int | None = None,
    best: bool = False,
    per_head: bool = False,
    epsilon: float | None = None,
    max_steps: int | None = None,
    video: PathLike | None = None,
    env: Env | None = None,
    **objects: Any,
) -> Any:
    """Play `episodes` fresh episodes by vote, for one `seed` or each, and report raw returns.

    `run` is a run, a policy, or the path of either. A list or a sweep gives a list of results.
    `best` takes the policy that did best in training, and `per_head` plays each head too.
    `epsilon` and `max_steps` replace the run's `eval_` settings, and `video` films an episode.
    A path needs its `env`, `torso` and `head` again if those were Python objects.
    An `actor` or `acting` rule is played beside the vote.
    """
    given = Parts.only(objects)
    asked = {"episodes": episodes, "per_head": per_head, "epsilon": epsilon, "max_steps": max_steps}
    changes = parse({f"eval_{name}": value for name, value in asked.items() if value is not None})
    if not changes["eval_episodes"]:
        raise BdqnError("An evaluation needs at least 1 episode.")
    held, cache = _flattened([run]), dict[Any, Any]()

    def play(one: Any) -> dict[str, Any]:
        return evaluating.play(
            Policies(one, best, objects), seed, changes, given, env, video, cache
        )

    if len(held) == 1 and held[0] is run:
        return play(run)
    if video is not None:
        raise BdqnError("A video is of one run. Give just that one.")
    return [_failed(each) or play(each) for each in held]


def plot(
    *runs: Runs,
    output: PathLike | None = None,
    labels: Sequence[str] = (),
    kind: str = "curves",
    metric: str = "return",
    source: str | None = None,
    x: str = "steps",
    smoothing: int | None = None,
    by: str = "final",
    threshold: float | None = None,
) -> Any:
    """Draw runs together, under any `labels`; save the figure if `output` is given; return it.

    `kind` is curves, diagnostics, heatmap or profile. `x` is steps, episodes or seconds. The last
    two kinds draw the scores of `compare`, which explains the other arguments.
    """
    from bdqn_jax.reports import plots

    options: Any = {"metric": metric, "source": source, "smoothing": smoothing}
    options |= {"kind": kind, "x": x, "by": by, "threshold": threshold}
    return plots.draw(_labelled(runs, labels), output, **options)


def compare(
    *runs: Runs,
    labels: Sequence[str] = (),
    by: str = "final",
    threshold: float | None = None,
    metric: str = "return",
    source: str | None = None,
    smoothing: int | None = None,
) -> Any:
    """Interquartile means and probabilities of improvement, with bootstrap intervals.

    A seed is scored `by` its final value, by the area under its curve, or by the steps, episodes
    or seconds that it took to reach `threshold`. `metric` is return, length or a name in `info`.
    `source` is training or evaluation, and `smoothing` the episodes or evaluations in each mean.
    The result is a dictionary, whose `format("latex")` gives text, csv, markdown or latex.
    """
    from bdqn_jax.reports import comparison

    return comparison.compare(_labelled(runs, labels), by, threshold, metric, source, smoothing)


def _require_folder(run_dir: PathLike | None, resume: bool) -> None:
    if resume and run_dir is None:
        raise BdqnError("Resuming needs to know the run. Give its run directory (--run-dir).")


def _cells(path: Path) -> list[Path]:
    return [path / name for name in sweeps.read(path)[0] if Directory(path / name).holds_run]


def _flattened(runs: Sequence[Any]) -> list[Any]:
    """The runs in any lists and sweeps. One that several cells share counts once."""
    found = []
    for each in runs:
        if isinstance(each, list | tuple):
            found += _flattened([*{id(run): run for run in each}.values()])
        elif isinstance(each, str | os.PathLike) and sweeps.holds_sweep(each):
            found += dict.fromkeys(_cells(files.local_path(each)))
        else:
            found.append(each)
    return found


def _failed(held: Any) -> dict[str, Any] | None:
    """What stands for the evaluation of a sweep's cell that has failed."""
    is_folder = isinstance(held, str | os.PathLike) and Path(held).is_dir()
    summary = Directory(held).summary() if is_folder else getattr(held, "summary", {})
    if not summary.get("failure"):
        return None
    config = (load_run(held) if is_folder else held).config
    own = {"env": config.env, "label": config.label or config.algorithm}
    return own | {"mean_return": None, "episodes": 0, "seeds": [], "failure": summary["failure"]}


def _labelled(runs: Sequence[Runs], labels: Sequence[str]) -> list[Run]:
    """The runs, read if need be, and under `labels` if those are given."""
    loaded = [run if isinstance(run, Run) else load_run(run) for run in _flattened(runs)]
    if labels and len(labels) != len(loaded):
        raise BdqnError(f"There are {len(loaded)} runs and {len(labels)} labels. Give one each.")
    return [
        dataclasses.replace(run, config=dataclasses.replace(run.config, label=str(label)))
        for run, label in zip(loaded, labels or [run.config.label for run in loaded], strict=True)
    ]
