"""The compiled loop: environments, replay and learner in one program, with no host in it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from bdqn_jax.agent import ActorState
from bdqn_jax.envs.pure import Batched, Running
from bdqn_jax.envs.registry import Source
from bdqn_jax.learner import Weights
from bdqn_jax.loops.program import Cohort, Loop, State, Stream, Trace
from bdqn_jax.loops.schedule import Plan
from bdqn_jax.sharding.placement import Placement
from bdqn_jax.types import Key, Parts, Tree


class World(NamedTuple):
    """An actor's environments."""

    running: Running
    key: Key
    seen: Int[Array, "E"] | None
    """Their present observations, if those are indices."""


class CompiledLoop(Loop):
    """Runs a `JaxEnv`. A chunk's length is an argument, so one program serves every chunk."""

    def __init__(self, source: Source, parts: Parts, placement: Placement) -> None:
        assert source.pure is not None
        self._envs = Batched(source.pure, source.config)
        super().__init__(source, parts, placement)

    def functions(self) -> dict[str, tuple[Any, tuple[Tree, ...]]]:
        """One function runs a whole chunk."""
        plan = Plan(np.zeros(self.max_ticks, np.int32), np.zeros(self.max_ticks, np.float32))
        chunk = jax.jit(
            self.placement.each_seed(self._chunk),
            donate_argnums=0,
            out_shardings=(self.shardings, self.placement.by_actor),
        )
        return {"chunk": (chunk, (self.shapes, plan, np.int32(0)))}

    def start(self, seeds: range, tick: int, saved: State | None) -> Cohort:
        """The environments are part of the state, so a saved run goes on exactly."""
        return _Cohort(self, saved or self.programs["init"](self._seed_array(seeds)))

    def _init_shapes(self) -> Tree:
        return self._seed_shape()

    def _init_seed(self, seed: Int[Array, ""]) -> State:
        def begin(shard: Array, seed: Array, weights: Weights, layout: Tree) -> Tree:
            key, reset_key = jax.random.split(Stream.ENVIRONMENT.key(seed, shard))
            running, obs = self._envs.reset(reset_key, layout, self.num_envs)
            actor = self.agent.init_actor(Stream.ACTOR.key(seed, shard), obs, weights)
            return actor, World(running, key, obs if self.traces_obs else None)

        student = self.agent.init_student(Stream.LEARNER.key(seed))
        layout = jax.tree.map(jnp.asarray, self._envs.env.layout(Stream.LAYOUT.key(seed)))
        actor, world = self.placement.each_shard(begin)(
            self.placement.shard_ids(), seed, student.learner.weights, layout
        )
        return State(student, actor, world, layout)

    def _chunk(self, state: State, plan: Plan, ticks: Int[Array, ""]) -> tuple[State, Trace]:
        each_shard = self.placement.each_shard

        def tick(t: Int[Array, ""], carry: tuple[State, Trace]) -> tuple[State, Trace]:
            (student, actor, world, layout), trace = carry
            actor, world, trace = each_shard(self._interact)((actor, world, trace), layout, t)
            student = self.agent.learn(student, actor.replay, plan.updates[t])
            actor = each_shard(self.agent.act)(actor, student.learner.weights, plan.epsilon[t])
            return State(student, actor, world, layout), trace

        shape = (*self.placement.actor_axes[1:], self.max_ticks, self.num_envs)
        integers = jnp.zeros(shape, jnp.int32)
        trace = Trace(
            jnp.zeros(shape, jnp.float32),
            jnp.zeros(shape, bool),
            integers,
            integers if self.traces_obs else None,
        )
        return lax.fori_loop(0, ticks, tick, (state, trace))

    def _interact(
        self, own: tuple[ActorState, World, Trace], layout: Tree, t: Int[Array, ""]
    ) -> tuple[ActorState, World, Trace]:
        actor, world, trace = own
        key, step_key = jax.random.split(world.key)
        running, step = self._envs.step(step_key, world.running, actor.action, layout)
        trace = jax.tree.map(
            lambda rows, row: lax.dynamic_update_index_in_dim(rows, row, t, 0),
            trace,
            Trace(step.reward, step.ended, actor.head, world.seen),
        )
        seen = jnp.where(step.ended, step.first_obs, step.obs) if self.traces_obs else None
        return self.agent.observe(actor, step), World(running, key, seen), trace


class _Cohort(Cohort):
    def __init__(self, loop: CompiledLoop, state: State) -> None:
        self._loop, self.state = loop, state

    def advance(self, plan: Plan) -> Trace:
        ticks = len(plan.updates)
        padded = Plan(*(np.pad(values, (0, self._loop.max_ticks - ticks)) for values in plan))
        self.state, trace = self._loop.programs["chunk"](self.state, padded, np.int32(ticks))
        return jax.tree.map(lambda rows: self._loop.placement.to_actors(rows)[:, :ticks], trace)
