"""Copies of a gymnasium environment, stepped in turn on the host."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from bdqn_jax.envs.host import HostEnvs
from bdqn_jax.envs.info import numbers
from bdqn_jax.envs.steps import MASK_KEY, Observation
from bdqn_jax.errors import BdqnError, blamed
from bdqn_jax.settings.definitions import Config
from bdqn_jax.spaces import observations
from bdqn_jax.types import Tree

_MOMENTS = ("mean", "var", "count")
_OLD_GYM = (
    "the old gym interface. Make reset(seed=, options=) return (observation, info), and step "
    "(observation, reward, terminated, truncated, info); or wrap it with the shimmy package."
)


class Gymnasium(HostEnvs):
    """The copies share their wrappers' running statistics."""

    def __init__(
        self,
        make: Callable[[], Any],
        config: Config,
        count: int,
        entropy: list[int],
        replaces_time_limit: bool = True,
    ) -> None:
        super().__init__(config, count, entropy)
        self.envs: list[Any] = []
        with contextlib.ExitStack() as undo, blamed(config.env):
            undo.callback(self.close)
            for _ in range(count):
                self.envs.append(require_single(make()))
            if len({id(env.unwrapped) for env in self.envs}) < count:
                raise BdqnError(
                    "The function returns one environment twice. Make a new one each call."
                )
            self.observation_space = self.envs[0].observation_space
            self.action_space = self.envs[0].action_space
            undo.pop_all()
        for env in self.envs:
            for (wrapper, name), first in zip(_measuring(env), self._moments(), strict=True):
                setattr(wrapper, name, first)
            for wrapper in _layers(env) if self._limit and replaces_time_limit else ():
                if isinstance(wrapper, gymnasium.wrappers.TimeLimit):
                    wrapper._max_episode_steps = self._limit
        self._has_method = self.envs[0].has_wrapper_attr("action_masks")

    def statistics(self) -> list[np.ndarray]:
        """The mean, variance and count of each normalising wrapper."""
        return [np.array(getattr(each, name)) for each in self._moments() for name in _MOMENTS]

    def set_statistics(self, arrays: list[np.ndarray], frozen: bool) -> None:
        """Without saved statistics, the wrappers start afresh."""
        if not arrays:
            return
        if [x.size for x in arrays] != [x.size for x in self.statistics()]:
            raise BdqnError(
                "This environment's normalising wrappers differ from those in training. "
                "Wrap it in the same NormalizeObservation and NormalizeReward."
            )
        saved = iter(arrays)
        for moments in self._moments():
            vars(moments).update({name: next(saved).copy() for name in _MOMENTS})
            vars(moments).pop("update", None)
            if frozen:
                vars(moments)["update"] = lambda batch: None

    def first(self) -> tuple[Tree, Any]:
        """The first environment's."""
        with blamed(self.config.env):
            obs, info = self._reset_one(0)
            return obs, self._mask(self.envs[0], obs, info)

    def _moments(self) -> list[RunningMeanStd]:
        return [getattr(wrapper, name) for wrapper, name in _measuring(self.envs[0])]

    def _reset_one(self, row: int) -> tuple[Tree, Any]:
        # Only the first reset is seeded. From then on the environment continues its own stream.
        seed, self._seeds[row] = self._seeds[row], None
        result = self.envs[row].reset(seed=seed)
        if not (
            isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping | None)
        ):
            raise BdqnError(f"The reset of {self.config.env} follows {_OLD_GYM}")
        return result

    def _reset(self, rows: np.ndarray) -> Observation:
        return _stack([self._observe(self.envs[row], *self._reset_one(row)) for row in rows])

    def _step(self, actions: np.ndarray) -> tuple[Observation, Any, Any, Any]:
        seen, results, self._infos = [], [], []
        for env, action in zip(
            self.envs, actions if actions.ndim > 1 else actions.tolist(), strict=True
        ):
            obs, *rest, info = env.step(action)
            if len(rest) != 3:
                raise BdqnError(f"The step of {self.config.env} follows {_OLD_GYM}")
            seen.append(self._observe(env, obs, info, is_final=rest[1] or rest[2]))
            results.append(rest)
            self._infos.append(info)
        reward, terminated, truncated = zip(*results, strict=True)
        terminal = np.array(terminated, bool).reshape(self.count)
        ended = terminal | np.array(truncated, bool).reshape(self.count)
        return _stack(seen), np.array(reward, np.float64).reshape(self.count), terminal, ended

    def _info(self, row: int) -> Iterator[tuple[str, Any]]:
        return numbers(self._infos[row])

    def _observe(self, env: Any, obs: Tree, info: Any, is_final: bool = False) -> Observation:
        actions, legal = self.spaces.actions, None
        mask = self._mask(env, obs, info) if self.config.use_action_mask else None
        if self.spaces.masked and (mask is not None or is_final):
            legal = np.ones(actions.count, bool) if mask is None else actions.legal(mask)
        elif self.spaces.masked or mask is not None:
            raise BdqnError(
                f"The environment {self.config.env} gives an action mask only at times. Give one "
                "from reset and from every step, in training and evaluation alike."
            )
        obs = observations.conform(self.spaces.observation, obs)
        return Observation(jax.tree.map(self._copy, self.spaces.observation, obs), legal)

    def _copy(self, field: observations.Field, array: Any) -> np.ndarray:
        if array.shape != field.shape:
            raise BdqnError(
                f"The environment {self.config.env} gave an observation of shape "
                f"{array.shape}, but its observation_space says {field.shape}."
            )
        return np.array(array)

    def _mask(self, env: Any, obs: Tree, info: Any) -> Any:
        for holder in (obs, info):
            if isinstance(holder, dict) and MASK_KEY in holder:
                return holder[MASK_KEY]
        if self._has_method:
            method = env.get_wrapper_attr("action_masks")
            return method() if callable(method) else method
        return None

    def render(self) -> np.ndarray:
        """A picture of the first environment."""
        with blamed(self.config.env):
            return np.asarray(self.envs[0].render())

    def close(self) -> None:
        """Release the environments."""
        while self.envs:
            self.envs.pop().close()


