"""The functions that users call: train, resume, load and evaluate."""

import contextlib
import dataclasses
import signal
from collections.abc import Callable, Sequence
from typing import Any

from bdqn_jax import spaces
from bdqn_jax.config import Config, parse
from bdqn_jax.envs import registry
from bdqn_jax.envs.pure import Task
from bdqn_jax.errors import BdqnError, InterruptedRunError
from bdqn_jax.evaluation import Evaluator
from bdqn_jax.policy import Policy, chosen_seed
from bdqn_jax.reports import video as videos
from bdqn_jax.results import Results
from bdqn_jax.runs import settings as settings_files
from bdqn_jax.runs import tables
from bdqn_jax.runs.directory import Directory
from bdqn_jax.runs.files import PathLike
from bdqn_jax.sharding import hosts
from bdqn_jax.training.archive import Archive
from bdqn_jax.training.driver import Driver
from bdqn_jax.training.history import History
from bdqn_jax.training.hooks import Hooks, Report, Snapshot
from bdqn_jax.training.progress import Progress
from bdqn_jax.types import Parts, Tree

_INCIDENTAL = ("label", "time_limit", "checkpoint_every")
"""Settings that change no result, and so may differ when a run is resumed."""


class Run(Results):
    """A run's settings, tables and policies, and a figure of them."""

    def plot(self, output: PathLike | None = None) -> Any:
        """Draw the run, save the figure if `output` is given, and return it."""
        return plot(self, output=output)


def train(
    env: registry.Env | None = None,
    *,
    config: PathLike | None = None,
    run_dir: PathLike | None = None,
    resume: bool = False,
    progress: bool = True,
    callback: Callable[[Report], Any] | None = None,
    probe: Callable[[Snapshot], Tree] | None = None,
    stop: Callable[[History], bool] | None = None,
    **settings: Any,
) -> Run:
    """Train on an id, a `JaxEnv`, or a function that makes a gymnasium environment.

    Settings come from the preset, then the TOML file `config`, then the keywords. `torso`, `head`,
    `optimizer`, `mask`, `loss`, `target_rule` and `acting` may be Python objects. Nothing is
    written without `run_dir`. With `resume`, its run is started, continued or left as it is.
    """
    if resume and run_dir is None:
        raise BdqnError("Resuming needs to know the run. Give its run directory (--run-dir).")
    parts, plain = Parts.split(settings)
    hooks = Hooks(callback, probe, stop)
    with hosts.together():
        layers = [settings_files.read(config)] if config is not None else []
        source = _source(env, [*layers, plain], parts, hooks)
    folder = None if run_dir is None else Directory(run_dir)
    return _sit(source, parts, hooks, folder, progress, resume=resume)


def resume(
    run_dir: PathLike,
    *,
    total_timesteps: int | None = None,
    env: registry.Env | None = None,
    progress: bool = True,
    callback: Callable[[Report], Any] | None = None,
    probe: Callable[[Snapshot], Tree] | None = None,
    stop: Callable[[History], bool] | None = None,
    **objects: Any,
) -> Run:
    """Continue a run, or extend it to `total_timesteps`. Pass again any Python objects it had."""
    parts = Parts.only(objects)
    folder, hooks = Directory(run_dir), Hooks(callback, probe, stop)
    longer = {} if total_timesteps is None else {"total_timesteps": total_timesteps}
    with hosts.together():
        source = _source(env, [folder.config().as_dict(), longer], parts, hooks)
    return _sit(source, parts, hooks, folder, progress, resume=True, may_extend=True)


def load_run(run_dir: PathLike, **objects: Any) -> Run:
    """Read a run directory, finished or not. Its policies need any `torso` and `head` it had."""
    Parts.only(objects)
    return Run.load(run_dir, **objects)


def evaluate(
    run: Run | PathLike,
    *,
    episodes: int = 100,
    seed: int | None = None,
    best: bool = False,
    per_head: bool = False,
    epsilon: float | None = None,
    max_steps: int | None = None,
    video: PathLike | None = None,
    env: registry.Env | None = None,
    **objects: Any,
) -> dict[str, Any]:
    """Play `episodes` fresh episodes by vote, for one seed or each, and report raw returns."""
    Parts.only(objects)
    run = run if isinstance(run, Run) else load_run(run, **objects)
    asked = {"episodes": episodes, "per_head": per_head, "epsilon": epsilon, "max_steps": max_steps}
    changes = parse({f"eval_{name}": value for name, value in asked.items() if value is not None})
    if not changes["eval_episodes"]:
        raise BdqnError("An evaluation needs at least 1 episode.")
    source = _find(env, [run.config.as_dict(), changes | {"eval_acting": False}], None)
    seeds = run.config.seeds if seed is None else [chosen_seed(run.config, seed)]
    policies = {each: run.policy(each, best=best) for each in seeds}
    learner = policies[seeds[0]].learner
    if (spaces.stack(source.space, run.config.frame_stack), source.actions) != (
        learner.space,
        learner.actions,
    ):
        raise BdqnError("This environment's spaces differ from the policy's. Pass the one it knew.")
    if video is not None and source.pure:
        raise BdqnError(f"{run.config.env} draws no pictures. Leave out the video; try bdqn plot.")
    with videos.recording(video) as film:
        return Evaluator(source, learner).report(policies, film)


def plot(*runs: Run | PathLike, output: PathLike | None = None, labels: Sequence[str] = ()) -> Any:
    """Draw runs together, save the figure if `output` is given, and return it."""
    from bdqn_jax.reports import plots

    return plots.draw(_labelled(runs, labels), output)


