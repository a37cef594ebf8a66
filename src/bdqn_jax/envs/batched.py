"""Copies of a `JaxEnv` that reset themselves, and the check of what one gives."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from bdqn_jax.envs import info
from bdqn_jax.envs.jax_env import JaxEnv
from bdqn_jax.envs.steps import MASK_KEY, Observation, Step
from bdqn_jax.errors import BdqnError
from bdqn_jax.settings import purity
from bdqn_jax.settings.contracts import Wanted, conformed
from bdqn_jax.settings.recipe import Recipe
from bdqn_jax.spaces import observations
from bdqn_jax.types import Key, Tree

_MEND = "Keep what changes in the state that reset and step return, and draw from their key."


class Running(NamedTuple):
    """An episode in progress."""

    state: Tree
    elapsed: Int[Array, ""]
    last_action: Int[Array, ""]
    tally: Float[Array, ""]
    """The sum over this copy's earlier episodes."""


class Batched:
    """Copies of a `JaxEnv` under the run's time limit and sticky actions."""

    def __init__(self, env: JaxEnv, recipe: Recipe) -> None:
        self.env, self.config, self.spaces = env, recipe.config, recipe.spaces

    def reset(self, key: Key, layout: Tree, count: int) -> tuple[Running, Observation]:
        """Begin `count` episodes."""
        return jax.vmap(self._reset, (0, None))(jax.random.split(key, count), layout)

    def step(
        self, key: Key, running: Running, present: Observation, actions: Array, layout: Tree
    ) -> tuple[Running, Step]:
        """Step every copy, and reset those whose episode ends. Actions count from 0."""
        keys = jax.random.split(key, (len(actions), 3))
        each = jax.vmap(self._step, (0, 0, 0, 0, None))
        return each(keys, running, present.legal, actions, layout)

    def _reset(self, key: Key, layout: Tree) -> tuple[Running, Observation]:
        state, obs = self.env.reset(key, layout)
        state = conformed("environment's reset", Wanted("state"), state)
        running = Running(state, jnp.int32(0), jnp.int32(0), jnp.float32(0))
        return running, self._observe(state, obs, layout)

    def _step(
        self, keys: Key, running: Running, legal: Any, action: Int[Array, ""], layout: Tree
    ) -> tuple[Running, Step]:
        if self.config.sticky_actions:
            sticks = jax.random.uniform(keys[0]) < self.config.sticky_actions
            sticks &= True if legal is None else legal[running.last_action]
            action = jnp.where(sticks, running.last_action, action)
        state, obs, reward, terminated, truncated = self.env.step(
            keys[1], running.state, self.spaces.actions.decode(action), layout
        )
        state = conformed("environment's step", Wanted("state", like=running.state), state)
        running = Running(state, running.elapsed + 1, action, running.tally)
        terminal = jnp.asarray(terminated, bool)
        ended = terminal | jnp.asarray(truncated, bool)
        if self.config.max_episode_steps:
            ended |= running.elapsed >= self.config.max_episode_steps
        fresh, first = self._reset(keys[2], layout)
        fresh = fresh._replace(tally=running.tally + self.env.tally(state))
        result = self._observe(state, obs, layout)
        running, present = jax.tree.map(
            lambda new, old: jnp.where(ended, new, old).astype(new.dtype),
            (fresh, first),
            (running, result),
        )
        reward = jnp.asarray(reward, jnp.float32)
        return running, Step(result, reward, terminal, ended, present, self._info(state, layout))

    def blank_info(self, running: Running, layout: Tree, *leading: int) -> dict[str, Array]:
        """NaN for each number that a step's info will hold."""
        names = jax.eval_shape(jax.vmap(lambda one: self._info(one.state, layout)), running)
        return {name: jnp.full(leading, jnp.nan, jnp.float32) for name in names}

    def _info(self, state: Tree, layout: Tree) -> dict[str, Array]:
        return {k: jnp.float32(v) for k, v in info.numbers(self.env.info(state, layout))}

    def _observe(self, state: Tree, obs: Tree, layout: Tree) -> Observation:
        legal = None
        if self.spaces.masked:
            legal = jnp.asarray(self.spaces.actions.legal(_mask(self.env, state, obs, layout)))
        obs = observations.conform(self.spaces.observation, obs)
        return Observation(jax.tree.map(jnp.asarray, obs), legal)


def inspect(env: JaxEnv, action: Any, is_users: bool) -> bool:
    """Check an environment's functions by tracing them. Gives whether it has an action mask."""
    space, found = observations.describe(env.observation_space), []

    def call(method: str, results: str, *arguments: Any) -> Any:
        if is_users:
            purity.require(f"environment's {method}", getattr(env, method), arguments, _MEND)
        given = getattr(env, method)(*arguments)
        if not isinstance(given, tuple) or len(given) != len(results.split()):
            raise BdqnError(f"A JaxEnv's {method} must return ({results}).")
        arrays = jax.tree.leaves(observations.conform(space, given[1]))
        for field, array in zip(jax.tree.leaves(space), arrays, strict=True):
            conformed(f"environment's {method}", Wanted("observation", field.shape), array)
        return given

    def episode(key: Key, action: Array) -> None:
        layout = jax.tree.map(jnp.asarray, env.layout(key))
        state, obs = call("reset", "state, observation", key, layout)
        state = conformed("environment's reset", Wanted("state"), state)
        found.append(_mask(env, state, obs, layout) is not None)
        given = env.info(state, layout)
        if not isinstance(given, dict) or any(map(jnp.ndim, jax.tree.leaves(given))):
            raise BdqnError("A JaxEnv's info must return a dictionary of single numbers.")
        results = "state, observation, reward, terminated, truncated"
        _, _, *scalars = call("step", results, key, state, action, layout)
        for name, value in zip(results.split(", ")[2:], scalars, strict=True):
            conformed("environment's step", Wanted(name, ()), value)

    jax.eval_shape(episode, jax.ShapeDtypeStruct((2,), jnp.uint32), action)
    return found[0]


def _mask(env: JaxEnv, state: Tree, obs: Tree, layout: Tree) -> Any:
    return (
        obs[MASK_KEY]
        if isinstance(obs, dict) and MASK_KEY in obs
        else env.action_mask(state, layout)
    )
