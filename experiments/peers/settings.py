"""The peers' settings for reaching a score: their authors' own, and ones tuned here for haste."""

from typing import Any

Settings = dict[str, Any]

PQN: Settings = {
    "num_envs": 16,
    "num_steps": 128,
    "num_minibatches": 16,
    "num_epochs": 5,
    "learning_rate": 3e-4,
    "max_grad_norm": 10,
    "td_lambda": 0.9,
    "total_timesteps": 524_288,
    "exploration_fraction": 0.5,
    "eval_freq": 16_384,
}
"""From rejax's configs/gymnax, for CartPole and Acrobot."""
_DQN: Settings = {
    "agent": "DuelingQNetwork",
    "num_envs": 8,
    "num_epochs": 4,
    "batch_size": 100,
    "buffer_size": 10_000,
    "fill_buffer": 1_000,
    "target_update_freq": 200,
    "polyak": 0.0,
    "learning_rate": 1e-3,
    "max_grad_norm": 10,
    "total_timesteps": 100_000,
    "exploration_fraction": 0.1,
}
"""rejax's for Acrobot, with 8 environments for 10, and an epsilon that falls five times as soon."""
_PQN_MINATAR: Settings = {
    "num_envs": 32,
    "num_steps": 32,
    "num_minibatches": 8,
    "num_epochs": 2,
    "learning_rate": 5e-4,
    "max_grad_norm": 10,
    "td_lambda": 0.65,
    "total_timesteps": 10**7,
    "exploration_fraction": 0.01,
}
"""purejaxql's pqn_minatar.yaml, with a quarter of the environments and a far sooner epsilon."""
_SBX: Settings = {
    "num_envs": 16,
    "train_freq": 4,
    "gradient_steps": 16,
    "batch_size": 128,
    "learning_rate": 1e-3,
    "target_update_interval": 256,
    "policy_kwargs": {"net_arch": [64, 64]},
    "buffer_size": 100_000,
    "learning_starts": 1_000,
    "epsilon_steps": 10_000,
}


def _pqn(agent: Settings, **others: Any) -> Settings:
    return {"library": "PQN", "agent": agent, "vmap": True} | others


_CLASSIC = {
    "PQN, tuned": _pqn(PQN | {"learning_rate": 1e-3, "exploration_fraction": 0.05}),
    "PQN": _pqn(PQN),
    "rejax DQN": {"library": "DQN", "agent": _DQN, "vmap": False},
    "SBX": {"library": "SBX", "agent": _SBX},
}
_MINATAR = {
    "PQN, dense": _pqn(_PQN_MINATAR),
    "PQN, convolution": _pqn(_PQN_MINATAR, convolution=True, vmap=False),
}
CANDIDATES: dict[str, dict[str, Settings]] = {
    "CartPole-v1": _CLASSIC,
    "Acrobot-v1": _CLASSIC,
    "LunarLander-v3": {"SBX": _CLASSIC["SBX"]},
    "Breakout-MinAtar": _MINATAR,
    "Asterix-MinAtar": _MINATAR,
}
"""rejax has no LunarLander, and envpool, which SBX runs on, no MinAtar."""