def compare(*runs: Run | PathLike, labels: Sequence[str] = ()) -> dict[str, Any]:
    """Interquartile means and probabilities of improvement, with bootstrap intervals."""
    from bdqn_jax.reports import comparison

    return comparison.compare(_labelled(runs, labels))


def _labelled(runs: Sequence[Run | PathLike], labels: Sequence[str]) -> list[Run]:
    """The runs, read if need be, and under `labels` if those are given."""
    loaded = [run if isinstance(run, Run) else load_run(run) for run in runs]
    if labels and len(labels) != len(loaded):
        raise BdqnError(f"There are {len(loaded)} runs and {len(labels)} labels. Give one each.")
    return [
        dataclasses.replace(run, config=dataclasses.replace(run.config, label=str(label)))
        for run, label in zip(loaded, labels or [run.config.label for run in loaded], strict=True)
    ]


def _find(
    env: registry.Env | None, layers: list[Any], given: tuple[str, ...] | None
) -> registry.Source:
    """The environment that is passed, or else the one that the settings name.

    `given` lists the Python objects at hand; with None, only the environment is needed.
    """
    named = {key: value for layer in layers for key, value in parse(layer).items()}
    recorded = named.get("python_objects", ())
    at_hand = {*(recorded if given is None else given), "env"} - ({"env"} if env is None else set())
    missing = [name for name in recorded if name not in at_hand]
    if missing:
        raise BdqnError(
            f"This run was built with your own {' and '.join(missing)}. Open it in Python, "
            f"and pass {', '.join(f'{name}=' for name in missing)} again."
        )
    if env is None and not named.get("env"):
        raise BdqnError("Name an environment, such as CartPole-v1 or DeepSea-20.")
    return registry.find(
        named["env"] if env is None else env, *layers, {"python_objects": given or ()}
    )


def _source(
    env: registry.Env | None, layers: list[Any], parts: Parts, hooks: Hooks
) -> registry.Source:
    """The environment and settings of a run, which record what was given as Python objects."""
    given = (*parts.names, *hooks.names, *["env"] * (not isinstance(env, str | None)))
    source = _find(env, layers, given)
    config = source.config
    if (hooks.names or config.stop_when_solved) and not config.eval_every:
        raise BdqnError("Probes and stop rules run at each evaluation. Set eval_every above 0.")
    if config.stop_when_solved and not isinstance(source.pure, Task):
        raise BdqnError(
            f"{config.env} has no criterion for stop_when_solved. In Python, pass stop=."
        )
    return source


def _sit(
    source: registry.Source,
    parts: Parts,
    hooks: Hooks,
    folder: Directory | None,
    shown: bool,
    *,
    resume: bool,
    may_extend: bool = False,
) -> Run:
    """One sitting of a run: from its start or its last checkpoint, to its end or a signal."""
    progress = Progress(shown and hosts.is_first())
    archive = Archive(folder, progress.say) if folder else None
    with hosts.watched(), contextlib.ExitStack() as stack:
        if any(other != source.config for other in hosts.share(source.config)):
            raise BdqnError("The processes have different settings. Give each the same command.")
        if folder and archive:
            with hosts.together():
                if hosts.is_first():
                    stack.enter_context(folder.locked(resume))
            archive.require_shared()
            if folder.holds_run and _is_done(folder, source.config, may_extend):
                progress.say(f"{folder.path} is finished. bdqn resume can extend it.")
                return load_run(folder.path, **vars(parts))
        driver = Driver(source, parts, hooks, archive, progress)
        driver.run()
    run = _collect(driver, folder)
    if driver.signal is not None:
        saved = folder and source.config.checkpoint_every
        raise InterruptedRunError(
            f"Stopped by {signal.Signals(driver.signal).name} at step {run.summary['steps']:,}."
            + (f" The run is saved in {run.path}; bdqn resume continues it." if saved else ""),
            driver.signal,
            run,
        )
    return run


def _is_done(folder: Directory, config: Config, may_extend: bool) -> bool:
    """Whether the stored run already is the one asked for. It must not differ in its settings."""
    stored, summary, asked = folder.config().as_dict(), folder.summary(), config.as_dict()
    changed = [name for name in stored if stored[name] != asked[name] and name not in _INCIDENTAL]
    if refused := [name for name in changed if not (may_extend and name == "total_timesteps")]:
        differences = "; ".join(f"{k} was {stored[k]!r}, now {asked[k]!r}" for k in refused)
        raise BdqnError(
            f"{folder.path} was started with other settings: {differences}. Repeat those, or "
            "choose another run directory. To lengthen a run, use bdqn resume --total-timesteps."
        )
    if changed and config.total_timesteps < summary["steps"]:
        raise BdqnError(f"The run has taken {summary['steps']:,} steps already. Ask for more.")
    return summary["finished"] and not changed


def _collect(driver: Driver, folder: Directory | None) -> Run:
    seeds = driver.seeds
    policies = {history.seed: history.policies for history in seeds}

    def policy(seed: int, best: bool) -> Policy:
        if best and "best" not in policies[seed]:
            raise BdqnError("There is no best policy without evaluations. Set eval_every above 0.")
        return policies[seed]["best" if best else "last"]

    return Run(
        config=driver.config,
        summary=driver.summary(),
        **{name: tables.merged([h.tables[name].rows for h in seeds]) for name in tables.DTYPES},
        probes=sorted(
            (probe for h in seeds for probe in h.probes), key=lambda probe: probe["step"]
        ),
        visits={history.seed: history.visits for history in seeds if history.visits is not None},
        path=folder.path if folder else None,
        _policy=policy,
    )
