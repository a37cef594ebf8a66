"""Writes a run's results and checkpoint into its directory. Every process calls this together."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bdqn_jax.parallel import hosts
from bdqn_jax.parallel.placement import Placement
from bdqn_jax.policy import Policy
from bdqn_jax.runs import arrays, directory, schema
from bdqn_jax.runs.checkpoints import Packed
from bdqn_jax.settings.recipe import Recipe
from bdqn_jax.types import Tree


class Checkpoint(NamedTuple):
    """What a run needs, beyond its results, in order to go on."""

    state: Tree | Packed
    placement: Placement
    records: list[dict[str, Any]]
    """Each seed's history."""


class Contents(NamedTuple):
    """All that a run stores, but for its logs and its summary."""

    recipe: Recipe
    policies: dict[int, dict[str, Policy]]
    """Each seed's last, and its best once there has been an evaluation."""
    visits: dict[int, np.ndarray]
    checkpoint: Checkpoint | None


def write(folder: directory.Directory, contents: Contents, summary: dict[str, Any]) -> None:
    """Write any checkpoint; then the policies, and the summary that vouches for the logs."""

    def write_results(path: Path) -> dict[str, Any]:
        for seed, policies in contents.policies.items():
            for which, policy in policies.items():
                policy.save(path / directory.policy_name(seed, which))
        if contents.visits:
            arrays.write(
                path / directory.VISITS, {str(k): v for k, v in contents.visits.items()}, {}
            )
        return summary

    if checkpoint := contents.checkpoint:
        record = {
            "recipe": schema.encode_recipe(contents.recipe),
            "placement": schema.encode(checkpoint.placement),
            "seeds": checkpoint.records,
        }
        folder.checkpoints.save(
            summary["steps"], checkpoint.state, lambda at: record | {"summary": write_results(at)}
        )
    hosts.on_first(lambda: folder.write_summary(write_results(folder.path)))
