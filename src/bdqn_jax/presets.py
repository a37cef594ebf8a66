"""Named settings, and the order in which presets, files and flags apply."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from bdqn_jax.config import Arguments, Config, parse
from bdqn_jax.errors import BdqnError, suggestion

Settings = dict[str, Any]

_DITHER: Settings = {"epsilon_start": 1.0, "epsilon_end": 0.01}
_ONE_HEAD: Settings = {"num_heads": 1, "mask": "ones", "prior_scale": 0.0, "acting": "greedy"}

ALGORITHMS: dict[str, Settings] = {
    "bootstrapped": {"acting": "bootstrapped"},
    "dqn": _ONE_HEAD | _DITHER | {"target_rule": "plain"},
    "double-dqn": _ONE_HEAD | _DITHER | {"target_rule": "double"},
    "thompson": {"acting": "thompson"},
    "ensemble": _DITHER | {"acting": "vote"},
    "ucb": {"acting": "ucb"},
    "optimistic": {"acting": "optimistic", "target_rule": "optimistic", "standardize_priors": True},
    "random": _ONE_HEAD | {"epsilon_start": 1.0, "epsilon_end": 1.0},
}

_CLASSIC: Settings = {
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
    "steps_per_update": 16,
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
    "classic": _CLASSIC,
    # Among few states, the random actions inside a long return cost more than its speed gains.
    "discrete": _CLASSIC | {"n_step": 1},
    "chain": {
        "num_envs": 1,
        "num_heads": 20,
        "hidden_sizes": (16,),
        "batch_size": 32,
        "learning_starts": 100,
        "eval_episodes": 1,
    },
    "deep-sea": {
        "num_envs": 1,
        "num_heads": 10,
        "hidden_sizes": (32,),
        "prior_scale": 5.0,
        "mask": "ones",
        "loss": "squared",
        "batch_size": 128,
        "steps_per_update": 1,
        "target_period": 4,
        "learning_starts": 128,
        "eval_episodes": 1,
    },
    "deep-exploration": {
        "algorithm": "optimistic",
        "num_envs": 1,
        "num_heads": 6,
        "hidden_sizes": (32,),
        "activation": "elu",
        "prior_scale": 1.0,
        "mask": "ones",
        "gamma": 0.98,
        "reward_noise": 0.2,
        "relative_noise": 0.4,
        "loss": "squared",
        "learning_rate": 1e-4,
        "input_rate": 0.3,
        "batch_size": 128,
        "recent_fraction": 0.5,
        "steps_per_update": 1,
        "target_period": 1,
        "learning_starts": 0,
        "buffer_size": 1_000_000,
        "eval_episodes": 1,
    },
    "swingup": {
        "algorithm": "optimistic",
        "num_envs": 1,
        "num_heads": 6,
        "torso_sizes": (128, 64),
        "layer_norm": True,
        "hidden_sizes": (),
        "prior_scale": 1.0,
        "optimism": 4.0,
        "mask": "ones",
        "gamma": 0.997,
        "n_step": 10,
        "loss": "squared",
        "reward_scale": 0.1,
        "learning_rate": 3e-3,
        "batch_size": 128,
        "recent_fraction": 0.25,
        "steps_per_update": 4,
        "target_period": 50,
        "learning_starts": 128,
        "buffer_size": 1_000_000,
        "eval_episodes": 1,
    },
    "bsuite": {
        "num_envs": 1,
        "num_heads": 20,
        "hidden_sizes": (50, 50),
        "prior_scale": 5.0,
        "mask": "ones",
        "target_rule": "plain",
        "loss": "squared",
        "batch_size": 128,
        "steps_per_update": 1,
        "target_period": 4,
        "learning_starts": 128,
        "buffer_size": 10_000,
        "eval_episodes": 1,
    },
    "minatar": _PIXELS
    | {
        "total_timesteps": 1_000_000,
        "torso": "minatar",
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
        "total_timesteps": 50_000_000,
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


def resolve(*layers: Mapping[str, Any], suggested: Mapping[str, Any] | None = None) -> Config:
    """Apply the preset, then each layer in turn (a file, then flags).

    `suggested` is the environment's own advice: a preset, and lengths that suit its episodes.
    A layer that names an algorithm first undoes the previous one; its other settings follow.
    """
    parsed = [parse(layer) for layer in layers]
    advice = dict(suggested or {})
    name = last("preset", advice, *parsed) or ""
    if name and name not in PRESETS:
        known = f" The presets are {', '.join(PRESETS)}."
        raise BdqnError(f"There is no preset {name!r}.{suggestion(name, PRESETS) or known}")
    base = vars(Config()) | parse(PRESETS.get(name, {})) | advice
    settings = base | ALGORITHMS[base["algorithm"]]
    for layer in parsed:
        if layer.get("algorithm", settings["algorithm"]) != settings["algorithm"]:
            settings |= {key: base[key] for key in ALGORITHMS[settings["algorithm"]]}
        settings |= ALGORITHMS.get(layer.get("algorithm", ""), {}) | layer
    if settings["acting"] == "optimistic" and not any("prior_scale" in layer for layer in parsed):
        settings["prior_scale"] = settings["prior_scale"] or 1.0
    settings.update(preset=name, env_args=env_args(*parsed))
    config = Config(**settings)
    return dataclasses.replace(
        config,
        epsilon_steps=config.epsilon_steps or max(1, config.total_timesteps // 10),
        log_every=config.log_every or max(1, config.total_timesteps // 100),
    )


def env_args(*layers: Mapping[str, Any]) -> Arguments:
    """The environment's arguments from all parsed layers, the later ones winning."""
    merged = {name: value for layer in layers for name, value in layer.get("env_args", ())}
    return tuple(sorted(merged.items()))


def last(name: str, *layers: Mapping[str, Any]) -> Any:
    """The value of a setting in the last layer that gives one, or None."""
    return next((layer[name] for layer in reversed(layers) if layer.get(name)), None)
