"""One run, from its plan to its result."""

import signal
from collections.abc import Callable

from bdqn_jax.errors import BdqnError, InterruptedRunError
from bdqn_jax.parallel import hosts
from bdqn_jax.parallel.placement import Placement
from bdqn_jax.results import Run
from bdqn_jax.training.archive import Archive
from bdqn_jax.training.hooks import Hooks
from bdqn_jax.training.plans import Plan
from bdqn_jax.training.progress import Progress
from bdqn_jax.training.trainer import Trainer


def run(
    planned: Callable[[], Plan], archive: Archive, hooks: Hooks, progress: Progress, resume: bool
) -> Run:
    """Train what is `planned`, which is asked once nothing else can write to the run."""
    with hosts.watched(), archive.claimed(resume):
        with hosts.together():
            plan = planned()
        recipe, *others = hosts.share(plan.recipe)  # The first process's look at the spaces holds.
        if any(other.config != recipe.config for other in others):
            raise BdqnError("The processes have different settings. Give each the same command.")
        plan, config = plan._replace(recipe=recipe), recipe.config
        if finished := archive.finished(plan):
            progress.say(
                f"{archive.path or 'The run'} is finished. Resume it with more total_timesteps."
            )
            return finished
        trainer = Trainer(plan, placement_of(plan, archive), hooks, progress)
        trainer.require_memory(config.num_seeds)
        progress.announce(config, trainer.loop.placement.describe())
        (result,), number = trainer.train([(plan, archive)])
    if number is not None:
        how = "bdqn.resume, given the same objects," if plan.objects else "bdqn resume"
        saved = archive.path and config.checkpoint_every
        raise InterruptedRunError(
            f"Stopped by {signal.Signals(number).name} at step {result.summary['steps']:,}."
            + (f" The run is saved in {result.path}; {how} continues it." if saved else ""),
            number,
            result,
        )
    return result


def placement_of(plan: Plan, archive: Archive) -> Placement:
    """Where a run goes when it trains by itself."""
    saved = archive.saved_placement()
    return saved.checked() if saved else Placement.choose(plan.recipe.config)
