"""Evaluation apart from training: fresh environments, raw scores, and no learning.

Each environment plays exactly one episode at a time, so short episodes are never favoured.
"""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from bdqn_jax.core import exploration, faults
from bdqn_jax.core.acting import Acting, ActingState
from bdqn_jax.core.actors import Actor, Epsilon, EpsilonGreedy, View
from bdqn_jax.core.agent import Numbers
from bdqn_jax.core.faults import Fault
from bdqn_jax.core.values import Weights
from bdqn_jax.envs.batched import Batched
from bdqn_jax.envs.host import HostEnvs
from bdqn_jax.envs.registry import Environment
from bdqn_jax.envs.steps import Observation, Step
from bdqn_jax.loops.base import Stream
from bdqn_jax.settings import contracts
from bdqn_jax.settings.build import Builder
from bdqn_jax.settings.recipe import Parts, Recipe
from bdqn_jax.spaces import Sizes, observations
from bdqn_jax.types import Key, Tree

VOTE, ACTING = -1, -2
"""Who plays an episode, besides the heads, which are numbered from 0."""
MAX_HOST_ENVS, MAX_COMPILED_ENVS = 32, 1_024
_Agent = tuple[Weights, Numbers]


class Scores(NamedTuple):
    """Episodes played by one policy."""

    returns: Any
    lengths: Any
    running: Any
    """Whether the episode had not ended: once play is over, whether the step cap cut it."""
    info: dict[str, Any]
    """The environment's numbers at each episode's end; NaN where it gave none."""

    def after(self, step: Step) -> "Scores":
        """The scores one step later. It serves NumPy and JAX arrays alike."""
        returns = self.returns + step.reward * self.running
        where, ends = returns.__array_namespace__().where, self.running & step.ended
        info = {k: where(ends, v, self.info.get(k, np.nan)) for k, v in step.info.items()}
        lengths, running = self.lengths + self.running, self.running & ~step.ended
        return Scores(returns, lengths, running, self.info | info)

    def mean_info(self) -> dict[str, float]:
        """The mean of each of the environment's numbers, over the episodes that have it."""
        known = {name: x[np.isfinite(x)] for name, x in sorted(self.info.items())}
        return {name: float(x.mean(dtype=float)) for name, x in known.items() if len(x)}

    def summary(self) -> dict[str, Any]:
        """The scores as plain data."""
        return {
            "mean_return": float(self.returns.mean(dtype=float)),
            "std_return": float(self.returns.std(dtype=float)),
            "mean_length": float(self.lengths.mean()),
            "cut_short": int(self.running.sum()),
            "info": self.mean_info(),
            "returns": self.returns.tolist(),
        }


class _VoteOrHead(Actor):
    """Its state says who plays."""

    def act(self, state: Tree, key: Key, view: View) -> tuple[Tree, Array]:
        own = view.q[jnp.maximum(state, 0)].argmax()
        return state, jnp.where(state == VOTE, exploration.vote(view.q), own)


@dataclasses.dataclass(frozen=True)
class _Players(Actor):
    """Its state is who plays, and the state of the actor from training."""

    fixed: Actor
    trained: Actor

    def init(self, key: Key, sizes: Sizes) -> Tree:
        return None, self.trained.init(key, sizes)

    def act(self, state: Tree, key: Key, view: View) -> tuple[Tree, Array]:
        who, (own, action) = state[0], self.trained.act(state[1], key, view)
        return (who, own), jnp.where(who == ACTING, action, self.fixed.act(who, key, view)[1])


