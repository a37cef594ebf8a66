"""What the two loops have in common: their state, their results and their interface."""

import abc
import enum
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from bdqn_jax.agent import ActorState, Agent, StudentState
from bdqn_jax.envs.registry import Source
from bdqn_jax.loops.schedule import Plan
from bdqn_jax.sharding import devices
from bdqn_jax.sharding.placement import Placement
from bdqn_jax.spaces import Field
from bdqn_jax.types import Key, Parts, Tree

MAX_CHUNK_TICKS = 4_096
MAX_CHUNK_STEPS = 2**18


class Stream(enum.IntEnum):
    """The independent random streams that a seed gives rise to."""

    LAYOUT, LEARNER, ACTOR, ENVIRONMENT, EVALUATION = range(5)

    def key(self, seed: Any, index: Any = 0) -> Key:
        """This stream's key, for one shard or occasion."""
        return jax.random.fold_in(jax.random.fold_in(jax.random.PRNGKey(seed), self.value), index)


class State(NamedTuple):
    """All that a loop keeps on its devices, and that a checkpoint holds."""

    student: StudentState
    actor: ActorState
    world: Tree = None
    """The environments, if they are compiled."""
    layout: Tree = None


class Trace(NamedTuple):
    """What happened in a chunk. Each array is [local actors, T, an actor's environments]."""

    reward: Any
    ended: Any
    head: Any
    obs: Any
    """The observation acted on, if it is an index; otherwise None."""


class Cohort(abc.ABC):
    """Some seeds in progress, that advance in one compiled call."""

    state: State
    failure: Exception | None = None
    """What an environment raised. The chunk was finished anyway, so as not to strand a peer."""

    @abc.abstractmethod
    def advance(self, plan: Plan) -> Trace:
        """Run a chunk."""

    def close(self) -> None:  # noqa: B027
        """Release the environments."""


class Loop(abc.ABC):
    """A run's programs. Nothing is allocated until a cohort starts."""

    programs: dict[str, Any]

    def __init__(self, source: Source, parts: Parts, placement: Placement) -> None:
        self.source, self.placement = source, placement
        self.agent = Agent(source.space, source.actions, source.config, parts, placement)
        self.num_envs = self.agent.config.num_envs
        self.max_ticks = max(1, min(MAX_CHUNK_TICKS, MAX_CHUNK_STEPS // self.num_envs))
        self.traces_obs = isinstance(source.space, Field) and source.space.is_index
        self._init = jax.jit(placement.each_seed(self._init_seed))
        self.shapes = self._placed(self._init.eval_shape(self._init_shapes()))
        """The state's shapes and shardings."""
        self.shardings = jax.tree.map(lambda array: array.sharding, self.shapes)

    def compile(self, fresh: bool) -> None:
        """Compile every program, and if the run is `fresh` the one that makes its first state."""
        lowered = {name: fn.lower(*shapes) for name, (fn, shapes) in self.functions().items()}
        if fresh:
            init = jax.jit(self._init, out_shardings=self.shardings)
            lowered["init"] = init.lower(self._init_shapes())
        small = sum(x.size for x in jax.tree.leaves(self.shapes.student.learner.params)) < 2**20
        self.programs = devices.compile_all(lowered, brief=["init"] * small)

    @abc.abstractmethod
    def functions(self) -> dict[str, tuple[Any, tuple[Tree, ...]]]:
        """The jitted functions of the steady state, each with its arguments' shapes."""

    @abc.abstractmethod
    def start(self, seeds: range, tick: int, saved: State | None) -> Cohort:
        """Begin some seeds, or continue them from their state after `tick` ticks."""

    @abc.abstractmethod
    def _init_seed(self, own: Tree) -> State:
        """One seed's first state."""

    @abc.abstractmethod
    def _init_shapes(self) -> Tree:
        """The shapes of `_init_seed`'s argument, with the seed axis."""

    def _seed_shape(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            (self.placement.seeds,), "uint32", sharding=self.placement.by_seed
        )

    def _seed_array(self, seeds: Iterable[int]) -> jax.Array:
        values = np.array(seeds, np.uint32)
        return jax.make_array_from_callback(
            values.shape, self.placement.by_seed, values.__getitem__
        )

    def _placed(self, state: State) -> State:
        def place(tree: Tree, sharding: Any) -> Tree:
            return jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(
                    x.shape, x.dtype, sharding=sharding(x) if callable(sharding) else sharding
                ),
                tree,
            )

        placement = self.placement
        student, layout = place((state.student, state.layout), placement.by_seed)
        opt_state = place(student.learner.opt_state, placement.split)
        student = student._replace(
            learner=student.learner._replace(opt_state=opt_state),
            q_taken=place(student.q_taken, placement.by_actor),
        )
        actor, world = place((state.actor, state.world), placement.by_actor)
        return State(student, actor, world, layout)
