"""The agent that every loop runs: it acts, observes and learns, all as pure functions."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from bdqn_jax.core.acting import Acting, ActingState
from bdqn_jax.core.bonuses import Bonus
from bdqn_jax.core.explorer import Explorer, ExplorerState
from bdqn_jax.core.faults import Fault
from bdqn_jax.core.learner import Learner, LearnerState
from bdqn_jax.core.masks import Mask
from bdqn_jax.core.rewards import Rewards, widened
from bdqn_jax.core.values import unit_of
from bdqn_jax.replay import Replay, ReplayState
from bdqn_jax.spaces import Sizes, observations
from bdqn_jax.spaces.observations import restore_both
from bdqn_jax.types import Key, Metrics, Number, Transition, Tree

Numbers = dict[str, Number]
"""The rates, scales and probabilities. They are data, so other values need no new program."""


class Components(NamedTuple):
    """What an agent is put together from."""

    acting: Acting
    bonus: Bonus
    bonus_scale: Number
    rewards: Rewards
    mask: Mask
    replay: Replay
    learner: Learner
    explorer: Explorer | None


class AgentState(NamedTuple):
    """All that an agent's future depends on."""

    numbers: Numbers
    acting: ActingState
    bonus: Tree
    replay: ReplayState
    learner: LearnerState
    explorer: ExplorerState | None
    sums: Float[Array, "E"] | None
    """Each episode's discounted sum of past rewards, if rewards are normalised."""
    key: Key
    ticks: Int[Array, ""]
    """Steps of all environments together. It stops at 2^31 - 1."""
    faults: Int[Array, ""]
    """A bit for each kind of `Fault` so far."""

    @property
    def learned(self) -> Tree:
        """What `learn` changes. A loop of updates need carry no more."""
        learner = self.learner._replace(prior=None).with_observed((None,) * 3)
        return (
            learner,
            self.explorer and self.explorer.learner,
            self.bonus,
            self.replay.sampler,
            self.key,
            self.faults,
        )

    @property
    def for_logged_steps(self) -> "AgentState":
        """This state, about to observe actions that its heads did not choose."""
        off_policy = jax.tree.map(jnp.ones_like, self.acting.off_policy)
        return self._replace(acting=self.acting._replace(off_policy=off_policy))

    def with_learned(self, learned: Tree) -> "AgentState":
        """This state with another `learned` part."""
        learner, novelty, bonus, sampler, key, faults = learned
        learner = learner._replace(prior=self.learner.prior).with_observed(self.learner.observed)
        replay = self.replay._replace(sampler=sampler)
        explorer = self.explorer and self.explorer._replace(learner=novelty)
        return self._replace(
            learner=learner, explorer=explorer, bonus=bonus, replay=replay, key=key, faults=faults
        )


