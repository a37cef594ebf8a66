"""From a batch of environments' frames to legal actions. Training and evaluation both run this."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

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


class Appraisal(NamedTuple):
    """The values by which actions are chosen, and what was looked up for them."""

    q: Float[Array, "E K A"]
    is_finite: Bool[Array, "E"]
    """Whether every action's values were, the illegal ones' included."""
    cells: Int[Array, "E F"] | None
    recalled: Bool[Array, "E R"] | None
    repeats: Float[Array, "E A"] | float


def appraise(
    function: QFunction,
    weights: Weights,
    obs: Tree,
    frames: Tree,
    legal: Bool[Array, "E A"] | None,
    memory: Memory | None,
    repeat_penalty: Number,
    key: Key | None = None,
) -> Appraisal:
    """Values with illegal actions ruled out and repeats discouraged. `obs` ends with `frames`."""
    recalled = function.recall(memory, frames) if function.recall and memory else None
    cells = function.find_cells(weights, obs)
    q = function(weights, obs, key, cells, recalled)
    is_finite = jnp.isfinite(q).all(axis=(1, 2))
    if legal is not None:
        q = jnp.where(legal[:, None], q, ILLEGAL)
    if not memory or repeat_penalty is None:
        return Appraisal(q, is_finite, cells, recalled, 0.0)
    repeats = memory.repeats(hashes(frames), q.shape[-1])
    return Appraisal(discouraged(q, repeats, repeat_penalty), is_finite, cells, recalled, repeats)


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
        if state.frames is not None:
            obs = jax.tree.map(
                lambda old, new: jax.vmap(_push)(old, new, state.first), state.frames, obs
            )
            state = state._replace(frames=obs)
        noise_key = keys[0] if self.is_noisy else None
        q, _, *looked_up = appraise(
            self.q, weights, obs, frames, legal, memory, self.repeat_penalty, noise_key
        )
        allowed = jnp.ones((len(q), q.shape[-1]), bool) if legal is None else legal
        seen = observations.restore(self.q.network.encoder.space, obs)
        view = View(seen, q, allowed, state.first, state.reward, step, self.epsilon.at(step))
        view = view._replace(guide=guide(obs, *looked_up) if guide else None)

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

    def recalled(
        self, before: ActingState, after: ActingState, step: Transition
    ) -> Bool[Array, "E 2 R"] | None:
        """What is recalled on each side of a step."""
        if not (self.q.recall and before.memory and after.memory):
            return None
        earlier = self.q.recall(before.memory.cleared(before.first), step.obs)
        return jnp.stack([earlier, self.q.recall(after.memory, step.next_obs)], axis=1)

    def heads(self, state: ActingState) -> Int[Array, "E"]:
        """The number that each environment logs as its episode's head."""
        heads = jax.vmap(self.actor.head, axis_size=len(state.first))(state.actor)
        return heads.astype(jnp.int32)


def _push(frames: Array, frame: Array, first: Bool[Array, ""]) -> Array:
    """Add a frame to a stack. An episode's first frame fills it."""
    return jnp.where(first, frame[None], jnp.concatenate([frames[1:], frame[None]]))
