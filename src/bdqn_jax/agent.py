"""The agent that both loops run: it acts, observes and learns, all as pure functions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from bdqn_jax import exploration, spaces
from bdqn_jax.config import Config
from bdqn_jax.learner import Learner, LearnerState, Weights
from bdqn_jax.replay import Replay, ReplayState
from bdqn_jax.sharding.placement import Placement
from bdqn_jax.spaces import Space
from bdqn_jax.types import Key, Metrics, Parts, Step, Tree


class ActorState(NamedTuple):
    """What acting changes."""

    replay: ReplayState
    head: Int[Array, "E"]
    """The head that each environment follows until its episode ends."""
    action: Int[Array, "E"]
    """The action chosen for each environment's present observation, in its own space."""
    key: Key
    sound: Bool[Array, ""]
    """Whether every observation so far was finite, and if it is a category, within its space."""


class StudentState(NamedTuple):
    """What learning changes."""

    learner: LearnerState
    key: Key
    loss: Float[Array, ""]
    """The latest update's loss. Once it is not finite it stays so, for the driver to find."""
    q_taken: Float[Array, "B K"]
    """The values in the latest batch."""


class Agent:
    """A learner, its replay and its acting rule, for environments with frames from `space`."""

    def __init__(
        self, space: Space, actions: range, config: Config, parts: Parts, placement: Placement
    ) -> None:
        self.config, self.actions, self.placement = placement.per_actor(config), actions, placement
        self.learner = Learner(spaces.stack(space, config.frame_stack), actions, config, parts)
        self.replay = Replay(space, self.config)

    def init_student(self, key: Key) -> StudentState:
        """A new learner."""
        key, learner_key = jax.random.split(key)
        q_taken = jnp.zeros((self.learner.config.batch_size, self.config.num_heads), jnp.float32)
        return StudentState(self.learner.init(learner_key), key, jnp.float32(0), q_taken)

    def init_actor(self, key: Key, first_obs: Tree, weights: Weights) -> ActorState:
        """A new actor, with its first actions chosen."""
        zeros = jnp.zeros(self.config.num_envs, jnp.int32)
        actor = ActorState(
            self.replay.init(first_obs), zeros, zeros, key, self._sound(first_obs, False)
        )
        actor = self._draw_heads(actor, jnp.ones_like(zeros, bool))
        return self.act(actor, weights, self.config.epsilon_start)

    def act(
        self, actor: ActorState, weights: Weights, epsilon: Float[Array, ""] | float
    ) -> ActorState:
        """Choose each environment's next action."""
        key, rule_key, dither_key = jax.random.split(actor.key, 3)
        q = self.learner.q_values(weights, self.replay.observation(actor.replay))
        action = exploration.act(self.learner.acting_rule, rule_key, q, actor.head)
        if self.config.epsilon_start or self.config.epsilon_end:
            action = exploration.dither(dither_key, action, epsilon, len(self.actions))
        return actor._replace(action=action + self.actions.start, key=key)

    def observe(self, actor: ActorState, step: Step) -> ActorState:
        """Store what the chosen actions led to, under masks that are drawn now and kept."""
        key, mask_key = jax.random.split(actor.key)
        step = step._replace(reward=self._as_learned(jax.random.fold_in(mask_key, 1), step.reward))
        mask = self.learner.masks(mask_key, self.config.num_envs)
        actor = actor._replace(
            replay=self.replay.add(actor.replay, actor.action, step, mask),
            key=key,
            sound=actor.sound
            & self._sound(step.first_obs, ~step.ended)
            & self._sound(step.obs, step.terminal),
        )
        return self._draw_heads(actor, step.ended)

    def restart(self, actor: ActorState, first_obs: Tree) -> ActorState:
        """Leave the running episodes, whose environments are lost, and begin new ones."""
        actor = actor._replace(replay=self.replay.restart(actor.replay, first_obs))
        return self._draw_heads(actor, jnp.ones_like(actor.head, bool))

    def learn(
        self, student: StudentState, replay: ReplayState, updates: Int[Array, ""]
    ) -> StudentState:
        """Make `updates` updates, each on a fresh sample."""

        def update(_: Array, student: StudentState) -> StudentState:
            key, sample_key = jax.random.split(student.key)
            if self.placement.shards == 1:
                batch = self.replay.sample(replay, sample_key)
                learner, metrics = self.learner.update(student.learner, batch)
            else:
                learner, metrics = self._update_across(student.learner, replay, sample_key)
            loss = jnp.where(jnp.isfinite(student.loss), metrics.loss, student.loss)
            return StudentState(learner, key, loss, metrics.q_taken)

        age = self.placement.lockstep(student.learner.target_age)
        student = student._replace(learner=student.learner._replace(target_age=age))
        return lax.fori_loop(0, updates, update, student)

    def _update_across(
        self, state: LearnerState, replay: ReplayState, key: Key
    ) -> tuple[LearnerState, Metrics]:
        """The same update on many devices: each finds the gradient of a sample of its own."""

        def local(own: tuple[ReplayState, Array], state: LearnerState, key: Key) -> Tree:
            batch = self.replay.sample(own[0], jax.random.fold_in(key, own[1]))
            return self.learner.gradients(state, batch)

        placement = self.placement
        grads, read, (loss, *by_row) = placement.each_shard(local)(
            (replay, placement.shard_ids()), state._replace(opt_state=None), key
        )
        rows, read, by_row = placement.joined((grads.table, read, by_row))
        grads = jax.tree.map(lambda each: each.mean(axis=0), grads._replace(table=None))
        if rows is not None:
            grads = grads._replace(table=rows._replace(values=rows.values / placement.shards))
        state = self.learner.step(state, grads, read)
        params, target = placement.replicated((state.params, state.target))
        return state._replace(params=params, target=target), Metrics(loss.mean(), *by_row)

    def _as_learned(self, key: Key, reward: Float[Array, "E"]) -> Float[Array, "E *K"]:
        """Rewards clipped and scaled. With noise each head has its own, and their mean is exact."""
        config = self.config
        reward = config.reward_scale * (jnp.clip(reward, -1, 1) if config.clip_rewards else reward)
        if not self.replay.rewards_by_head:
            return reward
        noise = jax.nn.standardize(jax.random.normal(key, (len(reward), config.num_heads)))
        deviation = config.reward_noise + config.relative_noise * jnp.abs(reward)
        return reward[:, None] + deviation[:, None] * noise

    def _draw_heads(self, actor: ActorState, where: Bool[Array, "E"]) -> ActorState:
        key, head_key = jax.random.split(actor.key)
        head = jax.random.randint(head_key, where.shape, 0, self.config.num_heads, jnp.int32)
        return actor._replace(head=jnp.where(where, head, actor.head), key=key)

    def _sound(self, obs: Tree, unread: Bool[Array, "E"] | bool) -> Bool[Array, ""]:
        """An `unread` category may be out of range: many tasks step off their grid to end."""

        def check(field: spaces.Field, array: Array) -> Array:
            if not field.sizes:
                return jnp.isfinite(array).all()
            values = array.reshape(len(array), -1) - jnp.array([field.starts])
            return (
                ((values >= 0) & (values < jnp.array([field.sizes]))).all(axis=1) | unread
            ).all()

        return jnp.array(jax.tree.leaves(jax.tree.map(check, self.replay.space, obs))).all()