@dataclasses.dataclass(frozen=True)
class Agent:
    """Each function puts the components together from the numbers in the state, as it is traced."""

    sizes: Sizes
    numbers: Numbers
    """Those that a new state gets."""
    components: Callable[[Numbers], Components]

    def init(self, key: Key, numbers: Numbers) -> AgentState:
        """A new agent, whose environments are about to begin."""
        numbers = {name: jnp.float32(value) for name, value in numbers.items()}
        parts, zero = self.components(numbers), jnp.int32(0)
        key, acting_key, bonus_key, replay_key, learner_key = jax.random.split(key, 5)
        explorer = None
        if parts.explorer:
            key, explorer_key = jax.random.split(key)
            explorer = parts.explorer.init(explorer_key, self.sizes)
        return AgentState(
            numbers=numbers,
            acting=parts.acting.init(acting_key, self.sizes),
            bonus=parts.bonus.init(bonus_key, self.sizes),
            replay=parts.replay.init(replay_key, self.sizes),
            learner=parts.learner.init(learner_key, self.sizes),
            explorer=explorer,
            sums=jnp.zeros(self.sizes.num_envs, jnp.float32) if parts.learner.q.has_unit else None,
            key=key,
            ticks=zero,
            faults=zero,
        )

    def act(
        self, state: AgentState, obs: Tree, legal: Bool[Array, "E A"] | None = None
    ) -> tuple[AgentState, Int[Array, "E"]]:
        """Choose each environment's action for its present frame."""
        keys = jax.random.split(state.key, self.sizes.num_envs + 2)
        parts, weights, guide = self.components(state.numbers), state.learner.weights, None
        if parts.explorer and state.explorer:
            guide = functools.partial(parts.explorer.guide, state.explorer, weights, obs)
        acting, action, faults = parts.acting.act(
            state.acting, weights, keys[1:], obs, legal, self._steps(state), guide
        )
        return state._replace(acting=acting, key=keys[0], faults=state.faults | faults), action

    def observe(self, state: AgentState, step: Transition) -> AgentState:
        """Store what the actions led to, under masks that are drawn now and kept."""
        parts, space = self.components(state.numbers), self.sizes.frame
        network = parts.learner.q.network
        key, bonus_key, reward_key, mask_key = jax.random.split(state.key, 4)
        acting = parts.acting.after(state.acting, step.obs, step.action, step.reward, step.ended)
        recalled = parts.acting.recalled(state.acting, acting, step)
        step = step._replace(first=state.acting.first, recalled=recalled)
        bonus, extra = parts.bonus.observe(state.bonus, bonus_key, restore_both(space, step))
        reward = parts.rewards(reward_key, step.reward, parts.bonus_scale * extra)
        mask = parts.mask(mask_key, (self.sizes.num_envs, network.num_heads))
        statistics = network.encoder.update(state.learner.statistics, step.obs)
        state = state._replace(learner=state.learner._replace(statistics=statistics))
        state = _with_unit(state, parts.learner.gamma, reward)
        if parts.explorer and state.explorer:
            counts, cells, visit = parts.explorer.observe(
                state.explorer.counts, state.learner.weights, step, self._steps(state, later=1)
            )
            off_policy = visit.off_policy | state.acting.off_policy
            step = step._replace(visit=visit._replace(off_policy=off_policy))
            state = state._replace(
                explorer=state.explorer._replace(counts=counts),
                learner=state.learner._replace(cells=cells),
            )
        readable = observations.are_valid(space, step.next_obs, unread=step.terminated)
        faults = (
            Fault.REWARD.unless(jnp.isfinite(step.reward))
            | Fault.OBSERVATION.unless(observations.are_valid(space, step.obs) & readable)
            | Fault.ACTION.unless(step.action >= 0)
        )
        return state._replace(
            acting=acting,
            bonus=bonus,
            replay=parts.replay.add(state.replay, step._replace(reward=reward), mask),
            key=key,
            ticks=jnp.asarray(optax.safe_increment(state.ticks)),
            faults=state.faults | faults,
        )

    def learn(self, state: AgentState) -> tuple[AgentState, Metrics]:
        """Make one update, on a fresh sample."""
        parts, unit = self.components(state.numbers), unit_of(state.learner.weights)
        key, sample_key, bonus_key = jax.random.split(state.key, 3)
        sample = parts.replay.sample(state.replay, sample_key, self._steps(state))
        batch, ids, is_stored, novelty_batch = sample
        shown = restore_both(self.sizes.frame, batch)
        bonus, extra = parts.bonus.learn(state.bonus, bonus_key, shown)
        reward = batch.reward.reshape(len(ids), -1) + parts.bonus_scale * extra[:, None]
        batch = batch._replace(reward=jnp.broadcast_to(reward / unit, batch.mask.shape))
        explorer, rates = state.explorer, None
        if parts.explorer and explorer and batch.visit and novelty_batch:
            rates = parts.explorer.cell_rates(explorer.counts, batch.visit.cells, batch.action)
            novelty = parts.explorer.learn(explorer, state.learner.statistics, novelty_batch)
            explorer = explorer._replace(learner=novelty)
        learner, metrics = parts.learner.update(state.learner, batch, rates)
        faults = Fault.SAMPLE.unless(is_stored) | Fault.LOSS.unless(jnp.isfinite(metrics.loss))
        state = state._replace(
            bonus=bonus,
            replay=parts.replay.update(state.replay, ids, metrics),
            learner=learner,
            explorer=explorer,
            key=key,
            faults=state.faults | faults,
        )
        return state, metrics._replace(
            td_error=metrics.td_error * unit, q_taken=metrics.q_taken * unit
        )

    def truncate(self, state: AgentState, where: Bool[Array, "E"]) -> AgentState:
        """Leave some environments' running episodes. Their next frames begin new ones."""
        return state._replace(
            acting=state.acting._replace(first=state.acting.first | where),
            replay=self.components(state.numbers).replay.truncate(state.replay, where),
        )

    def heads(self, state: AgentState) -> Int[Array, "E"]:
        """The head that each environment follows, for the log."""
        return self.components(state.numbers).acting.heads(state.acting)

    def _steps(self, state: AgentState, later: int = 0) -> Float[Array, ""]:
        return (jnp.float32(state.ticks) + later) * jnp.float32(self.sizes.num_envs)


def _with_unit(state: AgentState, gamma: Number, reward: Array) -> AgentState:
    """The state once its unit of value has taken in a step's rewards, [E] or [E, K]."""
    if state.sums is None or state.learner.unit is None:
        return state
    earlier = jnp.where(state.acting.first, 0, gamma * state.sums)
    sums = earlier + reward.reshape(len(earlier), -1).mean(axis=1)
    unit = widened(state.learner.unit, sums)
    return state._replace(sums=sums, learner=state.learner._replace(unit=unit))
