"""Target rules, temporal-difference errors and the masked loss."""

import functools

import chex
import jax
import jax.numpy as jnp
import rlax
from jaxtyping import Array, Float, Int

from bdqn_jax import exploration
from bdqn_jax.config import Config
from bdqn_jax.types import Loss, TargetRule


def double(online: Float[Array, "K A"], target: Float[Array, "K A"]) -> Float[Array, "K"]:
    """Double Q-learning: each head picks the action, and its own target values it."""
    return rlax.batched_index(target, online.argmax(axis=-1))


def plain(online: Float[Array, "K A"], target: Float[Array, "K A"]) -> Float[Array, "K"]:
    """Q-learning: each head's target both picks the action and values it."""
    return target.max(axis=-1)


def optimistic(
    online: Float[Array, "K A"], target: Float[Array, "K A"], config: Config
) -> Float[Array, "K"]:
    """One hopeful value for all heads. They come to agree, and hope travels to earlier states."""
    return jnp.full(len(target), exploration.hope(target, config).max())


def target_rule(config: Config) -> TargetRule:
    """The target rule that the settings choose."""
    hopeful = functools.partial(optimistic, config=config)
    rules: dict[str, TargetRule] = {"double": double, "plain": plain, "optimistic": hopeful}
    return rules[config.target_rule]


LOSSES: dict[str, Loss] = {"huber": rlax.huber_loss, "squared": jnp.square}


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


def masked_loss(
    loss: Loss, td_error: Float[Array, "B K"], mask: Float[Array, "B K"]
) -> Float[Array, ""]:
    """The sum over heads of each head's weighted mean. Where the mask is 0, even NaN is inert."""
    losses = loss(jnp.where(mask == 0, 0.0, td_error))
    chex.assert_equal_shape([losses, mask], custom_message="A loss works element by element.")
    return (mask * losses).sum() / mask.shape[0]
