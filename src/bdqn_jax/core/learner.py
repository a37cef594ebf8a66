"""The Bootstrapped DQN update, as a pure function of an explicit state."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from bdqn_jax.core import losses
from bdqn_jax.core.cells import CellsState
from bdqn_jax.core.objectives import Estimates, Objective
from bdqn_jax.core.optimizers import Optimizer
from bdqn_jax.core.values import QFunction, Weights
from bdqn_jax.networks.encoding import FieldStatistics
from bdqn_jax.networks.ensemble import Params
from bdqn_jax.spaces import Sizes, observations
from bdqn_jax.types import Batch, Key, Metrics, Number, Tree


class LearnerState(NamedTuple):
    """All that learning depends on."""

    params: Params
    prior: Tree
    statistics: FieldStatistics
    cells: CellsState | None
    unit: Float[Array, ""] | None
    target: Params | None
    """None if it would be copied after every update: the parameters then serve as they are."""
    average: Params | None
    """Of the recent parameters, which is free of the jitter of single updates."""
    opt_state: optax.OptState
    objective: Tree
    key: Key
    """With `updates`, it gives each update a key of its own."""
    updates: Int[Array, ""]
    """Updates so far. It stops at 2^31 - 1."""
    target_age: Int[Array, ""]
    """Updates since the targets were copied."""

    @property
    def weights(self) -> Weights:
        """The part that acting needs."""
        return Weights(self.params, self.prior, self.statistics, self.cells, self.unit)

    @property
    def policy_weights(self) -> Weights:
        """Those that are evaluated and saved."""
        params = (self.average or self.params)._replace(cell_values=self.params.cell_values)
        return self.weights._replace(params=params)

    @property
    def observed(self) -> Tree:
        """The part that follows what is observed, and that no update changes."""
        return self.statistics, self.cells, self.unit

    def with_observed(self, observed: Tree) -> "LearnerState":
        """This state with another `observed` part."""
        return self._replace(statistics=observed[0], cells=observed[1], unit=observed[2])


class CellRates(NamedTuple):
    """How far each sample moves the values of its cells: to its target, and to 0."""

    learning: Float[Array, "B F"]
    forgetting: Float[Array, "B F"]


@dataclasses.dataclass(frozen=True)
class Learner:
    """An ensemble of Q-functions and its masked update."""

    q: QFunction
    optimizer: Optimizer
    objective: Objective
    loss: losses.Loss
    target_rule: losses.TargetRule
    gamma: Number
    target_period: int
    averaging: Number = None
    """If not None, the policy averages the parameters over about this part of all updates."""
    action_gap: Number = None
    """If not None, a target loses this part of how far its action is below the best."""

    def init(self, key: Key, sizes: Sizes) -> LearnerState:
        """A new learner."""
        weights_key, objective_key, key = jax.random.split(key, 3)
        weights = self.q.init(weights_key)
        trained = weights.params._replace(cell_values=None)
        return LearnerState(
            *weights,
            # A copy, because one buffer in two places could not be donated.
            target=jax.tree.map(jnp.copy, trained) if self.target_period > 1 else None,
            average=None if self.averaging is None else jax.tree.map(jnp.copy, trained),
            opt_state=self.optimizer.init(trained),
            objective=self.objective.init(objective_key, sizes),
            key=key,
            updates=jnp.int32(0),
            target_age=jnp.int32(0),
        )

    def update(
        self, state: LearnerState, batch: Batch, cell_rates: CellRates | None = None
    ) -> tuple[LearnerState, Metrics]:
        """One gradient step, and any target copy. Actions count from 0, and rewards are [B, K]."""
        network, space = self.q.network, self.q.network.encoder.space
        key = jax.random.fold_in(state.key, state.updates)
        online_key, next_key, target_key, own_key = jax.random.split(key, 4)
        # Cells' values have no target copies, so that a reward travels back through them at once.
        table, trained = state.params.cell_values, state.params._replace(cell_values=None)
        target = state.weights._replace(
            params=(state.target or trained)._replace(cell_values=table)
        )
        cells, next_cells = batch.visit[:2] if batch.visit else (None, None)
        added = self.q.added(state.weights, batch.obs, cells)
        shown = observations.restore_both(space, batch)

        # XLA drops the online pass if the rule ignores it, and shares the priors' between the two.
        next_value = jax.vmap(lambda *one: losses.next_value(self.target_rule, *one))(
            self.q(state.weights, batch.next_obs, next_key, next_cells, batch.recalled_at(1)),
            self.q(target, batch.next_obs, target_key, next_cells, batch.recalled_at(1)),
            batch.next_action_mask,
        )

        def loss(params: Params, inputs: Tree) -> tuple[Float[Array, ""], tuple[Tree, Metrics]]:
            q = network.values(params, inputs, online_key) + added
            q_taken = jax.vmap(losses.value_of)(q, batch.action)
            td_error = jax.vmap(losses.td_errors)(
                q_taken,
                reward=batch.reward,
                discount=self.gamma * batch.discount,
                next_value=next_value,
            )
            if self.action_gap is not None:
                td_error -= self.action_gap * losses.shortfall(q, q_taken, batch.action_mask)
            online = state.weights._replace(params=params._replace(cell_values=table))
            estimates = Estimates(
                td_loss=losses.masked_loss(self.loss, td_error, batch.mask),
                td_error=td_error,
                q_taken=q_taken,
                target=lax.stop_gradient(q_taken + td_error),
                gamma=self.gamma,
                q=q,
                params=params,
                q_values=lambda obs: self.q(online, observations.conform(space, obs), online_key),
                target_values=lambda obs: self.q(target, observations.conform(space, obs)),
            )
            own, value, extra = self.objective.loss(state.objective, own_key, shown, estimates)
            return value, (own, Metrics(value, td_error, q_taken, extra))

        params, opt_state, (objective, metrics) = self.optimizer.step(
            state.weights._replace(params=trained), state.opt_state, loss, batch
        )
        if cell_rates is not None:
            error = jnp.where(batch.mask == 0, 0, batch.mask * metrics.td_error).mean(axis=1)
            at = table.at[cells, batch.action[:, None]]
            steps = cell_rates.learning * error[:, None] - cell_rates.forgetting * at.get()
            table = at.add(steps, mode="drop")
        age = (state.target_age + 1) % self.target_period

        def followed(copy: Tree, rule: Callable[[Array, Array], Array]) -> Tree:
            new = functools.partial(self.optimizer.followed, opt_state, rule, copy, params)
            return copy and _when(age == 0, new, copy)

        state = state._replace(
            params=params._replace(cell_values=table),
            target=followed(state.target, lambda _, new: new),
            average=followed(state.average, functools.partial(self._averaged, state.updates)),
            opt_state=opt_state,
            objective=objective,
            updates=jnp.asarray(optax.safe_increment(state.updates)),
            target_age=age,
        )
        return state, metrics

    def _averaged(self, updates: Array, old: Array, new: Array) -> Tree:
        """It moves only as the targets are copied, so it costs little."""
        rate = jnp.minimum(self.target_period / (self.averaging * updates), 1)
        return optax.incremental_update(new, old, rate)


def _when(is_due: Bool[Array, ""], new: Callable[[], Tree], old: Tree) -> Tree:
    """`new()` or `old`. At a branch a GPU's host would wait, so there both are computed."""

    def select() -> Tree:
        return optax.tree.where(is_due, new(), old)

    return lax.platform_dependent(
        cuda=select, rocm=select, default=lambda: lax.cond(is_due, new, lambda: old)
    )
