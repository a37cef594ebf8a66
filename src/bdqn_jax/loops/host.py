"""The host loop: environments step in Python while the device learns.

A tick is two calls. The first stores a step and chooses the next actions. The second learns, and
is only dispatched, so it overlaps the next step. The order is fixed, so a seed repeats exactly.
"""

import functools
from collections.abc import Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from bdqn_jax.core.agent import AgentState
from bdqn_jax.envs.host import HostEnvs
from bdqn_jax.envs.steps import Observation, Step
from bdqn_jax.errors import BdqnError
from bdqn_jax.loops.base import Loop, SeedGroup, State, Stream, Trace
from bdqn_jax.loops.packing import Packed, Packing
from bdqn_jax.parallel import hosts
from bdqn_jax.parallel.placement import broadcast, shardings_of
from bdqn_jax.settings import build
from bdqn_jax.types import Tree


class HostLoop(Loop):
    """Runs envpool and gymnasium environments.

    Between calls, a state's `world` holds the observations that were acted on, and the actions.
    """

    def functions(self) -> dict[str, tuple[Any, tuple[Tree, ...]]]:
        """`begin` and `act` also give each environment's [action, head, faults]."""
        present, flags = self._pending[0], self._each_env("bool")
        step = Step(present, self._each_env("float32"), flags, flags, present)
        packed, small = self.packing.shapes, self.packing.small
        join = jax.jit(self.packing.join, out_shardings=shardings_of(packed.small))
        split = jax.jit(self.packing.split, out_shardings=shardings_of(small))
        functions = {
            "begin": (self._jitted(self._begin), (packed, present)),
            "act": (self._jitted(self._act), (packed, step)),
            "learn": (self._jitted(self._update), (packed, None, np.int32(0))),
            "join": (join, (small,)),
            "split": (split, (packed.small,)),
        }
        if self.block:
            steady = functools.partial(self._update, updates=self.block.updates)
            functions["steady"] = self._jitted(steady), (packed, None)
        return functions

    def start(self, seeds: Sequence[int], state: State, tick: int, layouts: list[Any]) -> SeedGroup:
        """Host environments cannot be saved, so those of a saved run begin new episodes."""
        blank = jax.tree.map(lambda like: broadcast(0, like), self._pending)
        packed = self.packing.pack(state._replace(world=blank), self.programs["join"])
        return _Group(self, seeds, packed, tick, layouts)

    @functools.cached_property
    def packing(self) -> Packing:
        """How the state is kept between calls."""
        return Packing(self.shapes._replace(world=self._pending), self.placement.by_seed)

    @property
    def _pending(self) -> tuple[Observation, Any]:
        spaces = self.recipe.spaces
        obs = jax.tree.map(lambda f: self._each_env(f.dtype, *f.shape), spaces.observation)
        legal = self._each_env("bool", spaces.actions.count) if spaces.masked else None
        return Observation(obs, legal), self._each_env("int32")

    def _each_env(self, dtype: str, *shape: int) -> Any:
        shape = (self.placement.seeds, self.config.num_envs, *shape)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.placement.by_env)

    def _jitted(self, function: Any) -> Any:
        """It takes the packed state, what each seed is given, and any values that they share."""
        each = self.placement.each_seed(lambda own, *shared: function(*own, *shared))

        def call(packed: Packed, given: Tree, *shared: Any) -> tuple[Packed, Tree]:
            state, result = each((self.packing.unpack(packed), given), *shared)
            return self.packing.pack(state), result

        shardings = shardings_of(self.packing.shapes), self.placement.by_env
        return jax.jit(call, donate_argnums=0, out_shardings=shardings)

    def _begin(self, state: State, present: Observation) -> tuple[State, Array]:
        everywhere = jnp.ones(self.config.num_envs, bool)
        return self._choose(state, self.agent.truncate(state.agent, everywhere), present)

    def _act(self, state: State, step: Step) -> tuple[State, Array]:
        agent = self.agent.observe(state.agent, step.transition(*state.world))
        return self._choose(state, agent, step.present)

    def _choose(self, state: State, agent: AgentState, present: Observation) -> tuple[State, Array]:
        agent, action = self.agent.act(agent, *present)
        report = action, self.agent.heads(agent), jnp.full_like(action, agent.faults)
        return state._replace(agent=agent, world=(present, action)), jnp.stack(report, axis=1)

    def _update(self, state: State, _: None, updates: Array | int) -> tuple[State, None]:
        return self._learn(state, updates), None


