"""The compiled loop: environments, replay and learner in one program, with no host in it."""

import functools
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from bdqn_jax.core.agent import Numbers
from bdqn_jax.envs.batched import Batched, Running
from bdqn_jax.envs.steps import Observation
from bdqn_jax.loops.base import Loop, SeedGroup, State, Stream, Trace
from bdqn_jax.parallel.placement import fetch
from bdqn_jax.types import Key, Tree


class World(NamedTuple):
    """A seed's environments."""

    running: Running
    present: Observation
    key: Key


class CompiledLoop(Loop):
    """Runs a `JaxEnv`. A chunk's length is an argument, so one program serves every chunk."""

    def functions(self) -> dict[str, tuple[Any, tuple[Tree, ...]]]:
        """One function runs a whole chunk."""
        chunk = jax.jit(
            self.placement.each_seed(self._chunk),
            donate_argnums=0,
            out_shardings=(self.shardings, None),
        )
        return {"chunk": (chunk, (self.shapes, np.zeros(self.max_ticks, np.int32), np.int32(0)))}

    def start(self, seeds: Sequence[int], state: State, tick: int, layouts: list[Any]) -> SeedGroup:
        """The environments are part of the state, so a saved run goes on exactly."""
        return _Group(self, seeds, state)

    @functools.cached_property
    def _envs(self) -> Batched:
        assert self.env.jax_env is not None
        return Batched(self.env.jax_env, self.recipe)

    def _init_seed(self, seed: Int[Array, ""], numbers: Numbers) -> State:
        state = super()._init_seed(seed, numbers)
        key, reset_key = jax.random.split(Stream.ENVIRONMENT.key(seed))
        world = World(*self._envs.reset(reset_key, state.layout, self.config.num_envs), key)
        return state._replace(world=world)

    def _chunk(self, state: State, updates: Array, ticks: Int[Array, ""]) -> tuple[State, Trace]:
        def tick(t: Int[Array, ""], carry: tuple[State, Trace]) -> tuple[State, Trace]:
            (agent, metrics, (running, present, key), layout), trace = carry
            key, step_key = jax.random.split(key)
            agent, action = self.agent.act(agent, *present)
            running, step = self._envs.step(step_key, running, present, action, layout)
            obs = present.obs if self.traces_obs else None
            trace = jax.tree.map(
                lambda rows, row: lax.dynamic_update_index_in_dim(rows, row, t, 0),
                trace,
                Trace(step.reward, step.ended, self.agent.heads(agent), obs, step.info),
            )
            agent = self.agent.observe(agent, step.transition(present, action))
            learned, metrics = self._learn(agent, metrics, updates[t])
            world = World(running, step.present, key)
            return State(agent.with_learned(learned), metrics, world, layout), trace

        shape = self.max_ticks, self.config.num_envs
        zeros = functools.partial(jnp.zeros, shape)
        info = self._envs.blank_info(state.world.running, state.layout, *shape)
        obs = zeros(jnp.int32) if self.traces_obs else None
        trace = Trace(zeros(jnp.float32), zeros(bool), zeros(jnp.int32), obs, info)
        return lax.fori_loop(0, ticks, tick, (state, trace))


class _Group(SeedGroup):
    def __init__(self, loop: CompiledLoop, seeds: Sequence[int], state: State) -> None:
        self._loop, self.seeds, self._state = loop, seeds, state

    @property
    def state(self) -> State:
        return self._state

    def advance(self, updates: np.ndarray, tick: int, live: Container[int]) -> Trace:
        padded = np.pad(updates, (0, self._loop.max_ticks - len(updates)))
        self._state, trace = self._loop.programs["chunk"](
            self.state, padded, np.int32(len(updates))
        )
        return jax.tree.map(lambda rows: rows[:, : len(updates)], fetch(trace))

    def layouts(self) -> list[list[np.ndarray]]:
        stacked = jax.tree.leaves(fetch(self.state.layout))
        return [[array[row] for array in stacked] for row in range(len(self.seeds))]
