"""The settings as keywords, for editors to complete. `make docs` writes this from `Config`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict


class Keywords(TypedDict, total=False):
    """A whole number may be written as a float, such as 1e6."""

    backend: Literal["auto", "builtin", "envpool", "gymnasium", "gymnax", "jax"]
    env_args: Mapping[str, Any]
    num_envs: float
    max_episode_steps: float
    frame_stack: float
    sticky_actions: float
    use_action_mask: bool
    single_copy: bool
    terminal_on_life_loss: bool
    full_action_space: bool
    noop_max: float
    fire_on_reset: bool
    preset: str
    label: str
    total_timesteps: float
    seed: float
    num_seeds: float
    time_limit: float
    stop_when_solved: bool
    parallel: Literal["auto", "seeds", "data", "none"]
    seeds_per_call: float
    checkpoint_every: float
    log_every: float
    init_from: str | Any
    dataset: str | Any
    offline: bool
    conservatism: float
    eval_every: float
    eval_episodes: float
    eval_per_head: bool
    eval_acting: bool
    eval_epsilon: float
    eval_max_steps: float
    algorithm: Literal[
        "explorer",
        "bootstrapped",
        "dqn",
        "double-dqn",
        "thompson",
        "ensemble",
        "ucb",
        "optimistic",
        "random",
        "rnd",
        "noisy",
        "ez-greedy",
    ]
    explorer: bool
    planned_share: float
    novelty_share: float
    novelty_gamma: float
    count_elements: bool
    cell_rate: float
    num_heads: float
    mask: Literal["bernoulli", "double-or-nothing", "ones", "poisson", "exponential"] | Any
    mask_prob: float
    prior_scale: float
    standardize_priors: bool
    acting: (
        Literal[
            "bootstrapped",
            "thompson",
            "vote",
            "ucb",
            "optimistic",
            "proportional",
            "softmax",
            "greedy",
        ]
        | Any
    )
    ucb_lambda: float
    optimism: float
    repeat_penalty: float
    temperature: float
    epsilon_start: float
    epsilon_end: float
    epsilon_steps: float
    dithering: Literal["epsilon-greedy", "ez-greedy"]
    repeat_exponent: float
    bonus: Literal["none", "rnd"] | Any
    bonus_scale: float
    bonus_rate: float
    torso: Literal["auto", "none", "mlp", "nature", "small", "minatar"] | Any
    torso_sizes: Sequence[int] | int
    layer_norm: bool
    recall: bool
    hidden_sizes: Sequence[int] | int
    activation: Literal["relu", "elu", "tanh"]
    dueling: bool
    noisy_layers: bool
    normalize_observations: bool
    byte_scale: float
    compute_dtype: Literal["float32", "bfloat16"]
    gamma: float
    n_step: float
    target_rule: Literal["double", "plain", "optimistic"] | Any
    target_period: float
    averaging: float
    action_gap: float
    loss: Literal["huber", "squared"] | Any
    clip_rewards: bool
    normalize_rewards: bool
    reward_scale: float
    reward_noise: float
    relative_noise: float
    optimizer: Literal["adam", "sparse-adam", "rmsprop"] | Any
    learning_rate: float
    input_rate: float
    optimizer_eps: float
    max_grad_norm: float
    batch_size: float
    sampler: Literal["uniform", "prioritized"] | Any
    priority_exponent: float
    importance_exponent: float
    importance_steps: float
    recent_fraction: float
    steps_per_update: float
    learning_starts: float
    buffer_size: float
    head: Any
    actor: Any
    objective: Any