class _Group(SeedGroup):
    def __init__(
        self, loop: HostLoop, seeds: Sequence[int], packed: Packed, tick: int, layouts: list[Any]
    ) -> None:
        self._loop, self.seeds, self._packed = loop, seeds, packed
        self._places, self._share, self._count = loop.placement.local_envs(loop.config.num_envs)
        self._statistics = [layouts[place] for place in self._places]
        self._envs: list[HostEnvs] = []
        try:
            self._open(tick)
        except BaseException:
            self.close()
            raise

    @property
    def state(self) -> State:
        state = self._loop.packing.unpack(self._packed, self._loop.programs["split"])
        return state._replace(world=None)

    def _open(self, tick: int) -> None:
        loop = self._loop
        with hosts.together():
            for place, statistics in zip(self._places, self._statistics, strict=True):
                entropy = [self.seeds[place], Stream.ENVIRONMENT, self._share, tick]
                self._envs.append(loop.env.open(loop.config, self._count, entropy))
                self._envs[-1].set_statistics(statistics, frozen=False)
            present = [envs.reset(loop.recipe.spaces) for envs in self._envs]
        first = loop.placement.from_local(present)
        self._packed, report = loop.programs["begin"](self._packed, first)
        self._report = loop.placement.to_local(report)
        no = np.zeros(self._count, bool)
        self._steps = [Step(each, no.astype(float), no, no, each) for each in present]

    def advance(self, updates: np.ndarray, tick: int, live: Container[int]) -> Trace:
        if not self._envs:
            self._open(tick)
        loop, placement = self._loop, self._loop.placement
        failure, rows, infos = None, [], []
        fatal = int(build.fatal_faults(loop.parts))
        stepped = [row for row, place in enumerate(self._places) if place in live]
        for count in updates:
            seen = [step.present.obs if loop.traces_obs else None for step in self._steps]
            try:  # After a failure the chunk is still finished, so as not to strand a peer.
                for row in () if failure else stepped:
                    if not self._report[row, 0, 2] & fatal:
                        self._steps[row] = self._envs[row].step(self._report[row, :, 0].copy())
            except BdqnError as error:
                failure = error
            rows += [
                (step.reward, step.ended, report[:, 1], obs)
                for step, report, obs in zip(self._steps, self._report, seen, strict=True)
            ]
            infos += [step.info or {} for step in self._steps]
            self._packed, report = loop.programs["act"](self._packed, self._uploaded())
            if loop.block and count == loop.block.updates:
                self._packed, _ = loop.programs["steady"](self._packed, None)
            elif count:
                self._packed, _ = loop.programs["learn"](self._packed, None, count)
            self._report = placement.to_local(report)
        with hosts.together():
            if failure:
                raise failure

        def collect(column: tuple[Any, ...]) -> np.ndarray | None:
            shape = (-1, len(self._envs), self._count)
            return None if column[0] is None else np.reshape(column, shape).swapaxes(0, 1)

        names = set().union(*hosts.share(set().union(*infos)))
        absent = np.full(self._count, np.nan)
        info = {name: collect(tuple(each.get(name, absent) for each in infos)) for name in names}
        return placement.joined(Trace(*map(collect, zip(*rows, strict=True)))._replace(info=info))

    def _uploaded(self) -> Step:
        """The latest steps. Unless an episode has ended, both observations are one upload."""
        steps = [x._replace(reward=x.reward.astype(np.float32), info=None) for x in self._steps]
        from_local = self._loop.placement.from_local
        if any(step.present is not step.result for step in steps):
            return from_local(steps)
        step = from_local([step._replace(present=None) for step in steps])  # type: ignore[arg-type]
        return step._replace(present=step.result)

    def layouts(self) -> list[list[np.ndarray]]:
        own = [envs.statistics() for envs in self._envs] or self._statistics
        return [each for theirs in hosts.share(own) for each in theirs][: len(self.seeds)]

    def close(self) -> None:
        self._statistics = [envs.statistics() for envs in self._envs] or self._statistics
        while self._envs:
            self._envs.pop().close()
