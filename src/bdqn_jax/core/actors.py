"""Actors: who chooses each action. One is written for a single environment, and then vmapped."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from bdqn_jax.core import exploration
from bdqn_jax.spaces import Sizes
from bdqn_jax.types import Key, Number, Tree

ILLEGAL = -(2.0**60)
"""The value of an illegal action. It is finite, so that means and deviations stay numbers."""
MAX_REPEATS = 10_000


class Guide(NamedTuple):
    """What the explorer tells an actor."""

    novelty: Float[Array, "A"]
    """The novelty that each action is expected to lead to."""
    recent_novelty: Float[Array, ""]
    """The mean novelty of recent steps."""
    cost: Float[Array, "A"]
    """The planner's distance, by way of each action, to one that has seldom been tried."""
    fresh: Bool[Array, ""]
    """Whether this frame is new to its episode."""
    planned_share: Float[Array, ""]
    """The chance that an episode which begins here should follow the planner."""
    novelty_share: Float[Array, ""]
    """The chance that it should otherwise seek novelty."""


class View(NamedTuple):
    """What an actor sees of its environment."""

    obs: Tree
    q: Float[Array, "K A"]
    """Each head's values, with `ILLEGAL` for the illegal actions."""
    legal: Bool[Array, "A"]
    first: Bool[Array, ""]
    """Whether an episode begins here."""
    reward: Float[Array, ""]
    """What the previous action earned. At `first`, that is the last episode's final reward."""
    step: Float[Array, ""]
    """Environment steps of the seed so far."""
    epsilon: Float[Array, ""]
    """The run's chance of a random action at this step."""
    guide: Guide | None = None
    """In training, if the agent has an explorer."""

    def random_action(self, key: Key) -> Int[Array, ""]:
        """A legal action, drawn uniformly."""
        return exploration.argmax(key, self.legal)


class Actor:
    """Greedy on the heads' mean. Override any method; each is a pure function of its state."""

    def init(self, key: Key, sizes: Sizes) -> Tree:
        """One environment's state at the start of the run. It lasts from episode to episode."""
        return None

    def act(self, state: Tree, key: Key, view: View) -> tuple[Tree, Int[Array, ""]]:
        """The next state, and an action counted from 0."""
        return state, exploration.argmax(key, view.q.mean(axis=0))

    def head(self, state: Tree) -> Any:
        """The number to log as the episode's head."""
        return -1


@dataclasses.dataclass(frozen=True)
class OneHead(Actor):
    """Draws a head at each episode's start, and acts by a rule that is told of it."""

    rule: exploration.ActingRule = exploration.bootstrapped

    def init(self, key: Key, sizes: Sizes) -> Tree:
        """The head."""
        return jnp.int32(0)

    def act(self, state: Tree, key: Key, view: View) -> tuple[Tree, Array]:
        """Keep the head until the episode ends."""
        if len(view.q) == 1:
            return state, self.rule(key, view.q, state)
        head_key, key = jax.random.split(key)
        head = jnp.where(view.first, jax.random.randint(head_key, (), 0, len(view.q)), state)
        return head, self.rule(key, view.q, head)

    def head(self, state: Tree) -> Any:
        """The episode's head."""
        return state


@dataclasses.dataclass(frozen=True)
class EpsilonGreedy(Actor):
    """Another actor, whose action is replaced by a random one with the chance `view.epsilon`."""

    actor: Actor

    def init(self, key: Key, sizes: Sizes) -> Tree:
        """The other actor's state."""
        return self.actor.init(key, sizes)

    def act(self, state: Tree, key: Key, view: View) -> tuple[Tree, Array]:
        """The other actor sees every step."""
        key, own_key = jax.random.split(key)
        state, action = self.actor.act(state, key, view)
        draws = jax.random.uniform(own_key, (1 + len(view.legal),))  # One draw is quicker than two.
        random = jnp.where(view.legal, draws[1:], -1).argmax()
        return state, jnp.where(draws[0] < view.epsilon, random, action)

    def head(self, state: Tree) -> Any:
        """The other actor's."""
        return self.actor.head(state)


@dataclasses.dataclass(frozen=True)
class EZGreedy(Actor):
    """Epsilon-z-greedy (Dabney et al. 2021): a random action is taken n times in a row.

    The chance of n is in proportion to n^-`exponent`. The episode's end cuts the repeats short.
    """

    actor: Actor
    exponent: Number = 2.0

    def init(self, key: Key, sizes: Sizes) -> Tree:
        """The other actor's state, the repeated action, and how many repeats are left."""
        return {"actor": self.actor.init(key, sizes), "action": jnp.int32(0), "left": jnp.int32(0)}

    def act(self, state: Tree, key: Key, view: View) -> tuple[Tree, Array]:
        """An action that has become illegal is not repeated."""
        key, coin_key, length_key, action_key = jax.random.split(key, 4)
        inner, greedy = self.actor.act(state["actor"], key, view)
        repeats = (state["left"] > 0) & ~view.first & view.legal[state["action"]]
        chances = jnp.cumsum(jnp.asarray(np.arange(1, MAX_REPEATS + 1), float) ** -self.exponent)
        length = 1 + jnp.searchsorted(chances, chances[-1] * jax.random.uniform(length_key))
        explores = jax.random.uniform(coin_key) < view.epsilon
        left = jnp.where(repeats, state["left"], explores * length)
        action = jnp.where(repeats, state["action"], view.random_action(action_key))
        state = {"actor": inner, "action": action, "left": jnp.maximum(left - 1, 0)}
        return state, jnp.where(left > 0, action, greedy)

    def head(self, state: Tree) -> Any:
        """The other actor's."""
        return self.actor.head(state["actor"])


class Epsilon(NamedTuple):
    """A chance that falls in a straight line over some environment steps, and then stays."""

    start: Number = 0.0
    end: Number = 0.0
    steps: Number = 1

    def at(self, step: Any) -> Any:
        """The chance after `step` steps, which is a NumPy or JAX value."""
        return self.end + (self.start - self.end) * (1 - step / self.steps).clip(0)
