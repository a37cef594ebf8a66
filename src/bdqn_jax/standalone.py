"""The learner and the agent, for use in your own loop. They check what they are given.

Observations, actions and masks are the environment's own. Each function is compiled, and composes
with `jit`, `vmap` and `scan`.
"""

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
from bdqn_jax.core.learner import LearnerState
from bdqn_jax.core.values import Weights
from bdqn_jax.envs.steps import MASK_KEY
from bdqn_jax.errors import BdqnError, suggestion
from bdqn_jax.policy import Model, Policy
from bdqn_jax.replay.storage import NO_FRAME
from bdqn_jax.settings import build, contracts, resolution
from bdqn_jax.settings.definitions import Config
from bdqn_jax.settings.parsing import parse
from bdqn_jax.settings.recipe import Parts, Recipe
from bdqn_jax.spaces import Spaces, observations
from bdqn_jax.spaces.actions import Actions
from bdqn_jax.types import Batch, Key, Metrics, Transition, Tree

_SHAPE_BATCHES = (
    *("n_step", "frame_stack", "clip_rewards", "reward_scale", "reward_noise", "relative_noise"),
    *("bonus", "sampler", "recent_fraction", "actor", "normalize_rewards"),
)


def make_learner(
    observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any], **settings: Any
) -> "Learner":
    """The learner that training uses, for your own batches from these gymnasium spaces.

    Takes settings, and `torso`, `head`, `optimizer`, `mask`, `loss`, `target_rule` and `objective`
    as Python objects. No preset applies unless you name one, and the algorithm is bootstrapped.
    """
    recipe, parts = _recipe(observation_space, action_space, False, settings, explores=False)
    if recipe.config.explorer:
        raise BdqnError("The explorer counts the steps that an agent takes. Use make_agent.")
    for name in _SHAPE_BATCHES:
        if name in parts.names or (name in recipe.given and _differs(recipe.config, name)):
            raise BdqnError(
                f"{name} would have no effect: a learner uses batches as they are given. "
                "Apply it to your batches, or use make_agent."
            )
    return Learner(recipe.with_settings(frame_stack=1), parts)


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
    return Agent(*_recipe(observation_space, action_space, masked, settings, explores=True), donate)


class _Standalone:
    """What the learner and the agent have in common."""

    def __init__(self, recipe: Recipe, parts: Parts) -> None:
        self.config, self._spaces, self._model = recipe.config, recipe.spaces, Model(recipe, parts)
        self._q = jax.jit(self._model.q.in_rewards)

    def _obs(self, name: str, obs: Tree, size: int | None, space: Any = None) -> Tree:
        def check(field: observations.Field, array: Array) -> None:
            message = f"{name} must be a batch of observations of shape {field.shape}."
            chex.assert_shape(array, (size, *field.shape), custom_message=message)

        space = space or self._model.space
        obs = observations.conform(space, obs)
        jax.tree.map(check, space, obs)
        return obs

    def _action(self, name: str, action: Any, size: int | None) -> Any:
        action, shape = observations.as_array(action), self._spaces.actions.shape
        chex.assert_shape(action, (size, *shape), custom_message=f"{name} must be {['B', *shape]}.")
        chex.assert_type(action, int, custom_message=f"{name} must hold integers.")
        return action

    def _legal(self, obs: Tree, mask: Any, size: int) -> Any:
        """A mask that is passed, or else the observation's own."""
        if mask is None and self._spaces.masked and isinstance(obs, dict):
            mask = obs.get(MASK_KEY)
        return None if mask is None else self._spaces.actions.legal(mask, (size,))


