"""The offline loop: updates on what replay holds, while no environment steps."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from bdqn_jax.core.agent import Numbers
from bdqn_jax.loops.base import Loop, State, Trace
from bdqn_jax.loops.compiled import CompiledLoop


class OfflineLoop(CompiledLoop):
    """Ticks pass as in any run, and bring their updates."""

    def _init_seed(self, seed: Int[Array, ""], numbers: Numbers) -> State:
        return Loop._init_seed(self, seed, numbers)

    def _chunk(self, state: State, updates: Array, ticks: Int[Array, ""]) -> tuple[State, Trace]:
        learned, metrics = self._learn(state.agent, state.metrics, updates.sum())
        agent = state.agent.with_learned(learned)._replace(ticks=state.agent.ticks + ticks)
        nothing = jnp.zeros((self.max_ticks, self.config.num_envs), bool)
        return state._replace(agent=agent, metrics=metrics), Trace(nothing, nothing, nothing, None)
