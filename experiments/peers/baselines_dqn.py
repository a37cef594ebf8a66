"""Steps a second of the DQN of Stable-Baselines3 or SBX, on envpool."""

import importlib

import torch
from pool import Pool
from timing import SETTINGS, report

ATARI = SETTINGS["env"] == "Pong-v5"
COUNT = 8 if ATARI else 16


torch.set_num_threads(SETTINGS["threads"])
if SETTINGS["library"] == "SBX":
    library, network = importlib.import_module("sbx"), {"net_arch": [64, 64]}
else:
    library = importlib.import_module("stable_baselines3")
    network = {"net_arch": [] if ATARI else [64, 64], "optimizer_kwargs": {"fused": True}}
model = library.DQN(
    "CnnPolicy" if ATARI else "MlpPolicy",
    Pool(SETTINGS["env"], COUNT, **({} if ATARI else {"num_threads": 1})),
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