class Evaluator:
    """Plays weights under the `eval_` settings of a recipe."""

    def __init__(self, env: Environment, recipe: Recipe, parts: Parts) -> None:
        self.env, self.recipe, self.config = env, recipe, recipe.config
        self._parts = contracts.checked(parts)
        self._jitted = jax.jit(self._begin), jax.jit(self._act), jax.jit(self._play_compiled)

    def play(
        self,
        weights: Weights,
        layout: list[Any],
        seed: int,
        step: int,
        numbers: Numbers,
        film: Callable[[Any], None] | None = None,
        signals: Sequence[int] = (),
    ) -> dict[str, Scores]:
        """The scores of the vote, and if asked for of the actor and of each head.

        Each `step` has streams of its own. `numbers` are the agent's, and replace the recipe's.
        `film` is given each frame of the first episode. Once `signals` holds anything, play on
        the host is abandoned, and means nothing.
        """
        config, entropy = self.config, [seed, Stream.EVALUATION, step]
        names = {VOTE: "vote"} | ({ACTING: "acting"} if config.eval_acting else {})
        names |= {head: f"head-{head}" for head in range(config.num_heads * config.eval_per_head)}
        players = np.repeat(list(names), config.eval_episodes).astype(np.int32)
        most = MAX_COMPILED_ENVS if self.env.jax_env else 1 if config.single_copy else MAX_HOST_ENVS
        count = -(-len(players) // most)
        waves = np.resize(players, (count, -(-len(players) // count)))  # Any surplus is dropped.
        keys = np.random.SeedSequence(entropy).generate_state(2 * count).reshape(count, 2)
        agent = jax.device_put((weights, {k: np.float32(v) for k, v in numbers.items()}))
        results: list[Scores] = []
        with self._player(layout, waves.shape[1], entropy, film, signals) as play:
            for key, wave in zip(keys, waves, strict=True):
                scores, bits = play(agent, key, wave, np.float32(step))
                bits = int(bits) | Fault.REWARD * (not np.isfinite(scores.returns).all())
                faults.raise_first(bits, "in evaluation", self.recipe.spaces.actions.count)
                results.append(scores)
        absent = {k: np.full(waves.shape[1], np.nan) for scores in results for k in scores.info}
        results = [scores._replace(info=absent | scores.info) for scores in results]
        joined = jax.tree.map(lambda *each: np.concatenate(each)[: len(players)], *results)
        return {
            name: jax.tree.map(operator.itemgetter(players == who), joined)
            for who, name in names.items()
        }

    def _acting(self, numbers: Numbers) -> Acting:
        config, builder = self.config, Builder(self.recipe, self._parts, numbers)
        fixed = EpsilonGreedy(_VoteOrHead()) if config.eval_epsilon else _VoteOrHead()
        players = _Players(fixed, builder.actor() if config.eval_acting else Actor())
        epsilon = Epsilon(config.eval_epsilon, config.eval_epsilon)
        return builder.acting(builder.q_function(), players, epsilon, is_noisy=False)

    @contextlib.contextmanager
    def _player(
        self, layout: list[Any], count: int, entropy: list[int], film: Any, signals: Sequence[int]
    ) -> Iterator[Any]:
        """A function that plays one wave of `count` episodes."""
        if self.env.jax_env:
            yield functools.partial(self._jitted[2], layout)
            return
        with contextlib.closing(self.env.open(self.config, count, entropy, bool(film))) as envs:
            envs.set_statistics(layout, frozen=True)
            films = iter([film])
            yield lambda *wave: self._play_host(envs, next(films, None), signals, *wave)

    def _begin(self, key: Key, players: Array, numbers: Numbers) -> tuple[ActingState, Key]:
        key, init_key = jax.random.split(key)
        state = self._acting(numbers).init(
            init_key, dataclasses.replace(self.recipe.sizes, num_envs=len(players))
        )
        return state._replace(actor=(players, state.actor[1])), key

    def _act(
        self, carry: Tree, agent: _Agent, present: Observation, reward: Array, step: Array
    ) -> Tree:
        """The next carry, the actions and any faults. Only each first episode counts."""
        state, keys = carry[0]._replace(reward=reward), jax.random.split(carry[1], len(reward) + 2)
        acting = self._acting(agent[1])
        state, action, bits = acting.act(state, agent[0], keys[1:], *present, step)
        valid = observations.are_valid(self.recipe.spaces.observation, present.obs)
        state = acting.after(state, present.obs, action, reward, jnp.zeros_like(state.first))
        return (state, keys[0]), action, bits | Fault.OBSERVATION.unless(valid)

    def _play_host(
        self,
        envs: HostEnvs,
        film: Any,
        signals: Sequence[int],
        agent: _Agent,
        key: Key,
        players: Any,
        step: Any,
    ) -> tuple[Scores, Any]:
        count, (begin, act, _) = len(players), self._jitted
        scores = Scores(np.zeros(count), np.zeros(count, int), np.ones(count, bool), {})
        carry, reward, bits = begin(key, players, agent[1]), np.zeros(count), 0
        present = envs.reset(self.recipe.spaces)
        for _ in range(self.config.eval_max_steps):
            if film and scores.running[0]:
                film(envs.render())
            carry, actions, bits = act(carry, agent, present, reward.astype(np.float32), step)
            if signals or int(bits):
                break
            result = envs.step(np.asarray(actions))
            present, reward, scores = result.present, result.reward, scores.after(result)
            if not scores.running.any():
                break
        return scores, bits

    def _play_compiled(
        self, leaves: list[Array], agent: _Agent, key: Key, players: Array, step: Array
    ) -> tuple[Scores, Array]:
        assert self.env.jax_env is not None
        envs = Batched(self.env.jax_env, self.recipe)
        layout = jax.tree.unflatten(jax.tree.structure(envs.env.layout(key)), leaves)
        key, reset_key, step_key = jax.random.split(key, 3)

        def advance(loop: Tree) -> Tree:
            time, scores, bits, carry, running, present, reward = loop
            carry, actions, new_bits = self._act(carry, agent, present, reward, step)
            running, result = envs.step(
                jax.random.fold_in(step_key, time), running, present, actions, layout
            )
            rest = carry, running, result.present, result.reward
            return time + 1, scores.after(result), bits | new_bits, *rest

        zeros, cap = jnp.zeros(len(players), jnp.float32), self.config.eval_max_steps
        world = envs.reset(reset_key, layout, len(players))
        info = envs.blank_info(world[0], layout, len(players))
        scores = Scores(zeros, jnp.zeros_like(players), zeros == 0, info)
        start = 0, scores, jnp.int32(0), self._begin(key, players, agent[1]), *world, zeros
        return lax.while_loop(lambda c: (c[0] < cap) & c[1].running.any(), advance, start)[1:3]
