"""envpool behind the interface that Stable-Baselines3 and SBX expect."""

from typing import Any

import envpool
import numpy as np
from stable_baselines3.common.vec_env import VecEnv


class Pool(VecEnv):
    """Episodes are reset as they end."""

    def __init__(self, name: str, count: int, **arguments: Any) -> None:
        self.pool = envpool.make_gymnasium(name, num_envs=count, **arguments)
        super().__init__(count, self.pool.observation_space, self.pool.action_space)

    def reset(self) -> Any:
        return self.pool.reset()[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = np.asarray(actions)

    def step_wait(self) -> Any:
        obs, reward, terminated, truncated, _ = self.pool.step(self.actions)
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        if len(ended := np.flatnonzero(terminated | truncated).astype(np.int32)):
            for row in ended:
                infos[row]["terminal_observation"] = obs[row].copy()
                infos[row]["TimeLimit.truncated"] = truncated[row] and not terminated[row]
            obs[ended] = self.pool.reset(ended)[0]
        return obs, reward, terminated | truncated, infos

    def get_attr(self, *_: Any) -> list[None]:
        return [None] * self.num_envs

    close = env_is_wrapped = env_method = set_attr = get_attr
