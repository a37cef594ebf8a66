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
        """`chunk` runs any ticks, and `steady` those of a block."""

        def jitted(function: Any) -> Any:
            each = self.placement.each_seed(function)
            return jax.jit(each, donate_argnums=0, out_shardings=(self.shardings, None))

        counts = np.zeros(self.max_ticks, np.int32), np.int32(0)
        steady = {"steady": (jitted(self._steady), (self.shapes,))} if self.block else {}
        return {"chunk": (jitted(self._chunk), (self.shapes, *counts))} | steady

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

    def _tick(self, state: State) -> tuple[State, Trace]:
        """Every environment takes a step."""
        agent, (running, present, key) = state.agent, state.world
        key, step_key = jax.random.split(key)
        agent, action = self.agent.act(agent, *present)
        running, step = self._envs.step(step_key, running, present, action, state.layout)
        obs = present.obs if self.traces_obs else None
        row = Trace(step.reward, step.ended, self.agent.heads(agent), obs, step.info)
        agent = self.agent.observe(agent, step.transition(present, action))
        return state._replace(agent=agent, world=World(running, step.present, key)), row

    def _blank_trace(self, state: State) -> Trace:
        shape = self.max_ticks, self.config.num_envs
        zeros = functools.partial(jnp.zeros, shape)
        info = state.world and self._envs.blank_info(state.world.running, state.layout, *shape)
        obs = zeros(jnp.int32) if self.traces_obs else None
        return Trace(zeros(jnp.float32), zeros(bool), zeros(jnp.int32), obs, info)

    def _chunk(self, state: State, updates: Array, ticks: Int[Array, ""]) -> tuple[State, Trace]:
        def tick(t: Int[Array, ""], carry: tuple[State, Trace]) -> tuple[State, Trace]:
            state, row = self._tick(carry[0])
            put = functools.partial(lax.dynamic_update_index_in_dim, index=t, axis=0)
            return self._learn(state, updates[t]), jax.tree.map(put, carry[1], row)

        return lax.fori_loop(0, ticks, tick, (state, self._blank_trace(state)))

    def _steady(self, state: State) -> tuple[State, Trace]:
        assert self.block is not None
        rounds, ticks, updates = self.block

        def one_round(state: State, _: None) -> tuple[State, Trace]:
            state, rows = lax.scan(lambda own, _: self._tick(own), state, length=ticks)
            return self._learn(state, updates), rows

        state, trace = lax.scan(one_round, state, length=rounds)
        return state, jax.tree.map(lambda rows: lax.collapse(rows, 0, 2), trace)


class _Group(SeedGroup):
    def __init__(self, loop: CompiledLoop, seeds: Sequence[int], state: State) -> None:
        self._loop, self.seeds, self._state = loop, seeds, state

    @property
    def state(self) -> State:
        return self._state

    def advance(self, updates: np.ndarray, tick: int, live: Container[int]) -> Trace:
        loop, traces, lengths = self._loop, [], []
        for piece in loop.block.split(updates) if loop.block else [updates]:
            if piece is None:
                self._state, trace = loop.programs["steady"](self._state)
            else:
                padded, ticks = np.pad(piece, (0, loop.max_ticks - len(piece))), len(piece)
                self._state, trace = loop.programs["chunk"](self._state, padded, np.int32(ticks))
            traces.append(trace)
            lengths.append(None if piece is None else len(piece))

        def joined(*pieces: np.ndarray) -> np.ndarray:
            return np.concatenate([x[:, :n] for x, n in zip(pieces, lengths, strict=True)], axis=1)

        return jax.tree.map(joined, *fetch(traces))

    def layouts(self) -> list[list[np.ndarray]]:
        stacked = jax.tree.leaves(fetch(self.state.layout))
        return [[array[row] for array in stacked] for row in range(len(self.seeds))]
