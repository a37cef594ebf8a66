"""Between chunks: evaluates and probes each seed's policy, and sees which seeds stop."""

from typing import Any

import jax
import numpy as np

from bdqn_jax.core.agent import Numbers
from bdqn_jax.errors import FaultError
from bdqn_jax.loops.base import State
from bdqn_jax.loops.seeds import Seeds
from bdqn_jax.parallel import hosts
from bdqn_jax.policy import Model, Policy
from bdqn_jax.settings.recipe import Recipe
from bdqn_jax.training.history import History
from bdqn_jax.training.hooks import Hooks, Snapshot
from bdqn_jax.training.programs import Programs
from bdqn_jax.training.signals import Signals
from bdqn_jax.types import Tree


class Evaluations:
    """Evaluates and probes runs of one structure."""

    def __init__(self, programs: Programs, hooks: Hooks, signals: Signals) -> None:
        self._loop, self._model, self._evaluator = programs
        self._hooks, self._signals = hooks, signals
        self._probe = jax.jit(self._run_probe)

    def model_of(self, recipe: Recipe) -> Model:
        """The model of one such run."""
        return self._model.with_recipe(recipe)

    def keep_policies(self, seeds: Seeds, histories: list[History]) -> None:
        """Make a copy of each of these seeds' weights its last policy."""
        wanted = {history.slot for history in histories}
        weights, layouts = seeds.weights(wanted), seeds.layouts(wanted)
        for history in (each for each in histories if each.slot not in seeds.faults):
            own = weights[history.slot], layouts[history.slot], history.seed
            history.policies["last"] = Policy(self.model_of(history.recipe), *own)

    def run(self, seeds: Seeds, histories: list[History], may_stop: bool) -> dict[int, Any]:
        """Evaluate some seeds, and give their metrics by slot. A signal leaves them unevaluated."""
        self.keep_policies(seeds, histories)
        histories = [history for history in histories if history.slot not in seeds.faults]
        if seeds.config.single_copy and seeds.config.eval_episodes and histories:
            seeds.groups[0].close()
            histories[0].drop_running()
        probed = {history.slot for history in histories if self._hooks.probe}
        states = seeds.copies(_component_states, probed)

        def examine(history: History) -> tuple[Any, Any, str]:
            try:
                numbers = seeds.members[history.slot].numbers
                return *self._examine(history, numbers, states.get(history.slot)), ""
            except FaultError as error:
                return None, None, str(error)

        found = hosts.divide(lambda own: seeds.map(examine, own), histories)
        if self._signals.agreed():
            return {}
        metrics = {}
        for history, (scores, value, fault) in zip(histories, found, strict=True):
            if fault:
                seeds.faults[history.slot] = fault
                continue
            history.evaluated_at = history.step
            if scores:
                metrics[history.slot] = history.add_evaluation(scores)
            if self._hooks.probe:
                history.add_probe(value)
        histories = [history for history in histories if history.slot not in seeds.faults]
        stops = hosts.on_first(lambda: [may_stop and self._stops(each) for each in histories])
        for history, stop in zip(histories, stops, strict=True):
            history.stopped = stop
        return metrics

    def _examine(self, history: History, numbers: Numbers, states: Tree) -> tuple[Any, Any]:
        policy, scores, value = history.policies["last"], {}, None
        if history.config.eval_episodes:
            place = history.seed, history.step
            scores = self._evaluator.play(
                policy.weights, policy.layout, *place, numbers, signals=self._signals.caught
            )
        if self._hooks.probe:
            value = self._probe(policy.weights, policy.layout, states)
            value = jax.tree.map(lambda array: np.asarray(array).tolist(), value)
        return scores, value

    def _run_probe(self, weights: Any, leaves: list[Any], states: Tree) -> Any:
        assert self._hooks.probe is not None
        structure: Any = jax.tree.structure(self._loop.shapes.layout)
        layout = jax.tree.unflatten(structure, leaves[: structure.num_leaves])
        return self._hooks.probe(Snapshot(self._model.q, weights, layout, states))

    def _stops(self, history: History) -> bool:
        solved = history.config.stop_when_solved and history.solved_at is not None
        return solved or bool(self._hooks.stop and self._hooks.stop(history))


def _component_states(state: State) -> dict[str, Tree]:
    agent = state.agent
    return {"actor": agent.acting.actor, "bonus": agent.bonus, "objective": agent.learner.objective}
