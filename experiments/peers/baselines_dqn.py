"""Steps a second of the DQN of Stable-Baselines3 or SBX, on envpool."""

import importlib
from typing import Any

import envpool
import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv
from timing import SETTINGS, report

ATARI = SETTINGS["env"] == "Pong-v5"
COUNT = 8 if ATARI else 16


class Pool(VecEnv):
    """envpool behind the interface that both libraries expect."""

    def __init__(self) -> None:
        threads = {} if ATARI else {"num_threads": 1}
        self.pool = envpool.make_gymnasium(SETTINGS["env"], num_envs=COUNT, **threads)
        super().__init__(COUNT, self.pool.observation_space, self.pool.action_space)

    def reset(self) -> Any:
        return self.pool.reset()[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = np.asarray(actions)

    def step_wait(self) -> Any:
        obs, reward, terminated, truncated, _ = self.pool.step(self.actions)
        infos: list[dict[str, Any]] = [{} for _ in range(COUNT)]
        if len(ended := np.flatnonzero(terminated | truncated).astype(np.int32)):
            for row in ended:
                infos[row]["terminal_observation"] = obs[row].copy()
                infos[row]["TimeLimit.truncated"] = truncated[row] and not terminated[row]
            obs[ended] = self.pool.reset(ended)[0]
        return obs, reward, terminated | truncated, infos

    def get_attr(self, *_: Any) -> list[None]:
        return [None] * COUNT

    close = env_is_wrapped = env_method = set_attr = get_attr


torch.set_num_threads(SETTINGS["threads"])
if SETTINGS["library"] == "SBX":
    library, network = importlib.import_module("sbx"), {"net_arch": [64, 64]}
else:
    library = importlib.import_module("stable_baselines3")
    network = {"net_arch": [] if ATARI else [64, 64], "optimizer_kwargs": {"fused": True}}
model = library.DQN(
    "CnnPolicy" if ATARI else "MlpPolicy",
    Pool(),
    policy_kwargs=network,
    batch_size=32 if ATARI else 64,
    train_freq=1,
    gradient_steps=COUNT // 4,
    buffer_size=50_000,
    learning_starts=64,
    target_update_interval=10_000 if ATARI else 400,
    exploration_initial_eps=0.05,
    device="cpu",
)
STEPS = 128 if ATARI else 2_048


def chunk() -> int:
    """Train for a while."""
    model.learn(STEPS, reset_num_timesteps=False, log_interval=None)
    return STEPS


report(chunk)
