"""The offline loop: updates on what replay holds, while no environment steps."""

import jax
from jaxtyping import Array, Int

from bdqn_jax.core.agent import Numbers
from bdqn_jax.loops.base import Loop, State, Trace
from bdqn_jax.loops.compiled import CompiledLoop


class OfflineLoop(CompiledLoop):
    """Ticks pass as in any run, and bring their updates."""

    def _init_seed(self, seed: Int[Array, ""], numbers: Numbers) -> State:
        return Loop._init_seed(self, seed, numbers)

    def _tick(self, state: State) -> tuple[State, Trace]:
        nothing = jax.tree.map(lambda rows: rows[0], self._blank_trace(state))
        return state._replace(agent=state.agent._replace(ticks=state.agent.ticks + 1)), nothing
