"""The whole agent, on environments that you step."""

import dataclasses
import functools
from typing import Any

import chex
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from bdqn_jax.core import faults
from bdqn_jax.core.agent import AgentState
from bdqn_jax.errors import BdqnError, suggestion
from bdqn_jax.policy import Policy
from bdqn_jax.replay.storage import NO_FRAME
from bdqn_jax.settings import build
from bdqn_jax.settings.parsing import parse
from bdqn_jax.settings.recipe import Parts, Recipe
from bdqn_jax.spaces import observations
from bdqn_jax.standalone.base import Standalone, copied, raw_key, recipe_for
from bdqn_jax.types import Batch, Key, Metrics, Transition, Tree


def make_agent(
    observation_space: gymnasium.Space[Any],
    action_space: gymnasium.Space[Any],
    *,
    masked: bool = False,
    donate: bool = False,
    **settings: Any,
) -> "Agent":
    """The agent that training runs, for `num_envs` of your own environments with these spaces.

    Takes settings and Python objects as `train` does. With another algorithm than the default, no
    preset applies unless you name one. `masked` says that you will pass action masks. With
    `donate`, each call uses up the state that it is given, and replay is updated in place.
    """
    return Agent(
        *recipe_for(observation_space, action_space, masked, settings, explores=True), donate
    )


