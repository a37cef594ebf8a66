"""Named settings: the algorithms and the presets."""

from typing import Any

Settings = dict[str, Any]

_DITHER: Settings = {"epsilon_start": 1.0, "epsilon_end": 0.01}
_ONE_HEAD: Settings = {"num_heads": 1, "mask": "ones", "prior_scale": 0.0, "acting": "greedy"}
_DOUBLE_DQN: Settings = _ONE_HEAD | _DITHER | {"target_rule": "double"}

ALGORITHMS: dict[str, Settings] = {
    "explorer": {"acting": "bootstrapped", "explorer": True, "normalize_rewards": True}
    | {"epsilon_start": 0.01, "epsilon_end": 0.01, "recent_fraction": 0.25, "learning_starts": 256},
    "bootstrapped": {"acting": "bootstrapped"},
    "dqn": _ONE_HEAD | _DITHER | {"target_rule": "plain"},
    "double-dqn": _DOUBLE_DQN,
    "thompson": {"acting": "thompson"},
    "ensemble": _DITHER | {"acting": "vote"},
    "ucb": {"acting": "ucb"},
    "optimistic": {"acting": "optimistic", "target_rule": "optimistic", "standardize_priors": True},
    "random": _ONE_HEAD | {"epsilon_start": 1.0, "epsilon_end": 1.0},
    "rnd": _DOUBLE_DQN | {"bonus": "rnd", "bonus_scale": 0.5},
    "noisy": _DOUBLE_DQN | {"noisy_layers": True, "epsilon_start": 0.0, "epsilon_end": 0.0},
    "ez-greedy": _DOUBLE_DQN | {"dithering": "ez-greedy"},
}

OFFLINE: Settings = {
    "algorithm": "bootstrapped",
    "total_timesteps": 50_000,
    "steps_per_update": 1.0,
    "learning_starts": 0,
    "eval_every": 5_000,
    "conservatism": 1.0,
    "dueling": False,
    "normalize_rewards": True,
    "n_step": 1,
    "epsilon_start": 0.0,
    "epsilon_end": 0.0,
}
"""What `offline` changes of the default agent's preset. Longer returns would be the logger's, and
in dueling heads an action that the data lacks keeps its first value."""

_EXPLORER: Settings = {
    "num_envs": 16,
    "torso_sizes": (128, 64),
    "layer_norm": True,
    "hidden_sizes": (),
    "dueling": True,
    "mask_prob": 0.8,
    "gamma": 0.995,
    "n_step": 5,
    "loss": "squared",
    "optimizer": "sparse-adam",
    "learning_rate": 5e-4,
    "optimizer_eps": 1e-5,
    "target_period": 50,
    "averaging": 0.03,
    "buffer_size": 500_000,
    "eval_every": 20_000,
}

_CLASSIC: Settings = {
    "algorithm": "bootstrapped",
    "prior_scale": 3.0,
    "num_envs": 16,
    "hidden_sizes": (64, 32),
    "dueling": True,
    "n_step": 5,
    "loss": "squared",
    "buffer_size": 500_000,
    "epsilon_start": 1.0,
    "epsilon_end": 0.02,
    "epsilon_steps": 20_000,
    "eval_every": 20_000,
}

_ATARI: Settings = {
    "frame_stack": 4,
    "sticky_actions": 0.0,
    "terminal_on_life_loss": True,
    "full_action_space": False,
    "noop_max": 30,
    "fire_on_reset": True,
    "byte_scale": 255.0,
    "clip_rewards": True,
    "mask": "ones",
    "epsilon_start": 1.0,
    "eval_every": 250_000,
    "eval_episodes": 8,
    "eval_epsilon": 0.01,
    "eval_max_steps": 27_000,
    "checkpoint_every": 500_000,
}

