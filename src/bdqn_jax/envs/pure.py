"""The interface of a pure JAX environment, and a batch of them that resets itself."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from bdqn_jax import spaces
from bdqn_jax.config import Config
from bdqn_jax.errors import BdqnError
from bdqn_jax.types import Key, Step, Tree


class JaxEnv(abc.ABC):
    """One environment as pure functions. The library adds batching and resets."""

    @property
    @abc.abstractmethod
    def observation_space(self) -> gymnasium.Space[Any]:
        """A gymnasium space. A plain attribute will do."""

    @property
    @abc.abstractmethod
    def action_space(self) -> gymnasium.Space[Any]:
        """A gymnasium `Discrete` space. A plain attribute will do."""

    def layout(self, key: Key) -> Tree:
        """What stays fixed through one seed's run, such as a maze or an action map."""
        return None

    @abc.abstractmethod
    def reset(self, key: Key, layout: Tree) -> tuple[Tree, Tree]:
        """Begin an episode: (state, observation)."""

    @abc.abstractmethod
    def step(
        self, key: Key, state: Tree, action: Int[Array, ""], layout: Tree
    ) -> tuple[Tree, Tree, ArrayLike, ArrayLike, ArrayLike]:
        """Take an action: (state, observation, reward, terminated, truncated)."""

    def tally(self, state: Tree) -> ArrayLike:
        """A number for an episode's final state, which a run sums for reports. No agent sees it."""
        return 0.0


@dataclasses.dataclass(frozen=True)
class Task(JaxEnv):
    """A built-in environment of some size. Its fields are its `env_args`."""

    SIZES: ClassVar[range] = range(2, 2**15 + 1)

    size: int

    @property
    def action_space(self) -> gymnasium.Space[Any]:
        """Two actions."""
        return gymnasium.spaces.Discrete(2)

    @abc.abstractmethod
    def suggested(self, named: Mapping[str, Any]) -> dict[str, Any]:
        """The preset that goes with the settings that were `named`, and lengths for this size."""

    def solved_at(self, returns: Any, evaluations: Any) -> int | None:
        """The episode at which the task's published criterion was met, for reports only.

        `returns` are one seed's training returns, and `evaluations` its evaluations by vote.
        """
        return None


class Running(NamedTuple):
    """An episode in progress."""

    state: Tree
    elapsed: Int[Array, ""]
    last_action: Int[Array, ""]
    tally: Float[Array, ""]
    """The sum over this copy's earlier episodes."""


class Batched:
    """Copies of a `JaxEnv` under the run's time limit and sticky actions."""

    def __init__(self, env: JaxEnv, config: Config) -> None:
        self.env, self.config = env, config
        self.space = spaces.observations(env.observation_space)
        self._first_action = spaces.actions(env.action_space).start

    def reset(self, key: Key, layout: Tree, count: int) -> tuple[Running, Tree]:
        """Begin `count` episodes."""
        return jax.vmap(self._reset, (0, None))(jax.random.split(key, count), layout)

    def step(
        self, key: Key, running: Running, actions: Int[Array, "E"], layout: Tree
    ) -> tuple[Running, Step]:
        """Step every copy, and reset those whose episode ends."""
        keys = jax.random.split(key, (len(actions), 3))
        return jax.vmap(self._step, (0, 0, 0, None))(keys, running, actions, layout)

    def _reset(self, key: Key, layout: Tree) -> tuple[Running, Tree]:
        state, obs = self.env.reset(key, layout)
        state = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.asarray(leaf).dtype), state)
        running = Running(state, jnp.int32(0), jnp.int32(self._first_action), jnp.float32(0))
        return running, spaces.conform(self.space, obs, jnp)

    def _step(
        self, keys: Key, running: Running, action: Int[Array, ""], layout: Tree
    ) -> tuple[Running, Step]:
        if self.config.sticky_actions:
            sticks = jax.random.uniform(keys[0]) < self.config.sticky_actions
            action = jnp.where(sticks, running.last_action, action)
        state, obs, reward, terminated, truncated = self.env.step(
            keys[1], running.state, action, layout
        )
        running = Running(state, running.elapsed + 1, action, running.tally)
        terminal = jnp.asarray(terminated, bool)
        ended = terminal | jnp.asarray(truncated, bool)
        if self.config.max_episode_steps:
            ended |= running.elapsed >= self.config.max_episode_steps
        fresh, first_obs = self._reset(keys[2], layout)
        fresh = fresh._replace(tally=running.tally + self.env.tally(state))
        jax.tree.map(_require_floats_from_the_start, fresh.state, state)
        running = jax.tree.map(
            lambda new, old: jnp.where(ended, new, old).astype(new.dtype), fresh, running
        )
        obs = spaces.conform(self.space, obs, jnp)
        return running, Step(obs, jnp.asarray(reward, jnp.float32), terminal, ended, first_obs)


def _require_floats_from_the_start(first: Array, later: ArrayLike) -> None:
    """A state keeps the dtype that `reset` gave it, which would cut fractions off."""
    if jnp.issubdtype(jnp.result_type(later), jnp.inexact) > jnp.issubdtype(
        first.dtype, jnp.inexact
    ):
        raise BdqnError(
            f"The environment's reset gives a state of {first.dtype} where its step gives floats. "
            "Start that part from a float, such as 0.0."
        )
