"""The Bootstrapped DQN update, as pure functions of an explicit state."""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from bdqn_jax import exploration, losses, masks, optimizers, spaces
from bdqn_jax.config import Config
from bdqn_jax.networks.ensemble import Ensemble, Params
from bdqn_jax.optimizers import Reading, RowGradient
from bdqn_jax.spaces import Field, Space
from bdqn_jax.types import Batch, Key, Metrics, Parts, Tree


class Weights(NamedTuple):
    """All that Q-values depend on: what a policy keeps."""

    params: Params
    prior: Params | Float[Array, "N K A"] | None
    """The frozen priors; for index observations, simply their values."""


class LearnerState(NamedTuple):
    """All that learning depends on."""

    params: Params
    prior: Params | Float[Array, "N K A"] | None
    target: Params | None
    """None if it would be copied after every update: the parameters then serve as they are."""
    opt_state: optax.OptState
    updates: Int[Array, ""]
    """Updates so far. It stops at 2^31 - 1, and nothing depends on it."""
    target_age: Int[Array, ""]
    """Updates since the targets were copied."""

    @property
    def weights(self) -> Weights:
        """The part that acting needs."""
        return Weights(self.params, self.prior)


class Learner:
    """An ensemble of Q-functions and its masked update."""

    def __init__(self, space: Space, actions: range, config: Config, parts: Parts) -> None:
        self.space, self.actions, self.config, self.parts = space, actions, config, parts
        self.network = Ensemble(space, len(actions), config, parts)
        self.optimizer = optimizers.choose(config, parts.optimizer, self.network)
        self.acting_rule = parts.acting or exploration.named(config)
        self._mask = parts.mask or masks.named(config)
        self._loss = parts.loss or losses.LOSSES[config.loss]
        self._target_rule = parts.target_rule or losses.target_rule(config)
        self.init = jax.jit(self._init)
        """`init(key) -> state`."""
        self.update = jax.jit(self._update)
        """`update(state, batch) -> (state, metrics)`: one gradient step, and any target copy."""
        self.q_values = jax.jit(self._q_values)
        """`q_values(state, obs) -> [B, K, A]`, priors included."""

    @functools.cached_property
    def weight_shapes(self) -> Weights:
        """The shapes and dtypes of a state's weights."""
        return self.init.eval_shape(jax.ShapeDtypeStruct((2,), jnp.uint32)).weights

    def masks(self, key: Key, count: int) -> Float[Array, "B K"]:
        """Each head's weight for `count` transitions. Draw them once, and store them."""
        shape = (count, self.config.num_heads)
        weights = jnp.asarray(self._mask(key, shape), jnp.float32)
        chex.assert_shape(weights, shape, custom_message="A mask has the shape it is asked for.")
        return weights

    def _init(self, key: Key) -> LearnerState:
        params_key, prior_key = jax.random.split(key)
        params = self.network.init(params_key)
        prior: Params | Array | None = None
        if self.config.prior_scale:
            prior = self.network.init(prior_key)
            if prior.table is not None:
                prior = self._spread(self.network.values(prior, prior.table))
        zero = jnp.zeros((), jnp.int32)
        # A copy, because one buffer in two places could not be donated.
        target = jax.tree.map(jnp.copy, params) if self.config.target_period > 1 else None
        return LearnerState(params, prior, target, self.optimizer.init(params), zero, zero)

    def _q_values(self, state: LearnerState | Weights, obs: Tree) -> Float[Array, "B K A"]:
        obs = self._checked_obs("obs", obs, None)
        return self.network.apply(state.params, obs) + self._offset(state.prior, obs)

    def _offset(self, prior: Params | Array | None, obs: Tree) -> Float[Array, "B K A"] | float:
        """What joins the trained values: the scaled priors, and NaN for an index out of range."""
        offset: Array | float = 0.0
        if isinstance(prior, Params):
            offset = self.config.prior_scale * self._spread(self.network.apply(prior, obs))
        elif prior is not None:
            offset = self.config.prior_scale * prior[self.network.rows(obs)]
        if self.network.looks_up:
            known = self.network.rows(obs) == obs - self.space.starts[0]
            offset = jnp.where(known[:, None, None], offset, jnp.nan)
        return offset

    def _spread(self, prior: Float[Array, "B K A"]) -> Float[Array, "B K A"]:
        if not self.config.standardize_priors:
            return prior
        return jax.nn.standardize(prior, axis=1, epsilon=1e-20)

    def _update(self, state: LearnerState, batch: Batch) -> tuple[LearnerState, Metrics]:
        grads, read, metrics = self.gradients(state, batch)
        return self.step(state, grads, read), metrics

    def gradients(self, state: LearnerState, batch: Batch) -> tuple[Params, Reading, Metrics]:
        """The first half of an update: the loss's gradients, what the network read, and metrics."""
        batch = self._checked(batch)
        next_value = self._next_values(state, batch.next_obs)
        offset = self._offset(state.prior, batch.obs)

        def objective(params: Params, inputs: Tree) -> tuple[Float[Array, ""], Metrics]:
            q = self.network.values(params, inputs) + offset
            q_taken = jax.vmap(losses.value_of)(q, batch.action - self.actions.start)
            td_error = jax.vmap(losses.td_errors)(
                q_taken,
                reward=batch.reward,
                discount=self.config.gamma * batch.discount,
                next_value=next_value,
            )
            loss = losses.masked_loss(self._loss, td_error, batch.mask)
            return loss, Metrics(loss, td_error, q_taken)

        # The table's gradient is that of the rows that were read, so it need never be dense.
        inputs = self.network.inputs(state.params.table, batch.obs)
        gradient = jax.grad(objective, (0, 1), has_aux=True)
        (grads, inputs_grad), metrics = gradient(state.params._replace(table=None), inputs)
        if self.network.looks_up:
            grads = grads._replace(table=RowGradient(self.network.rows(batch.obs), inputs_grad))
        return grads, Reading(inputs, batch.mask.any(axis=1)), metrics

    def step(self, state: LearnerState, grads: Params, read: Reading) -> LearnerState:
        """The second half: the optimiser's step, and any target copy."""
        params, opt_state = self.optimizer.step(state.params, state.opt_state, grads, read)
        age = (state.target_age + 1) % self.config.target_period
        target: Tree = state.target
        if target is not None:
            target = optax.periodic_update(params, target, age, self.config.target_period)
        updates = jnp.asarray(optax.safe_increment(state.updates))
        return LearnerState(params, state.prior, target, opt_state, updates, age)

    def _next_values(self, state: LearnerState, next_obs: Tree) -> Float[Array, "B K"]:
        """What each head bootstraps from. XLA drops the online pass if the rule ignores it."""
        offset = self._offset(state.prior, next_obs)
        online = self.network.apply(state.params, next_obs) + offset
        target = self.network.apply(state.target or state.params, next_obs) + offset
        values = jax.vmap(self._target_rule)(online, target)
        chex.assert_shape(values, online.shape[:2], custom_message="A target rule gives [K].")
        return values

    def _checked(self, batch: Batch) -> Batch:
        """The batch with its shapes checked, its dtypes settled and a reward for each head."""
        action = jnp.asarray(batch.action)
        chex.assert_shape(action, (None,), custom_message="batch.action must be [B].")
        chex.assert_type(action, int, custom_message="batch.action must hold integers.")
        size, heads = len(action), self.config.num_heads
        reward, discount, mask = (
            jnp.asarray(x, jnp.float32) for x in (batch.reward, batch.discount, batch.mask)
        )
        chex.assert_shape(discount, (size,), custom_message="batch.discount must be [B].")
        chex.assert_shape(mask, (size, heads), custom_message="batch.mask must be [B, K].")
        shape = (size, heads)[: max(1, reward.ndim)]
        chex.assert_shape(reward, shape, custom_message="batch.reward must be [B] or [B, K].")
        reward = jnp.broadcast_to(reward.reshape(size, -1), (size, heads))

        def inert(array: Array) -> Array:
            """In a row that no head weighs, a NaN would still reach the gradient as 0 * NaN."""
            if not jnp.issubdtype(array.dtype, jnp.floating):
                return array
            used = jnp.expand_dims(mask.any(axis=1), range(1, array.ndim))
            return jnp.where(used | jnp.isfinite(array), array, 0)

        obs = jax.tree.map(inert, self._checked_obs("batch.obs", batch.obs, size))
        next_obs = self._checked_obs("batch.next_obs", batch.next_obs, size)
        return Batch(obs, action.astype(jnp.int32), reward, discount, next_obs, mask)

    def _checked_obs(self, name: str, obs: Tree, size: int | None) -> Tree:
        def check(field: Field, array: Array) -> None:
            message = f"{name} must be a batch of observations of shape {field.shape}."
            chex.assert_shape(array, (size, *field.shape), custom_message=message)

        obs = spaces.conform(self.space, obs, jnp)
        jax.tree.map(check, self.space, obs)
        return obs
