"""What the two loops have in common: their state, their results and their interface."""

import abc
import enum
import functools
import operator
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from bdqn_jax.core.agent import AgentState, Numbers
from bdqn_jax.envs.registry import Environment
from bdqn_jax.loops.schedule import Schedule
from bdqn_jax.parallel import devices
from bdqn_jax.parallel.placement import Placement, broadcast, on, shardings_of
from bdqn_jax.settings import build
from bdqn_jax.settings.recipe import Parts, Recipe
from bdqn_jax.spaces import observations
from bdqn_jax.types import Key, Metrics, Transition, Tree

MAX_CHUNK_TICKS = 4_096
MAX_CHUNK_STEPS = 2**18
FILL_BYTES = 2**26


class Stream(enum.IntEnum):
    """The independent random streams that a seed gives rise to."""

    LAYOUT, AGENT, ENVIRONMENT, EVALUATION = 0, 1, 3, 4

    def key(self, seed: Any) -> Key:
        """This stream's key."""
        return jax.random.fold_in(jax.random.fold_in(jax.random.PRNGKey(seed), self.value), 0)


class State(NamedTuple):
    """All that a loop keeps on its devices, and that a checkpoint holds."""

    agent: AgentState
    metrics: Metrics
    """The latest update's, without its errors."""
    world: Tree = None
    """The environments, if they are compiled."""
    layout: Tree = None


class Trace(NamedTuple):
    """What happened in a chunk. Each array is [S, T, E]."""

    reward: Any
    ended: Any
    head: Any
    obs: Any
    """The observation acted on, if it is an index; otherwise None."""
    info: Any = None
    """The environment's numbers, by name. They count where an episode ended, unless NaN."""


class SeedGroup(abc.ABC):
    """Some seeds in progress, that advance in one compiled call."""

    seeds: Sequence[int]

    @property
    @abc.abstractmethod
    def state(self) -> State:
        """The seeds' state, until they next advance."""

    @abc.abstractmethod
    def advance(self, updates: np.ndarray, tick: int, live: Container[int]) -> Trace:
        """Run a chunk after `tick` ticks: at each, every environment steps, then come updates.

        Only the seeds in the `live` rows need advance.
        """

    @abc.abstractmethod
    def layouts(self) -> list[list[np.ndarray]]:
        """For each seed, the arrays that make another copy of the environment the same task."""

    def close(self) -> None:  # noqa: B027
        """Release the environments. If the group advances again, new episodes begin."""


