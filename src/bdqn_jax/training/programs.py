"""All that is compiled for runs of one structure. A later run like them compiles nothing."""

from typing import NamedTuple

from bdqn_jax.loops.base import Loop
from bdqn_jax.loops.compiled import CompiledLoop
from bdqn_jax.loops.evaluation import Evaluator
from bdqn_jax.loops.host import HostLoop
from bdqn_jax.loops.offline import OfflineLoop
from bdqn_jax.parallel import devices
from bdqn_jax.parallel.placement import Placement
from bdqn_jax.policy import Model
from bdqn_jax.recent import LastUsed
from bdqn_jax.settings import build
from bdqn_jax.training.plans import Plan

_recent = LastUsed()


class Programs(NamedTuple):
    """Each compiles as it is first used."""

    loop: Loop
    model: Model
    evaluator: Evaluator


def of(plan: Plan, placement: Placement) -> Programs:
    """The programs for a run."""
    env, recipe, parts = plan.env, plan.recipe, plan.parts

    def make() -> Programs:
        online = CompiledLoop if env.jax_env else HostLoop
        kind = OfflineLoop if recipe.config.offline else online
        loop = kind(env, recipe, parts, placement)
        return Programs(loop, Model.of(recipe, parts), Evaluator(env, recipe, parts))

    if parts.names or "env" in plan.objects:
        return make()
    rhythm = devices.on_gpu() and recipe.config.steps_per_update  # It shapes the loop's block.
    return _recent.get(build.structure(recipe) + repr((placement, rhythm)), make)
