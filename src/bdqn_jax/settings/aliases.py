"""What Stable-Baselines3, CleanRL and common habit call our settings."""

import re
from collections.abc import Callable

_SAME = {
    "lr": "learning_rate",
    "discount": "gamma",
    "n_steps": "n_step",
    "n_envs": "num_envs",
    "n_heads": "num_heads",
    "n_timesteps": "total_timesteps",
    "steps": "total_timesteps",
    "seeds": "num_seeds",
    "env_id": "env",
    "env_kwargs": "env_args",
    "exp_name": "label",
    "n_stack": "frame_stack",
    "activation_fn": "activation",
    "optimizer_class": "optimizer",
    "train_freq": "steps_per_update",
    "train_frequency": "steps_per_update",
    "exploration_initial_eps": "epsilon_start",
    "exploration_final_eps": "epsilon_end",
    "start_e": "epsilon_start",
    "end_e": "epsilon_end",
    "eval_freq": "eval_every",
    "n_eval_episodes": "eval_episodes",
    "save_freq": "checkpoint_every",
}
_DIFFERENT = {
    "exploration_fraction": "Use {epsilon_steps}, which counts steps.",
    "target_update_interval target_network_frequency": (
        "Use {target_period}, which counts updates and not steps."
    ),
    "tau": "Targets are copied whole: use {target_period}, of about 1 / tau updates.",
    "gradient_steps": "Use {steps_per_update}, which may be below 1.",
    "log_interval": "Use {log_every}, which counts steps.",
    "net_arch policy_kwargs": "Use {torso_sizes} for shared layers, and {hidden_sizes} for heads'.",
    "policy": "The observation space chooses the network. To choose another, use {torso}.",
    "tensorboard_log save_model": "Logs and policies are written to {run_dir}.",
    "device cuda": "JAX uses any accelerator. For the CPU, set JAX_PLATFORMS=cpu.",
    "verbose progress_bar": "Progress is shown by default. In Python, progress=False hides it.",
    "track wandb_project_name wandb_entity": "In Python, log to W&B from a callback.",
    "capture_video": "bdqn evaluate --video films an episode.",
    "optimize_memory_usage": "Replay always keeps each frame once.",
    "torch_deterministic": "All randomness derives from {seed}.",
}


def pointer(name: str, spelled: Callable[[str], str] = str) -> str:
    """A sentence on what stands for another library's setting; empty if we know of none."""
    if name in _SAME:
        return f" Did you mean {spelled(_SAME[name])}?"
    text = next((f" {text}" for names, text in _DIFFERENT.items() if name in names.split()), "")
    return re.sub(r"\{(\w+)\}", lambda found: spelled(found[1]), text)