_PIXELS: Settings = {
    "total_timesteps": 2_000_000,
    "num_envs": 32,
    "torso": "small",
    "torso_sizes": (256,),
    "layer_norm": True,
    "hidden_sizes": (32,),
    "dueling": True,
    "n_step": 6,
    "learning_rate": 5e-4,
    "optimizer_eps": 1e-5,
    "batch_size": 64,
    "steps_per_update": 16.0,
    "target_period": 200,
    "learning_starts": 10_000,
    "buffer_size": 200_000,
    "mask": "ones",
    "epsilon_start": 1.0,
    "epsilon_end": 0.01,
    "epsilon_steps": 30_000,
    "eval_every": 250_000,
    "checkpoint_every": 500_000,
}

PRESETS: dict[str, Settings] = {
    "explorer": _EXPLORER,
    # Such a view is often a part of the world, in which a policy without memory goes in circles.
    "explorer-grid": _EXPLORER
    | {"recall": True, "repeat_penalty": 0.05, "gamma": 0.98, "action_gap": 0.7},
    # Few, large steps on a short replay. It explores no further than its random actions reach.
    "quick": _EXPLORER
    | {"algorithm": "bootstrapped", "num_heads": 5, "torso_sizes": (64, 64), "n_step": 4}
    | {"target_rule": "plain", "target_period": 10, "averaging": 0.1, "normalize_rewards": True}
    | {"learning_rate": 3e-3, "batch_size": 128, "steps_per_update": 32.0, "learning_starts": 512}
    | {"buffer_size": 32_768, "epsilon_start": 1.0, "epsilon_end": 0.05, "epsilon_steps": 4_000},
    "classic": _CLASSIC,
    # Among few states, the random actions inside a long return cost more than its speed gains.
    "discrete": _CLASSIC
    | {"n_step": 1, "prior_scale": 5.0, "mask": "ones", "target_period": 10, "learning_starts": 256}
    | {"epsilon_start": 0.0, "epsilon_end": 0.0},
    "chain": {
        "algorithm": "bootstrapped",
        "num_envs": 1,
        "num_heads": 20,
        "hidden_sizes": (16,),
        "batch_size": 32,
        "learning_starts": 100,
        "eval_episodes": 1,
    },
    "deep-sea": {
        "algorithm": "bootstrapped",
        "num_envs": 1,
        "num_heads": 10,
        "hidden_sizes": (32,),
        "prior_scale": 5.0,
        "mask": "ones",
        "loss": "squared",
        "batch_size": 128,
        "steps_per_update": 1.0,
        "target_period": 4,
        "learning_starts": 128,
        "eval_episodes": 1,
    },
    "bsuite": {
        "algorithm": "bootstrapped",
        "num_envs": 1,
        "num_heads": 20,
        "hidden_sizes": (50, 50),
        "prior_scale": 5.0,
        "mask": "ones",
        "target_rule": "plain",
        "loss": "squared",
        "batch_size": 128,
        "steps_per_update": 1.0,
        "target_period": 4,
        "learning_starts": 128,
        "buffer_size": 10_000,
        "eval_episodes": 1,
    },
    "minatar": _PIXELS
    | {
        "total_timesteps": 1_000_000,
        "torso": "minatar",
        "normalize_observations": False,
        "hidden_sizes": (64,),
        "sticky_actions": 0.1,
        "n_step": 3,
        "buffer_size": 100_000,
        "eval_every": 100_000,
    },
    "pixels": _PIXELS,
    "atari": _PIXELS | _ATARI,
    "atari-paper": _ATARI
    | {
        "algorithm": "bootstrapped",
        "total_timesteps": 50_000_000,
        "fire_on_reset": False,
        "torso": "nature",
        "hidden_sizes": (512,),
        "optimizer": "rmsprop",
        "learning_rate": 2.5e-4,
        "optimizer_eps": 0.01 / 32**2,
        "batch_size": 32,
        "target_period": 2_500,
        "learning_starts": 50_000,
        "buffer_size": 1_000_000,
        "epsilon_end": 0.01,
        "epsilon_steps": 1_000_000,
    },
}

_BY_ENVIRONMENT = ("backend", "preset", "single_copy", "log_every", "importance_steps", "offline")


def is_fixed(name: str) -> bool:
    """Whether every run that is not given this setting has its default."""
    named = (*ALGORITHMS.values(), *PRESETS.values(), OFFLINE)
    return name not in _BY_ENVIRONMENT and not any(name in each for each in named)
