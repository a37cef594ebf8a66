"""Evaluation apart from training: fresh environments, raw scores, and no learning.

Each environment plays exactly one episode at a time, so short episodes are never favoured.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from bdqn_jax import exploration
from bdqn_jax.envs.pure import Batched
from bdqn_jax.envs.registry import Source
from bdqn_jax.errors import BdqnError
from bdqn_jax.learner import Learner, Weights
from bdqn_jax.loops.program import Stream
from bdqn_jax.policy import Policy
from bdqn_jax.types import Key, Step, Tree

VOTE, ACTING = -1, -2
"""Who plays an episode, besides the heads, which are numbered from 0."""
MAX_HOST_ENVS, MAX_COMPILED_ENVS = 32, 1_024


class Scores(NamedTuple):
    """Episodes played by one policy."""

    returns: Any
    lengths: Any
    running: Any
    """Whether the episode had not ended: once play is over, whether the step cap cut it."""

    def after(self, step: Step) -> "Scores":
        """The scores one step later. It serves NumPy and JAX arrays alike."""
        returns = self.returns + step.reward * self.running
        return Scores(returns, self.lengths + self.running, self.running & ~step.ended)

    def summary(self) -> dict[str, Any]:
        """The scores as plain data."""
        return {
            "mean_return": float(self.returns.mean(dtype=float)),
            "std_return": float(self.returns.std(dtype=float)),
            "mean_length": float(self.lengths.mean()),
            "cut_short": int(self.running.sum()),
            "returns": self.returns.tolist(),
        }


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """Plays a run's policies under the `eval_` settings of `source`."""

    source: Source
    learner: Learner
    signals: Sequence[int] = ()
    """Once this holds anything, play on the host is abandoned, and the scores mean nothing."""

    def play(
        self, policy: Policy, seed: int, occasion: int, film: Callable[[Any], None] | None = None
    ) -> dict[str, Scores]:
        """The scores of the vote, and if asked for of the acting rule and of each head.

        Each `occasion` has streams of its own. `film` is given each frame of the first episode.
        """
        config = self.source.config
        names = {VOTE: "vote"} | ({ACTING: "acting"} if config.eval_acting else {})
        names |= {head: f"head-{head}" for head in range(config.num_heads * config.eval_per_head)}
        players = np.repeat(list(names), config.eval_episodes).astype(np.int32)
        most = MAX_COMPILED_ENVS if self.source.pure else MAX_HOST_ENVS
        waves = np.array_split(players, -(-len(players) // most))
        results = []
        for number, wave in enumerate(waves):
            entropy = [seed, Stream.EVALUATION, occasion, number]
            key = np.random.SeedSequence(entropy).generate_state(2)
            if self.source.pure:
                results.append(self._play_compiled(policy.weights, policy.layout, key, wave))
            else:
                camera = None if number else film
                results.append(self._play_host(policy.weights, entropy, key, wave, camera))
        scores = Scores(*map(np.concatenate, zip(*results, strict=True)))
        if not np.isfinite(scores.returns).all():
            raise BdqnError(f"{config.env} gave a NaN or infinite reward in evaluation. Mend it.")
        return {name: Scores(*(x[players == who] for x in scores)) for who, name in names.items()}

    def report(
        self, policies: dict[int, Policy], film: Callable[[Any], None] | None
    ) -> dict[str, Any]:
        """Each seed's scores as plain data, on streams that training never used."""
        seeds: list[dict[str, Any]] = []
        for seed, policy in policies.items():
            scores = self.play(policy, seed, 0, None if seeds else film)
            seeds.append({"seed": seed, "policies": {k: v.summary() for k, v in scores.items()}})
        returns = [value for each in seeds for value in each["policies"]["vote"]["returns"]]
        return {"mean_return": float(np.mean(returns)), "episodes": len(returns), "seeds": seeds}

    def _choose(
        self, weights: Weights, frames: Tree, obs: Tree, key: Key, time: Any, players: Array
    ) -> tuple[Tree, Int[Array, "E"]]:
        """Add `obs` to the latest frames, and pick each player's action."""
        config, learner = self.source.config, self.learner
        if config.frame_stack > 1:
            obs = frames = jax.tree.map(
                lambda old, new: jnp.concatenate([old[:, 1:], new[:, None]], axis=1), frames, obs
            )
        q = learner.q_values(weights, obs)
        head_key, key = jax.random.split(key)
        rule_key, dither_key = jax.random.split(jax.random.fold_in(key, time))
        actions = jnp.where(
            players == VOTE,
            jax.vmap(exploration.vote)(q),
            q[jnp.arange(len(q)), jnp.maximum(players, 0)].argmax(axis=-1),
        )
        if config.eval_acting:
            heads = jax.random.randint(head_key, players.shape, 0, config.num_heads)
            acting = exploration.act(learner.acting_rule, rule_key, q, heads)
            actions = jnp.where(players == ACTING, acting, actions)
        if config.eval_epsilon:
            actions = exploration.dither(dither_key, actions, config.eval_epsilon, q.shape[-1])
        return frames, actions + learner.actions.start

    def _first_frames(self, obs: Tree) -> Tree:
        count = self.source.config.frame_stack
        return jax.tree.map(lambda x: x[:, None].repeat(count, axis=1), obs) if count > 1 else None

    @functools.cached_property
    def _jitted_choose(self) -> Any:
        return jax.jit(self._choose)

    def _play_host(
        self,
        weights: Weights,
        entropy: list[int],
        key: Any,
        players: Any,
        film: Callable[[Any], None] | None,
    ) -> Scores:
        count = len(players)
        scores = Scores(np.zeros(count), np.zeros(count, int), np.ones(count, bool))
        weights, key, players = jax.device_put((weights, key, players))
        with contextlib.closing(self.source.open(count, entropy, film is not None)) as envs:
            obs = envs.reset()
            frames = self._first_frames(obs)
            for time in range(self.source.config.eval_max_steps):
                if film and scores.running[0]:
                    film(envs.render())
                frames, actions = self._jitted_choose(weights, frames, obs, key, time, players)
                step = envs.step(np.asarray(actions))
                obs, scores = step.obs, scores.after(step)
                if self.signals or not scores.running.any():
                    break
        return scores

    @functools.cached_property
    def _play_compiled(self) -> Any:
        assert self.source.pure is not None
        envs, cap = Batched(self.source.pure, self.source.config), self.source.config.eval_max_steps

        def play(weights: Weights, leaves: list[Array], key: Key, players: Array) -> Scores:
            layout = jax.tree.unflatten(jax.tree.structure(envs.env.layout(key)), leaves)
            key, reset_key, step_key = jax.random.split(key, 3)

            def advance(carry: Tree) -> Tree:
                time, scores, running, frames, obs = carry
                frames, actions = self._choose(weights, frames, obs, key, time, players)
                running, step = envs.step(
                    jax.random.fold_in(step_key, time), running, actions, layout
                )
                return time + 1, scores.after(step), running, frames, step.obs

            running, obs = envs.reset(reset_key, layout, len(players))
            zeros = jnp.zeros_like(players)
            scores = Scores(zeros.astype(jnp.float32), zeros, zeros == 0)
            start = 0, scores, running, self._first_frames(obs), obs
            return lax.while_loop(lambda c: (c[0] < cap) & c[1].running.any(), advance, start)[1]

        return jax.jit(play)