class Learner(_Standalone):
    """An ensemble of Q-functions and its masked update."""

    def __init__(self, recipe: Recipe, parts: Parts) -> None:
        super().__init__(recipe, parts)
        builder = build.Builder(recipe, contracts.checked(parts))
        self._learner, self._mask = builder.learner(), builder.mask()

    def init(self, key: Key, obs: Tree = None) -> LearnerState:
        """A new state. Given a dataset's observations `obs`, it normalises by their statistics."""
        return self._init(_raw(key), None if obs is None else self._obs("obs", obs, None))

    def update(self, state: LearnerState, batch: Batch) -> tuple[LearnerState, Metrics]:
        """One gradient step on a `Batch`, and any target copy."""
        action, heads = self._action("batch.action", batch.action, None), self.config.num_heads
        size = len(action)
        reward, discount, mask = map(
            observations.as_array, (batch.reward, batch.discount, batch.mask)
        )
        chex.assert_shape(discount, (size,), custom_message="batch.discount must be [B].")
        chex.assert_shape(mask, (size, heads), custom_message="batch.mask must be [B, K].")
        shape = (size, heads)[: max(1, reward.ndim)]
        chex.assert_shape(reward, shape, custom_message="batch.reward must be [B] or [B, K].")
        checked = Batch(
            *(self._obs("batch.obs", batch.obs, size), action, reward, discount),
            *(self._obs("batch.next_obs", batch.next_obs, size), mask),
            self._legal(batch.next_obs, batch.next_action_mask, size),
            self._legal(batch.obs, batch.action_mask, size),
        )
        return self._update(state, checked)

    def q_values(self, state: LearnerState, obs: Tree) -> Float[Array, "B K A"]:
        """Every head's values for a batch of observations, priors included."""
        return self._q(state.weights, self._obs("obs", obs, None))

    def masks(self, key: Key, count: int) -> Float[Array, "B K"]:
        """Each head's weight for `count` transitions. Draw them once, and store them."""
        return self._mask(key, (count, self.config.num_heads))

    def policy(self, state: LearnerState) -> Policy:
        """The policy of a state."""
        return Policy(self._model, _copied(state.policy_weights))

    @functools.cached_property
    def _init(self) -> Any:
        def init(key: Key, obs: Tree) -> LearnerState:
            state, encoder = (
                self._learner.init(key, self._model.recipe.sizes),
                self._model.q.network.encoder,
            )
            return state._replace(
                statistics={} if obs is None else encoder.update(state.statistics, obs)
            )

        return jax.jit(init)

    @functools.cached_property
    def _update(self) -> Any:
        def update(state: LearnerState, batch: Batch) -> tuple[LearnerState, Metrics]:
            mask = batch.mask.astype(jnp.float32)

            def inert(array: Array) -> Array:
                """In a row that no head weighs, a NaN would still reach the gradient as 0 * NaN."""
                used = jnp.expand_dims(mask.any(axis=1), range(1, array.ndim))
                return jnp.where(used | jnp.isfinite(array), array, jnp.zeros_like(array))

            reward = batch.reward.astype(jnp.float32).reshape(len(mask), -1)
            batch = batch._replace(
                obs=jax.tree.map(inert, batch.obs),
                action=self._spaces.actions.encode(batch.action),
                reward=jnp.broadcast_to(reward, mask.shape),
                discount=batch.discount.astype(jnp.float32),
                mask=mask,
            )
            return self._learner.update(state, batch)

        return jax.jit(update)


class Agent(_Standalone):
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
        return self._init(_raw(key), self.numbers | numbers)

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
        return Policy(self._model, _copied(self.check(state).learner.policy_weights))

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
        start = self._agent.truncate(state, everywhere)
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


def _recipe(
    observed: Any, actions: Any, masked: bool, settings: dict[str, Any], explores: bool
) -> tuple[Recipe, Parts]:
    parts, plain = Parts.split(settings)
    layer: dict[str, Any] = parse(plain) | {"python_objects": parts.names}
    space = observations.describe(observed)
    masked |= isinstance(space, dict) and MASK_KEY in space and layer.get("use_action_mask", True)
    advice = {} if explores else {"algorithm": "bootstrapped"}
    if explores and layer.get("algorithm", "explorer") == "explorer":
        advice = resolution.by_spaces(jax.tree.leaves(space), layer)
    return Recipe.resolve([layer], Spaces(space, Actions.of(actions), masked), advice), parts


def _differs(config: Config, name: str) -> bool:
    return getattr(config, name) != getattr(Config(), name)


def _raw(key: Key) -> Array:
    """A state holds keys as plain arrays, which NumPy can read."""
    return jax.random.key_data(key)


def _copied(weights: Weights) -> Weights:
    """A policy must outlive a state that is donated."""
    return jax.tree.map(np.array, weights)
