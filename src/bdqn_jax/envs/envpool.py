"""envpool's tasks, stepped on the host."""

import copy
import warnings
from typing import Any

import gymnasium
import jax
import numpy as np

from bdqn_jax.envs.host import HostEnvs
from bdqn_jax.envs.info import numbers
from bdqn_jax.envs.steps import MASK_KEY, Observation
from bdqn_jax.errors import BdqnError, blamed, suggestion
from bdqn_jax.settings.definitions import Config
from bdqn_jax.spaces import observations
from bdqn_jax.types import Tree

_MANAGED = {
    "num_envs": "num_envs",
    "batch_size": "num_envs",
    "seed": "seed",
    "env_seed": "seed",
    "stack_num": "frame_stack",
    "noop_max": "noop_max",
    "use_fire_reset": "fire_on_reset",
    "reward_clip": "clip_rewards",
    "episodic_life": "terminal_on_life_loss",
    "zero_discount_on_life_loss": "terminal_on_life_loss",
    "full_action_space": "full_action_space",
    "repeat_action_probability": "sticky_actions",
}
"""The arguments that the library sets itself, and the setting to use in their place."""
_PLAIN_LIMIT = ("atari", "box2d", "classic_control", "toy_text")
"""The families whose time limit only cuts episodes off. In others it may be a rule of the game."""
_NO_LIMIT = 2**31 - 1
_BOOKKEEPING = ("env_id", "players", "elapsed_step", "reward", "terminated", "lives")
"""Entries of `info` that say nothing new of an episode."""


class Envpool(HostEnvs):
    """An envpool task. Atari gives single frames: the agent stacks them."""

    def __init__(
        self,
        config: Config,
        count: int,
        entropy: list[int],
        render: bool,
        replaces_time_limit: bool,
    ) -> None:
        import envpool

        super().__init__(config, count, entropy)
        self._family = family(config.env)
        arguments: dict[str, Any] = {"render_mode": "rgb_array"} if render else {}
        if self._family == "atari":
            self._sticky = 0.0  # The emulator repeats actions itself, frame by frame.
            arguments |= {
                "stack_num": 1,
                "repeat_action_probability": config.sticky_actions,
                "full_action_space": config.full_action_space,
                "noop_max": config.noop_max,
                "use_fire_reset": config.fire_on_reset,
            }
        elif self._family in ("classic_control", "toy_text"):
            arguments["num_threads"] = 1  # These steps cost less than waking a second thread.
        if self._limit and not replaces_time_limit:
            arguments["max_episode_steps"] = self._limit
        arguments |= copy.deepcopy(dict(config.env_args))
        own, is_plain = own_limit(config), self._family in _PLAIN_LIMIT
        if is_plain and own < _NO_LIMIT:
            self._limit = self._limit or own
        if self._limit and (is_plain or (self._limit > own and self._family != "minigrid")):
            # envpool hides a termination on its own last step, so that is put beyond ours.
            arguments["max_episode_steps"] = min(self._limit + 1, _NO_LIMIT)
        with blamed(config.env), warnings.catch_warnings(action="ignore", category=UserWarning):
            self._pool = envpool.make_gymnasium(
                config.env, num_envs=count, seed=self._seeds, **arguments
            )
            self.observation_space = self._pool.observation_space
            self.action_space = self._pool.action_space
        self._lives = np.zeros(count, np.int32)
        shape: Any = self.observation_space.shape
        self._grey = self._family == "atari" and shape[0] == 1
        if self._grey:
            self.observation_space = gymnasium.spaces.Box(0, 255, shape[1:], np.uint8)

    def first(self) -> tuple[Tree, Any]:
        """The first environment's."""
        with blamed(self.config.env):
            obs, info = self._pool.reset()
        return jax.tree.map(lambda x: x[0], (obs[:, 0] if self._grey else obs, _mask(obs, info)))

    def _reset(self, rows: np.ndarray) -> Observation:
        obs, info = self._pool.reset(rows)
        if self._family == "atari":
            self._lives[rows] = info["lives"]
        return self._observe(obs, info, len(rows))

    def _step(self, actions: np.ndarray) -> tuple[Observation, Any, Any, Any]:
        obs, reward, terminated, truncated, info = self._pool.step(actions)
        ended, self._infos = terminated | truncated, info
        if self._family == "minigrid":  # Only success pays, and that ends the episode.
            terminated = terminated | (ended & (reward > 0))
        elif self._family == "atari" and self.config.terminal_on_life_loss:
            terminated = terminated | (info["lives"] < self._lives)
            self._lives = info["lives"].copy()
        return self._observe(obs, info, self.count), reward, terminated, ended

    def _info(self, row: int) -> list[tuple[str, Any]]:
        own = {name: value for name, value in self._infos.items() if name not in _BOOKKEEPING}
        return [(name, column[row]) for name, column in numbers(own, (self.count,))]

    def _observe(self, obs: Tree, info: dict[str, Any], count: int) -> Observation:
        legal = (
            self.spaces.actions.legal(_mask(obs, info), (count,)) if self.spaces.masked else None
        )
        frames = obs[:, 0] if self._grey else obs
        return Observation(observations.conform(self.spaces.observation, frames), legal)

    def render(self) -> np.ndarray:
        """A picture of the first environment."""
        with blamed(self.config.env):
            return np.asarray(self._pool.render())[0]

    def close(self) -> None:
        """Release the environments."""
        self._pool.close()


def _mask(obs: Tree, info: dict[str, Any]) -> Any:
    in_obs = obs.get(MASK_KEY) if isinstance(obs, dict) else None
    return info.get("legal_action_mask", info.get(MASK_KEY)) if in_obs is None else in_obs


def family(name: str) -> str:
    """The envpool package that registers a task, such as atari."""
    from envpool.registration import registry

    return registry.specs[name][0].split(".")[1]


def own_limit(config: Config) -> int:
    """The steps after which envpool would end an episode; 0 if that varies."""
    return dict(config.env_args).get("max_episode_steps") or _defaults(config.env).max_episode_steps


def check(config: Config) -> None:
    """Refuse, before it is opened, a new run that envpool would misread."""
    defaults = _defaults(config.env)
    if defaults.max_num_players > 1:
        raise BdqnError(
            f"{config.env} is a multi-player game, and an agent plays alone. Wrap it as a "
            "gymnasium environment whose step also makes the other players' moves."
        )
    for argument, _ in config.env_args:
        if argument in _MANAGED:
            raise BdqnError(f"Do not pass {argument} to envpool: set {_MANAGED[argument]} instead.")
        if argument not in defaults._fields:
            raise BdqnError(
                f"envpool's {config.env} has no argument {argument!r}."
                f"{suggestion(argument, defaults._fields)} "
                "For gymnasium's version of the environment, add --backend gymnasium."
            )


def _defaults(name: str) -> Any:
    import envpool

    with blamed(name):
        return envpool.make_spec(name).config