class Loop(abc.ABC):
    """A run's programs. Nothing is allocated until a group starts."""

    def __init__(
        self, env: Environment, recipe: Recipe, parts: Parts, placement: Placement
    ) -> None:
        self.env, self.recipe, self.parts, self.placement = env, recipe, parts, placement
        self.config = recipe.config
        self.agent = placement.wrap(build.agent(recipe, parts, recipe.replay_room))
        self.max_ticks = max(1, min(MAX_CHUNK_TICKS, MAX_CHUNK_STEPS // self.config.num_envs))
        self.block = Schedule(self.config).block if devices.on_gpu() else None
        """If not None, steady learning has a program of its own, whose loops have fixed lengths."""
        self.programs: dict[str, Any] = {}
        self.traces_obs = observations.is_index(recipe.spaces.observation)
        self._init = jax.jit(placement.each_seed(lambda own: self._init_seed(*own)))
        self.shapes = self._placed(self._init.eval_shape(self._init_shapes()))
        """The state's shapes and shardings."""
        self.shardings = shardings_of(self.shapes)

    def compile(self, fresh: bool) -> None:
        """Compile every program, and if the run is `fresh` the one that makes its first state."""
        wanted = {} if self.programs else self.functions()
        lowered = {name: fn.lower(*shapes) for name, (fn, shapes) in wanted.items()}
        if fresh and "init" not in self.programs:
            init = jax.jit(self._init, out_shardings=self.shardings)
            lowered["init"] = init.lower(self._init_shapes())
        small = sum(x.size for x in jax.tree.leaves(self.shapes.agent.learner.params)) < 2**20
        brief = ["join", "split"] + ["init", "begin"] * small
        self.programs |= devices.compile_all(lowered, brief)

    def init(self, seeds: Sequence[int], numbers: Numbers | None = None) -> State:
        """Some seeds' first state. Each of the `numbers` is one for all, or one for each seed."""
        seed_shape, shapes = self._init_shapes()
        own = self.agent.numbers | (numbers or {})
        placed = {name: broadcast(own[name], like) for name, like in shapes.items()}
        return self.programs["init"]((broadcast(seeds, seed_shape), placed))

    def fill(self, state: State, logged: Transition) -> State:
        """The state with logged steps, [T, E], in replay. Every lane's last must end an episode."""
        total = len(logged.action)
        size = sum(array[0].nbytes for array in jax.tree.leaves(logged))
        most = max(1, min(total, FILL_BYTES // size))
        for start in range(0, total, most):
            ticks = np.arange(start, start + most) % total
            piece = jax.tree.map(operator.itemgetter(ticks), logged)
            state = self._fill(state, piece, np.int32(min(most, total - start)))
        agent: Any = self.shapes.agent
        return state._replace(agent=state.agent._replace(ticks=broadcast(0, agent.ticks)))

    @functools.cached_property
    def _fill(self) -> Any:
        def fill(state: State, steps: Transition, count: Array) -> State:
            def observe(t: Array, agent: AgentState) -> AgentState:
                return self.agent.observe(agent, jax.tree.map(lambda x: x[t], steps))

            agent = lax.fori_loop(0, count, observe, state.agent.for_logged_steps)
            acting = state.agent.acting._replace(first=agent.acting.first)
            return state._replace(agent=agent._replace(acting=acting))

        each = self.placement.each_seed(fill)
        return jax.jit(each, donate_argnums=0, out_shardings=self.shardings)

    @abc.abstractmethod
    def functions(self) -> dict[str, tuple[Any, tuple[Tree, ...]]]:
        """The jitted functions that a group runs, each with its arguments' shapes."""

    @abc.abstractmethod
    def start(self, seeds: Sequence[int], state: State, tick: int, layouts: list[Any]) -> SeedGroup:
        """Run some seeds from their state after `tick` ticks, and any saved `layouts`."""

    def _init_seed(self, seed: Int[Array, ""], numbers: Numbers) -> State:
        agent = self.agent.init(Stream.AGENT.key(seed), numbers)
        q_taken = jnp.zeros((self.config.batch_size, self.config.num_heads), jnp.float32)
        names = jax.eval_shape(self.agent.learn, agent)[1].extra if self.parts.objective else ()
        extra = {name: jnp.float32(0) for name in names}
        metrics = Metrics(jnp.float32(0), None, q_taken, extra)  # type: ignore[arg-type]
        return State(agent, metrics, layout=self.env.layout(Stream.LAYOUT.key(seed)))

    def _learn(self, state: State, updates: Int[Array, ""] | int) -> State:
        """The state after some updates."""
        agent = state.agent

        def update(_: Array, carry: Tree) -> Tree:
            own, metrics = self.agent.learn(agent.with_learned(carry[0]))
            return self.placement.after_update(own).learned, metrics._replace(td_error=None)  # type: ignore[arg-type]

        start = self.placement.before_update(agent).learned, state.metrics
        learned, metrics = lax.fori_loop(0, updates, update, start)
        return state._replace(agent=agent.with_learned(learned), metrics=metrics)

    def _init_shapes(self) -> Tree:
        def each_seed(dtype: str) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(
                (self.placement.seeds,), dtype, sharding=self.placement.by_seed
            )

        return each_seed("uint32"), dict.fromkeys(self.agent.numbers, each_seed("float32"))

    def _placed(self, state: State) -> State:
        by_seed, by_env, world = self.placement.by_seed, self.placement.by_env, state.world
        if world is not None:
            world = on(by_env, world._replace(key=None))._replace(key=on(by_seed, world.key))
        metrics = on(by_seed, state.metrics)._replace(q_taken=on(by_env, state.metrics.q_taken))
        return State(self.placement.placed(state.agent), metrics, world, on(by_seed, state.layout))
