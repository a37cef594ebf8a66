"""The host loop: environments step in Python while the device learns.

A tick is two calls. The first stores a step and chooses the next actions. The second learns, and
is only dispatched, so it overlaps the next step. The order is fixed, so a seed repeats exactly.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from bdqn_jax.agent import ActorState, StudentState
from bdqn_jax.errors import BdqnError
from bdqn_jax.learner import Weights
from bdqn_jax.loops.program import Cohort, Loop, State, Stream, Trace
from bdqn_jax.loops.schedule import Plan, Schedule
from bdqn_jax.sharding import hosts
from bdqn_jax.types import Step, Tree


class HostLoop(Loop):
    """Runs envpool and gymnasium environments."""

    def functions(self) -> dict[str, tuple[Any, tuple[Tree, ...]]]:
        """Acting updates replay in place, and learning the student."""
        student, actor = self.shapes.student, self.shapes.actor
        each_seed, by_actor = self.placement.each_seed, self.placement.by_actor
        flags, obs = self._per_env((), "bool"), self._obs_shapes()
        step = Step(obs, self._per_env((), "float32"), flags, flags, obs)
        act = jax.jit(
            lambda actor, step, weights, epsilon: each_seed(self._act)(
                (actor, step, weights), epsilon
            ),
            donate_argnums=0,
            out_shardings=by_actor,
        )
        learn = jax.jit(
            lambda student, actor, updates: each_seed(self._learn)(State(student, actor), updates),
            donate_argnums=0,
            out_shardings=self.shardings.student,
        )
        return {
            "act": (act, (actor, step, student.learner.weights, np.float32(0))),
            "learn": (learn, (student, actor, np.int32(0))),
        }

    def start(self, seeds: range, tick: int, saved: State | None) -> Cohort:
        """Host environments cannot be saved, so those of a saved run begin new episodes."""
        placement = self.placement
        with hosts.together():
            places = (divmod(actor, placement.shards) for actor in placement.local_actors)
            envs = [
                self.source.open(self.num_envs, [seeds[seed], Stream.ENVIRONMENT, shard, tick])
                for seed, shard in places
            ]
            observations = [each.reset() for each in envs]
        obs = placement.from_actors(observations)
        if saved is None:
            state = self.programs["init"]((self._seed_array(seeds), obs))
        else:
            epsilon = Schedule(self.source.config).epsilon(tick)
            actor = self._jitted_restart(saved.actor, obs, saved.student.learner.weights, epsilon)
            state = saved._replace(actor=actor)
        return _Cohort(self, state, envs, observations)

    @functools.cached_property
    def _jitted_restart(self) -> Any:
        restart = self.placement.each_seed(self._restart)
        return jax.jit(
            lambda actor, obs, weights, epsilon: restart((actor, obs, weights), epsilon),
            donate_argnums=0,
            out_shardings=self.placement.by_actor,
        )

    def _init_shapes(self) -> Tree:
        return self._seed_shape(), self._obs_shapes()

    def _obs_shapes(self) -> Tree:
        return jax.tree.map(
            lambda field: self._per_env(field.shape, field.dtype), self.source.space
        )

    def _per_env(self, shape: tuple[int, ...], dtype: str) -> Any:
        shape = (*self.placement.actor_axes, self.num_envs, *shape)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.placement.by_actor)

    def _init_seed(self, own: tuple[Int[Array, ""], Tree]) -> State:
        def begin(own: tuple[Array, Tree], seed: Array, weights: Weights) -> ActorState:
            return self.agent.init_actor(Stream.ACTOR.key(seed, own[0]), own[1], weights)

        seed, obs = own
        student = self.agent.init_student(Stream.LEARNER.key(seed))
        actor = self.placement.each_shard(begin)(
            (self.placement.shard_ids(), obs), seed, student.learner.weights
        )
        return State(student, actor)

    def _act(self, own: tuple[ActorState, Step, Weights], epsilon: Float[Array, ""]) -> Tree:
        def act(own: tuple[ActorState, Step], weights: Weights, epsilon: Array) -> Tree:
            actor = self.agent.act(self.agent.observe(*own), weights, epsilon)
            return actor, jnp.stack([actor.action, actor.head])

        return self.placement.each_shard(act)(own[:2], own[2], epsilon)

    def _restart(self, own: tuple[ActorState, Tree, Weights], epsilon: Float[Array, ""]) -> Tree:
        def restart(own: tuple[ActorState, Tree], weights: Weights, epsilon: Array) -> ActorState:
            return self.agent.act(self.agent.restart(*own), weights, epsilon)

        return self.placement.each_shard(restart)(own[:2], own[2], epsilon)

    def _learn(self, state: State, updates: Int[Array, ""]) -> StudentState:
        return self.agent.learn(state.student, state.actor.replay, updates)


class _Cohort(Cohort):
    def __init__(self, loop: HostLoop, state: State, envs: list[Any], obs: list[Tree]) -> None:
        self._loop, self.state, self._envs = loop, state, envs
        no: Any = np.zeros(loop.num_envs, bool)
        self._steps = [Step(each, no.astype(float), no, no, each) for each in obs]

    def advance(self, plan: Plan) -> Trace:
        loop, placement = self._loop, self._loop.placement
        act, learn = loop.programs["act"], loop.programs["learn"]
        student, actor = self.state.student, self.state.actor
        actions, heads = placement.to_actors(actor.action), placement.to_actors(actor.head)
        rows = []
        for updates, epsilon in zip(*plan, strict=True):
            seen = [step.first_obs if loop.traces_obs else None for step in self._steps]
            self._step(actions)
            rows += [
                (step.reward, step.ended, head, obs)
                for step, head, obs in zip(self._steps, heads, seen, strict=True)
            ]
            steps = [step._replace(reward=step.reward.astype(np.float32)) for step in self._steps]
            weights = student.learner.weights
            actor, chosen = act(actor, placement.from_actors(steps), weights, epsilon)
            if updates:
                student = learn(student, actor, updates)
            actions, heads = placement.to_actors(chosen).swapaxes(0, 1)
        self.state = State(student, actor)

        def collect(column: tuple[Any, ...]) -> np.ndarray | None:
            shape = (-1, len(self._envs), loop.num_envs)
            return None if column[0] is None else np.reshape(column, shape).swapaxes(0, 1)

        return Trace(*map(collect, zip(*rows, strict=True)))

    def _step(self, actions: np.ndarray) -> None:
        try:
            agent = self._loop.agent
            # envpool does not check actions, and a wrong one can crash the process.
            if agent.learner.parts.acting and not np.isin(actions, agent.actions).all():
                raise BdqnError(
                    f"Your acting rule must give 0 to {len(agent.actions) - 1}. Mend it."
                )
            if self.failure is None:
                self._steps = [env.step(a) for env, a in zip(self._envs, actions, strict=True)]
        except BdqnError as error:
            self.failure = error

    def close(self) -> None:
        for envs in self._envs:
            envs.close()
