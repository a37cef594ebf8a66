"""Target rules, temporal-difference errors and the masked loss."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from bdqn_jax.core import exploration
from bdqn_jax.imports import postponed
from bdqn_jax.types import Number

with postponed("distrax"):  # It brings all of TensorFlow Probability.
    import rlax

Loss = Callable[[Float[Array, "..."]], Float[Array, "..."]]
"""Temporal-difference errors -> losses, element by element."""
TargetRule = Callable[[Float[Array, "K A"], Float[Array, "K A"]], Float[Array, "K"]]
"""(online Q, target Q) at the next state -> the value that each head bootstraps from."""

LOSSES: dict[str, Loss] = {"huber": rlax.huber_loss, "squared": jnp.square}


def double(online: Float[Array, "K A"], target: Float[Array, "K A"]) -> Float[Array, "K"]:
    """Double Q-learning: each head picks the action, and its own target values it."""
    return rlax.batched_index(target, online.argmax(axis=-1))


def plain(online: Float[Array, "K A"], target: Float[Array, "K A"]) -> Float[Array, "K"]:
    """Q-learning: each head's target both picks the action and values it."""
    return target.max(axis=-1)


def optimistic(
    online: Float[Array, "K A"],
    target: Float[Array, "K A"],
    optimism: Number = 1.0,
    prior_scale: Number = 1.0,
) -> Float[Array, "K"]:
    """One hopeful value for all heads. They come to agree, and hope travels to earlier states."""
    return jnp.full(len(target), exploration.hope(target, optimism, prior_scale).max())


def next_value(
    rule: TargetRule,
    online: Float[Array, "K A"],
    target: Float[Array, "K A"],
    legal: Bool[Array, "A"] | None,
) -> Float[Array, "K"]:
    """A rule's value, from legal actions alone; 0 if there are none.

    The legal actions take turns to stand in for the illegal ones, so no rule can read those.
    """
    if legal is None:
        return rule(online, target)
    (allowed,) = jnp.nonzero(legal, size=len(legal))
    stand_in = allowed[jnp.cumsum(~legal) % jnp.maximum(legal.sum(), 1)]
    columns = jnp.where(legal, jnp.arange(len(legal)), stand_in)
    return jnp.where(legal.any(), rule(online[:, columns], target[:, columns]), 0.0)


def value_of(q: Float[Array, "K A"], action: Int[Array, ""]) -> Float[Array, "K"]:
    """Each head's value for one action; NaN if there is no such action."""
    chex.assert_rank([q, action], [2, 0])
    taken = rlax.batched_index(q, jnp.broadcast_to(action, q.shape[:1]))
    return jnp.where((action >= 0) & (action < q.shape[-1]), taken, jnp.nan)


def td_errors(
    q_taken: Float[Array, "K"],
    *,
    reward: Float[Array, "K"],
    discount: Float[Array, ""],
    next_value: Float[Array, "K"],
) -> Float[Array, "K"]:
    """Target minus Q for one transition. No gradient flows through the target."""
    next_value = jnp.where(discount == 0, 0.0, next_value)  # 0 * NaN would be NaN.
    return jax.vmap(rlax.td_learning, (0, 0, None, 0))(q_taken, reward, discount, next_value)


def shortfall(
    q: Float[Array, "B K A"], q_taken: Float[Array, "B K"], legal: Bool[Array, "B A"] | None
) -> Float[Array, "B K"]:
    """How far each action's value is below that of the best legal one. It has no gradient."""
    allowed = q if legal is None else jnp.where(legal[:, None], q, q_taken[..., None])
    return jax.lax.stop_gradient(allowed.max(axis=2) - q_taken)


def masked_loss(
    loss: Loss, td_error: Float[Array, "B K"], mask: Float[Array, "B K"]
) -> Float[Array, ""]:
    """The sum over heads of each head's weighted mean. Where the mask is 0, even NaN is inert."""
    return (mask * loss(jnp.where(mask == 0, 0.0, td_error))).sum() / mask.shape[0]
