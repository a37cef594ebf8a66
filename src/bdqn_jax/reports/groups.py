"""Runs pooled by task and label."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from bdqn_jax.errors import BdqnError
from bdqn_jax.reports.curves import Curve, Measure
from bdqn_jax.results import Run
from bdqn_jax.settings import effects, labels
from bdqn_jax.settings.definitions import SETTINGS, TASK, Config

_FREE = {
    *("seed", "num_seeds", "total_timesteps", "label", "preset", "env_args", "backend"),
    *("checkpoint_every", "parallel", "seeds_per_call", "stop_when_solved", "time_limit"),
    *("log_every", *(name for name in SETTINGS if name.startswith("eval_"))),
}
"""Settings in which pooled runs may differ."""


@dataclasses.dataclass
class Group:
    """The seeds of one label on one task, perhaps from several directories."""

    task: str
    label: str
    runs: list[Run]

    @property
    def env(self) -> str:
        """The environment's name."""
        return self.runs[0].config.env

    def curves(self, measure: Measure) -> list[Curve]:
        """Each seed's."""
        return [curve for run in self.runs for curve in measure.curves(run)]


def pooled(runs: Sequence[Run]) -> list[Group]:
    """Group the runs that have not failed. In a group no seed may repeat, and agents must agree."""
    if not (sound := [run for run in runs if not run.failure]):
        raise BdqnError(
            f"Every run has failed. {runs[0].failure}" if runs else "Give at least one run."
        )
    groups: dict[tuple[str, str], Group] = {}
    for run, label in zip(sound, _labels(sound), strict=True):
        key = task_name(run.config), label
        groups.setdefault(key, Group(*key, [])).runs.append(run)
    for group in groups.values():
        _require_poolable(group)
    return list(groups.values())


def by_task(groups: Sequence[Group]) -> dict[str, list[Group]]:
    """Each task's groups."""
    tasks: dict[str, list[Group]] = {}
    for group in groups:
        tasks.setdefault(group.task, []).append(group)
    return tasks


def runs_of(groups: Sequence[Group]) -> list[Run]:
    """All the runs in some groups."""
    return [run for group in groups for run in group.runs]


def task_name(config: Config) -> str:
    """The environment, with whatever changes its dynamics."""
    changes = dict(config.env_args) | {
        n: getattr(config, n) for n in TASK[2:] if getattr(config, n)
    }
    details = " ".join(f"{name}={json.dumps(value)}" for name, value in changes.items())
    return f"{config.env} {details}".strip()


def name(run: Run) -> str:
    """A run as messages refer to it."""
    return str(run.path or f"{run.label} on {run.config.env}")


def _labels(runs: list[Run]) -> list[str]:
    """A run without a label gets its algorithm, and any settings that set it apart on a task."""
    firsts: dict[tuple[str, str], Config] = {}
    apart: dict[str, set[str]] = {run.label: set() for run in runs}
    for config in (run.config for run in runs if run.label == run.config.algorithm):
        first = firsts.setdefault((task_name(config), config.algorithm), config)
        apart[config.algorithm] |= {*_differing(first, config)}

    def label(run: Run) -> str:
        if run.label != run.config.algorithm or not apart[run.label]:
            return run.label
        own = {k: v for k, v in effects.applying(run.config).items() if v != ""}
        return labels.of({k: own[k] for k in ("algorithm", *sorted(apart[run.label])) if k in own})

    return [label(run) for run in runs]


def _differing(first: Config, second: Config) -> list[str]:
    ours: dict[str, Any] = vars(first)
    names = [name for name, value in vars(second).items() if ours[name] != value]
    is_constant = first.epsilon_start == first.epsilon_end
    return [x for x in names if x not in _FREE and not (x == "epsilon_steps" and is_constant)]


def _require_poolable(group: Group) -> None:
    mend = "Give one another label: in its config.toml, or with --labels or labels="
    owners = dict.fromkeys(group.runs[0].config.seeds, group.runs[0])

    def both(first: Run, second: Run) -> str:
        return f"{name(first)} and {name(second)} share a task and the label {group.label!r}"

    for first, run in ((group.runs[0], other) for other in group.runs[1:]):
        for seed in run.config.seeds:
            if seed in owners:
                raise BdqnError(
                    f"{both(owners[seed], run)}, and both have seed {seed}, which would count "
                    f"twice. {mend}, or leave one out."
                )
            owners[seed] = run
        own = set(first.config.python_objects) - {"probe", "stop"}
        if own and not (first.config.label and run.config.label) and not run.cell:
            raise BdqnError(
                f"{both(first, run)}, but their own {' and '.join(sorted(own))} may differ. "
                "Label both: alike to pool them, or else apart."
            )
        if differing := _differing(first.config, run.config):
            raise BdqnError(f"{both(first, run)}, but differ in {', '.join(differing)}. {mend}.")
