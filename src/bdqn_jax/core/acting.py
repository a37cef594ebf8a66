"""From a batch of environments' frames to legal actions. Training and evaluation both run this."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from bdqn_jax.core.actors import ILLEGAL, Actor, Epsilon, Guide, View
from bdqn_jax.core.cells import hashes
from bdqn_jax.core.exploring import NOVELTY
from bdqn_jax.core.faults import Fault
from bdqn_jax.core.memory import Memory, discouraged
from bdqn_jax.core.values import QFunction, Weights
from bdqn_jax.spaces import Sizes, observations
from bdqn_jax.types import Key, Number, Transition, Tree


class ActingState(NamedTuple):
    """What is remembered for each environment."""

    actor: Tree
    frames: Tree
    """The latest frames, if an observation has several."""
    first: Bool[Array, "E"]
    """Whether the next frame begins an episode."""
    reward: Float[Array, "E"]
    off_policy: Bool[Array, "E"] | None = None
    """With an explorer: whether it chose the latest action, against the heads' advice."""
    memory: Memory | None = None


@dataclasses.dataclass(frozen=True)
class Acting:
    """Runs an actor in each environment."""

    q: QFunction
    actor: Actor
    epsilon: Epsilon
    frame_stack: int = 1
    is_noisy: bool = True
    """Whether the network's layers may draw noise."""
    repeat_penalty: Number = None
    """If not None, what an action loses each time the episode takes it at one observation."""

    def init(self, key: Key, sizes: Sizes) -> ActingState:
        """The state of environments that are about to begin."""
        space, count = self.q.network.encoder.space, sizes.num_envs
        remembers = self.q.recall or self.repeat_penalty is not None
        return ActingState(
            actor=jax.vmap(lambda key: self.actor.init(key, sizes))(jax.random.split(key, count)),
            frames=observations.zeros(space, count) if self.frame_stack > 1 else None,
            first=jnp.ones(count, bool),
            reward=jnp.zeros(count, jnp.float32),
            off_policy=jnp.zeros(count, bool) if self.q.cells else None,
            memory=self.q.new_memory(count) if remembers else None,
        )

    def act(
        self,
        state: ActingState,
        weights: Weights,
        keys: Key,
        obs: Tree,
        legal: Bool[Array, "E A"] | None,
        step: Float[Array, ""],
        guide: Callable[..., Guide] | None = None,
    ) -> tuple[ActingState, Int[Array, "E"], Int[Array, ""]]:
        """The next state, each environment's action, and any faults. It takes E + 1 keys.

        `guide` is given the observations, their cells, what is recalled, and each action's repeats.
        """
        memory, frames = state.memory and state.memory.cleared(state.first), obs
        recalled = self.q.recall(memory, frames) if self.q.recall and memory else None
        if state.frames is not None:
            obs = jax.tree.map(
                lambda old, new: jax.vmap(_push)(old, new, state.first), state.frames, obs
            )
            state = state._replace(frames=obs)
        cells: Any = self.q.find_cells(weights, obs)
        q = self.q(weights, obs, keys[0] if self.is_noisy else None, cells, recalled)
        allowed = jnp.ones((len(q), q.shape[-1]), bool) if legal is None else legal
        q = jnp.where(allowed[:, None], q, ILLEGAL)
        repeats: Any = 0.0
        if memory and self.repeat_penalty is not None:
            repeats = memory.repeats(hashes(frames), q.shape[-1])
            q = discouraged(q, repeats, self.repeat_penalty)
        seen = observations.restore(self.q.network.encoder.space, obs)
        view = View(seen, q, allowed, state.first, state.reward, step, self.epsilon.at(step))
        view = view._replace(guide=guide(obs, cells, recalled, repeats) if guide else None)

        def choose(own: Tree, key: Key, view: View) -> tuple[Tree, Array, Array]:
            key, spare_key = (key, None) if legal is None else jax.random.split(key)
            own, chosen = self.actor.act(own, key, view)
            action = jnp.clip(chosen, 0, len(view.legal) - 1).astype(jnp.int32)
            in_range = action == chosen
            if spare_key is not None:
                action = jnp.where(view.legal[action], action, view.random_action(spare_key))
            return own, action, in_range

        axes = View(0, 0, 0, 0, 0, None, None, 0)  # type: ignore[arg-type]
        actor, action, in_range = jax.vmap(choose, (0, 0, axes))(state.actor, keys[1:], view)
        faults = Fault.ACTION.unless(in_range) | Fault.NO_LEGAL_ACTION.unless(allowed.any(axis=1))
        state = state._replace(actor=actor)
        if guide:
            explores = self.heads(state) <= NOVELTY
            state = state._replace(off_policy=explores & (action != q.mean(axis=1).argmax(axis=1)))
        return state, action, faults

    def after(
        self, state: ActingState, frames: Tree, action: Array, reward: Array, ended: Array
    ) -> ActingState:
        """The state once the environments have stepped from these frames."""
        memory = state.memory and self.q.remember(state.memory.cleared(state.first), frames, action)
        return state._replace(first=ended, reward=reward, memory=memory)

    def recalled(self, state: ActingState, step: Transition) -> Bool[Array, "E 2 R"] | None:
        """What is recalled before a step, and after it."""
        if not (self.q.recall and state.memory):
            return None
        before = state.memory.cleared(state.first)
        after = self.q.remember(before, step.obs, step.action)
        return jnp.stack([self.q.recall(before, step.obs), self.q.recall(after, step.next_obs)], 1)

    def heads(self, state: ActingState) -> Int[Array, "E"]:
        """The number that each environment logs as its episode's head."""
        heads = jax.vmap(self.actor.head, axis_size=len(state.first))(state.actor)
        return heads.astype(jnp.int32)


def _push(frames: Array, frame: Array, first: Bool[Array, ""]) -> Array:
    """Add a frame to a stack. An episode's first frame fills it."""
    return jnp.where(first, frame[None], jnp.concatenate([frames[1:], frame[None]]))
