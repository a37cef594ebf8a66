"""The default agent's actor. It gives each episode to a head, or to one of two explorers."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bdqn_jax.core.actors import Actor, Guide, View
from bdqn_jax.spaces import Sizes
from bdqn_jax.types import Key, Tree

HEADS, NOVELTY, PLANNER = 0, -2, -3
"""Who leads. The two explorers are logged under these numbers, in place of a head."""
LONGEST_LEAD = 1_000
"""In a longer episode, the leader is drawn anew after this many steps."""
IMPATIENCE = 0.02
"""The chance of that, while a head leads, at each frame that the episode has seen before."""
LEAST_WEIGHT, MOST_WEIGHT, WHOLE_WEIGHT = 0.3, 5.0, 1e4
WHOLE_SHARE = 0.3
"""In this part of novelty's episodes its weight is so large that the heads do not count."""
MOST_EPSILON = 0.5


@dataclasses.dataclass(frozen=True)
class Exploring(Actor):
    """Another actor plays the heads' episodes, and all of them if there is no guide."""

    actor: Actor

    def init(self, key: Key, sizes: Sizes) -> Tree:
        """The other actor's state, who leads and since when, and how novelty is sought."""
        state = {"actor": self.actor.init(key, sizes), "leader": jnp.int32(HEADS)}
        return state | {"age": jnp.int32(0), "weight": jnp.float32(0), "epsilon": jnp.float32(0)}

    def act(self, state: Tree, key: Key, view: View) -> tuple[Tree, Array]:
        """The other actor sees every step."""
        key, own_key = jax.random.split(key)
        inner, action = self.actor.act(state["actor"], key, view)
        if (guide := view.guide) is None:
            return state | {"actor": inner}, action
        draws = jax.random.uniform(own_key, (6 + len(view.legal),))
        stuck = ~guide.fresh & (state["leader"] == HEADS) & (draws[4] < IMPATIENCE)
        begins = view.first | (state["age"] >= LONGEST_LEAD) | stuck
        old = state | {"age": state["age"] + 1}
        state = {k: jnp.where(begins, x, old[k]) for k, x in _drawn(draws[:4], guide).items()}

        plans = state["leader"] == PLANNER
        score = jnp.where(plans, -guide.cost, view.q.mean(axis=0) + state["weight"] * guide.novelty)
        best = score == jnp.where(view.legal, score, -jnp.inf).max()
        allowed = view.legal & (best | (~plans & (draws[5] < state["epsilon"])))
        own = jnp.where(allowed, draws[6:], -1).argmax()
        return state | {"actor": inner}, jnp.where(state["leader"] == HEADS, action, own)

    def head(self, state: Tree) -> Any:
        """The other actor's, or the explorer that leads."""
        return jnp.where(state["leader"] == HEADS, self.actor.head(state["actor"]), state["leader"])


def _drawn(uniform: Float[Array, "4"], guide: Guide) -> dict[str, Array]:
    """A leader; and in case that is novelty, its weight beside the heads and its dithering.

    No one weight suits every task, so it is log-uniform. Its lower end falls as novelty runs out.
    """
    plan, seek, size, noise = uniform
    leader = jnp.where(seek < guide.novelty_share, NOVELTY, HEADS)
    share = size / (1 - WHOLE_SHARE)
    weight = (LEAST_WEIGHT * guide.recent_novelty) ** (1 - share) * MOST_WEIGHT**share
    return {
        "leader": jnp.where(plan < guide.planned_share, PLANNER, leader),
        "age": jnp.int32(0),
        "weight": jnp.where(share < 1, weight, WHOLE_WEIGHT),
        "epsilon": MOST_EPSILON * noise**3,
    }