class Agent(Standalone):
    """Acts, observes and learns, as pure functions of an explicit state."""

    def __init__(self, recipe: Recipe, parts: Parts, donate: bool) -> None:
        super().__init__(recipe, parts)
        self._agent, self._fatal = build.agent(recipe, parts), int(build.fatal_faults(parts))
        self.numbers = self._agent.numbers
        """The settings that are data in the state, which `init` can give other values."""
        self._storage = self._agent.components(self.numbers).replay.storage
        jit = functools.partial(jax.jit, donate_argnums=(0,) * donate)
        self._init, self._gather = jax.jit(self._agent.init), jax.jit(self._gathered)
        self._truncate = jit(self._agent.truncate)
        self._observe, self._fill = jit(self._observed), jit(self._filled)
        self._act = _leaving_storage(self._agent.act, jit)
        self._learn = _leaving_storage(self._agent.learn, jit)

    def init(self, key: Key, **numbers: Any) -> AgentState:
        """A new state, with other values for any of `numbers`. They may be traced."""
        for name in numbers.keys() - self.numbers.keys():
            known = f" Its numbers are {', '.join(self.numbers)}."
            raise BdqnError(
                f"{name} is no number of this agent.{suggestion(name, self.numbers) or known} "
                "Give other settings, and any that is 0 by default, to make_agent."
            )
        parse({k: v for k, v in numbers.items() if isinstance(v, int | float)})
        return self._init(raw_key(key), self.numbers | numbers)

    def act(
        self, state: AgentState, obs: Tree, action_mask: Any = None
    ) -> tuple[AgentState, Array]:
        """Each environment's action, for one frame of each and any mask of the legal actions."""
        count = self.config.num_envs
        frames = self._obs("obs", obs, count, self._spaces.observation)
        state, index = self._act(state, frames, self._required(obs, action_mask, count))
        return self.check(state), self._spaces.actions.decode(index)

    def observe(self, state: AgentState, transition: Transition) -> AgentState:
        """Store one `Transition` of each environment."""
        return self.check(self._observe(state, self._checked(transition, self.config.num_envs)))

    def learn(self, state: AgentState) -> tuple[AgentState, Metrics]:
        """Make one update, on a batch that the sampler draws from replay."""
        state, metrics = self._learn(state)
        return self.check(state), metrics

    def truncate(self, state: AgentState, where: Any = True) -> AgentState:
        """End the episodes of some environments, or all, which you are about to reset."""
        return self._truncate(
            state, jnp.broadcast_to(jnp.asarray(where, bool), self.config.num_envs)
        )

    def fill(self, state: AgentState, transitions: Transition) -> AgentState:
        """Store N logged transitions, in order of time. They count as no steps of the agent's."""
        checked, lanes = self._checked(transitions, None), self.config.num_envs
        if len(checked.action) % lanes or len(checked.action) > self._storage.capacity:
            raise BdqnError(
                f"There are {len(checked.action):,} transitions. Give a multiple of num_envs "
                f"({lanes}), and at most buffer_size ({self._storage.capacity:,})."
            )
        return self.check(self._fill(state, checked))

    def size(self, state: AgentState) -> Array:
        """How many transitions replay holds."""
        return state.replay.storage.ticks * self.config.num_envs

    def transitions(self, state: AgentState) -> Batch:
        """All that replay holds as it would be learned from, oldest first. Not under `jit`."""
        rank, lanes = np.arange(int(self.size(state))), self.config.num_envs
        return self._gather(state, rank[::-1] // lanes, rank % lanes)

    def q_values(self, state: AgentState, obs: Tree) -> Float[Array, "B K A"]:
        """Every head's values for a batch of whole observations, priors included."""
        return self._q(state.learner.weights, self._obs("obs", obs, None))

    def policy(self, state: AgentState) -> Policy:
        """The policy of a state."""
        return Policy(self._model, copied(self.check(state).learner.policy_weights))

    def check(self, state: AgentState) -> AgentState:
        """Raise the error for any fault so far, such as a NaN reward. Under `jit` it cannot."""
        if not isinstance(state.faults, jax.core.Tracer):
            bits = np.bitwise_or.reduce(np.array(state.faults), axis=None) & self._fatal
            faults.raise_first(bits, "in your loop", self._spaces.actions.count)
        return state

    def _required(self, obs: Tree, mask: Any, size: int) -> Any:
        legal = self._legal(obs, mask, size)
        if (legal is not None) != self._spaces.masked:
            raise BdqnError("Pass action masks always, with masked=True in make_agent; or never.")
        return legal

    def _checked(self, step: Transition, size: int | None) -> Transition:
        action, space = self._action("action", step.action, size), self._spaces.observation
        size = len(action)

        def column(name: str, dtype: type) -> Any:
            array = observations.as_array(getattr(step, name)).astype(dtype)
            chex.assert_shape(
                array, (size,)[: array.ndim], custom_message=f"{name} must be [{size}]."
            )
            return array | np.zeros(size, bool) if dtype is bool else array + np.zeros(size, dtype)

        return Transition(
            *(self._obs("obs", step.obs, size, space), action, column("reward", np.float32)),
            self._obs("next_obs", step.next_obs, size, space),
            *(column("terminated", bool), column("truncated", bool)),
            self._required(step.obs, step.action_mask, size),
            self._required(step.next_obs, step.next_action_mask, size),
            column("life_lost", bool),
        )

    def _observed(self, state: AgentState, step: Transition) -> AgentState:
        """A transition that does not begin where the last one ended begins a new episode."""
        held = state.replay.storage
        pairs = zip(
            *map(jax.tree.leaves, (self._storage.latest_frames(held), step.obs)), strict=True
        )
        moved = jnp.array([(a != b).reshape(len(a), -1).any(axis=1) for a, b in pairs]).any(axis=0)
        state = self._agent.truncate(state, moved & (held.current[:, 0] != NO_FRAME))
        return self._agent.observe(
            state, step._replace(action=self._spaces.actions.encode(step.action))
        )

    def _filled(self, state: AgentState, steps: Transition) -> AgentState:
        """Each environment's lane takes a stretch of consecutive transitions."""
        everywhere = jnp.ones(self.config.num_envs, bool)
        ticks = jax.tree.map(
            lambda x: x.reshape(len(everywhere), -1, *x.shape[1:]).swapaxes(0, 1), steps
        )
        start = self._agent.truncate(state.for_logged_steps, everywhere)
        filled, _ = lax.scan(lambda own, step: (self._observed(own, step), None), start, ticks)
        filled = self._agent.truncate(filled, everywhere)
        return filled._replace(acting=state.acting, ticks=state.ticks)

    def _gathered(self, state: AgentState, age: Array, lane: Array) -> Batch:
        storage = dataclasses.replace(self._storage, gamma=state.numbers["gamma"])
        batch = storage.gather(state.replay.storage, storage.ids(state.replay.storage, age, lane))
        return batch._replace(action=self._spaces.actions.decode(batch.action), visit=None)


def _leaving_storage(function: Any, jit: Any) -> Any:
    """Compile a function that only reads what replay stores, so that it is not copied."""

    def holding(state: AgentState, storage: Any) -> AgentState:
        return state._replace(replay=state.replay._replace(storage=storage))

    @jit
    def compiled(rest: AgentState, storage: Any, *arguments: Any) -> tuple[AgentState, Any]:
        state, result = function(holding(rest, storage), *arguments)
        return holding(state, None), result

    def call(state: AgentState, *arguments: Any) -> tuple[AgentState, Any]:
        rest, result = compiled(holding(state, None), state.replay.storage, *arguments)
        return holding(rest, state.replay.storage), result

    return call