def require_single(env: Any) -> Any:
    """A gymnasium environment for one agent. Anything else is refused, with what it is."""
    if isinstance(env, gymnasium.vector.VectorEnv) or (
        hasattr(env, "num_envs") and not isinstance(env, gymnasium.Env)
    ):
        raise BdqnError(
            f"{type(env).__name__} is a vector environment. Pass a function that makes a single "
            "one, and set num_envs: the library does the batching."
        )
    if hasattr(env, "possible_agents"):
        raise BdqnError(
            f"{type(env).__name__} is a multi-player environment, and an agent plays alone. Wrap "
            "it as a gymnasium environment whose step also makes the other players' moves."
        )
    if not isinstance(env, gymnasium.Env):
        old = f" It may follow {_OLD_GYM}" * hasattr(env, "step")
        raise BdqnError(f"{env!r} is no gymnasium.Env or bdqn_jax.JaxEnv.{old}")
    try:
        inspect.signature(env.reset).bind(seed=0)
    except TypeError:
        raise BdqnError(
            f"The reset of {type(env).__name__} takes no seed, as in {_OLD_GYM}"
        ) from None
    return env


def _layers(env: Any) -> Iterator[Any]:
    """An environment's wrappers, from the outside in, and then the environment."""
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from _layers(env.env)


def _measuring(env: Any) -> list[tuple[Any, str]]:
    """Each wrapper that keeps running statistics, with the attribute that holds them."""
    attributes = ((layer, *item) for layer in _layers(env) for item in vars(layer).items())
    return [(layer, name) for layer, name, value in attributes if isinstance(value, RunningMeanStd)]


def _stack(each: list[Observation]) -> Observation:
    return jax.tree.map(lambda *arrays: np.array(arrays), *each)
