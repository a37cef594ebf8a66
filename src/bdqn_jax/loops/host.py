"""The host loop: environments step in Python while the device learns.

A tick is two calls. The first stores a step and chooses the next actions. The second learns, and
is only dispatched, so it overlaps the next step. The order is fixed, so a seed repeats exactly.
"""

import functools
from collections.abc import Callable, Container, Sequence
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
from bdqn_jax.parallel import hosts
from bdqn_jax.parallel.placement import broadcast
from bdqn_jax.settings import build
from bdqn_jax.types import Tree


class _Part:
    """The leaves of a state that a call changes. It is given those in place, and reads the rest."""

    def __init__(self, like: State, pick: Callable[[State], Tree]) -> None:
        self.pick, self._structure = pick, jax.tree.structure(like)
        places = range(len(jax.tree.leaves(like)))
        self._changed = jax.tree.leaves(pick(jax.tree.unflatten(self._structure, places)))
        self._read = [n for n in places if n not in self._changed]

    def split(self, leaves: list[Any]) -> tuple[list[Any], list[Any]]:
        return [leaves[place] for place in self._changed], [leaves[place] for place in self._read]

    def joined(self, changed: list[Any], read: list[Any]) -> State:
        leaves = dict(zip([*self._changed, *self._read], [*changed, *read], strict=True))
        return jax.tree.unflatten(self._structure, [leaves[place] for place in sorted(leaves)])

    def call(self, program: Any, leaves: list[Any], *arguments: Any) -> Any:
        """Run a program, put what it changed into `leaves`, and give its other result."""
        changed, result = program(*self.split(leaves), *arguments)
        for place, leaf in zip(self._changed, changed, strict=True):
            leaves[place] = leaf
        return result


class HostLoop(Loop):
    """Runs envpool and gymnasium environments.

    Between calls, a state's `world` holds the observations that were acted on, and the actions.
    """

    def functions(self) -> dict[str, tuple[Any, tuple[Tree, ...]]]:
        """`begin` and `act` also give each environment's [action, head, faults]."""
        present, flags = self._pending[0], self._each_env("bool")
        step = Step(present, self._each_env("float32"), flags, flags, present)
        functions = {
            "begin": self._in_place(self._begin, self.acted, present),
            "act": self._in_place(self._act, self.acted, step),
            "learn": self._in_place(self._update, self.learned, None, np.int32(0)),
        }
        if self.block:
            steady = functools.partial(self._update, updates=self.block.updates)
            functions["steady"] = self._in_place(steady, self.learned, None)
        return functions

    def start(self, seeds: Sequence[int], state: State, tick: int, layouts: list[Any]) -> SeedGroup:
        """Host environments cannot be saved, so those of a saved run begin new episodes."""
        blank = jax.tree.map(lambda like: broadcast(0, like), self._pending)
        return _Group(self, seeds, state._replace(world=blank), tick, layouts)

    @functools.cached_property
    def acted(self) -> _Part:
        """What acting and observing change."""

        def pick(state: State) -> Tree:
            agent: Any = state.agent
            counts = agent.explorer and agent.explorer.counts
            own = agent._replace(numbers={}, learner=agent.learner.observed, explorer=counts)
            return own, state.world

        return _Part(self.shapes._replace(world=self._pending), pick)

    @functools.cached_property
    def learned(self) -> _Part:
        """What learning changes."""
        like = self.shapes._replace(world=self._pending)
        return _Part(like, lambda state: (state.agent.learned, state.metrics))

    @property
    def _pending(self) -> tuple[Observation, Any]:
        spaces = self.recipe.spaces
        obs = jax.tree.map(lambda f: self._each_env(f.dtype, *f.shape), spaces.observation)
        legal = self._each_env("bool", spaces.actions.count) if spaces.masked else None
        return Observation(obs, legal), self._each_env("int32")

    def _each_env(self, dtype: str, *shape: int) -> Any:
        shape = (self.placement.seeds, self.config.num_envs, *shape)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.placement.by_env)

    def _in_place(self, function: Any, part: _Part, given: Tree, *shared: Any) -> Tree:
        def one_seed(own: Tree, *shared: Any) -> Tree:
            state, result = function(part.joined(own[0], own[1]), own[2], *shared)
            return jax.tree.leaves(part.pick(state)), result

        changed, read = part.split(jax.tree.leaves(self.shapes._replace(world=self._pending)))
        jitted = jax.jit(
            lambda *all_: self.placement.each_seed(one_seed)(all_[:3], *all_[3:]),
            donate_argnums=0,
            out_shardings=([array.sharding for array in changed], self.placement.by_env),
        )
        return jitted, (changed, read, given, *shared)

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
        self, loop: HostLoop, seeds: Sequence[int], state: State, tick: int, layouts: list[Any]
    ) -> None:
        self._loop, self.seeds = loop, seeds
        self._leaves, self._structure = jax.tree.flatten(state)  # A list is quick to dispatch.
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
        return jax.tree.unflatten(self._structure, self._leaves)._replace(world=None)

    def _open(self, tick: int) -> None:
        loop = self._loop
        with hosts.together():
            for place, statistics in zip(self._places, self._statistics, strict=True):
                entropy = [self.seeds[place], Stream.ENVIRONMENT, self._share, tick]
                self._envs.append(loop.env.open(loop.config, self._count, entropy))
                self._envs[-1].set_statistics(statistics, frozen=False)
            present = [envs.reset(loop.recipe.spaces) for envs in self._envs]
        first = loop.placement.from_local(present)
        report = loop.acted.call(loop.programs["begin"], self._leaves, first)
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
            report = loop.acted.call(loop.programs["act"], self._leaves, self._uploaded())
            if loop.block and count == loop.block.updates:
                loop.learned.call(loop.programs["steady"], self._leaves, None)
            elif count:
                loop.learned.call(loop.programs["learn"], self._leaves, None, count)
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
