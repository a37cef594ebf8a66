"""Every setting, defined once: its type, default, unit, limits and help.

The command line, TOML files, Python keywords and the settings page all come from `Config`.
"""

import dataclasses
import typing
from typing import Any, Literal

from bdqn_jax.errors import BdqnError
from bdqn_jax.settings import arguments
from bdqn_jax.settings.arguments import Arguments

STEPS = "environment steps per seed"
MAX_SEED = 2**32 - 1
MAX_SIZE = 2**30
TASK = ("env", "env_args", "max_episode_steps", "sticky_actions", "full_action_space")
"""The settings that make one task another."""


def _setting(default: Any, text: str, unit: str = "", **limits: float) -> Any:
    metadata = {"help": text, "unit": unit, "limits": limits}
    return dataclasses.field(default_factory=lambda: default, metadata=metadata)


def _size(default: Any, text: str, unit: str = "") -> Any:
    return _setting(default, text, unit, at_least=1, at_most=MAX_SIZE)


def _fraction(default: float, text: str) -> Any:
    return _setting(default, text, at_least=0, at_most=1)


@dataclasses.dataclass(frozen=True)
class Config:
    """The resolved settings of a run. `resolve_config` builds one from what users type."""

    # Environment
    env: str = _setting("", "A built-in task, an envpool id or a gymnasium id.")
    backend: Literal["auto", "builtin", "envpool", "gymnasium", "gymnax", "jax"] = _setting(
        "auto", "Where the environment comes from; auto tries builtin, envpool, then gymnasium."
    )
    env_args: Arguments = _setting((), "Arguments for the environment, as NAME=VALUE.")
    num_envs: int = _size(8, "Environments stepped together.", "per seed")
    max_episode_steps: int = _setting(
        0,
        "Truncate episodes here, in place of the usual time limit; 0 keeps that.",
        "steps",
        at_least=0,
    )
    frame_stack: int = _setting(
        1, "Consecutive frames in one observation.", at_least=1, at_most=256
    )
    sticky_actions: float = _fraction(0.0, "Chance that the previous action is repeated.")
    use_action_mask: bool = _setting(
        True, "Keep to the legal actions, if the environment says which."
    )
    single_copy: bool = _setting(
        False, "Never open two copies of the environment. It is set if a second fails to open."
    )
    terminal_on_life_loss: bool = _setting(
        False, "Atari: learn as if a lost life ended the episode. Scores stay whole games."
    )
    full_action_space: bool = _setting(False, "Atari: all 18 actions, not the game's own set.")
    noop_max: int = _size(30, "Atari: most no-op frames at the start of a game.")
    fire_on_reset: bool = _setting(True, "Atari: press FIRE to start a game that has that action.")

    # Run
    preset: str = _setting("", "Named settings to start from; by default the environment chooses.")
    label: str = _setting("", "The run's name in plots and comparisons; by default its algorithm.")
    total_timesteps: int = _setting(200_000, "Length of the run.", STEPS, at_least=1)
    seed: int = _setting(0, "The first seed.", at_least=0, at_most=MAX_SEED)
    num_seeds: int = _size(1, "Independent runs, with consecutive seeds.")
    time_limit: float = _setting(
        0.0, "Save and pause after learning for this long; 0 has no limit.", "seconds", at_least=0
    )
    stop_when_solved: bool = _setting(False, "End each seed of a built-in task once it is solved.")
    parallel: Literal["auto", "seeds", "data", "none"] = _setting(
        "auto", "How to use several devices: seeds side by side, one learner on all, or only one."
    )
    seeds_per_call: int = _setting(
        0, "Seeds vmapped into one compiled call; 0 suits it to the machine.", at_least=0
    )
    checkpoint_every: int = _setting(
        100_000, "Time between checkpoints; 0 writes one only at the time_limit.", STEPS, at_least=0
    )
    log_every: int = _setting(
        0, "Time between records of the heads' values; 0 makes 100 records.", STEPS, at_least=0
    )
    python_objects: tuple[str, ...] = _setting(
        (), "Recorded: the arguments that were Python objects, and must be passed again."
    )

    # Warm starts
    init_from: str = _setting(
        "", "A run directory or a policy file, whose weights and agent's settings to start from."
    )
    dataset: str = _setting("", "Logged transitions to fill replay: an .npz file, or minari:ID.")
    offline: bool = _setting(
        False, "Learn from the dataset alone. Steps then only count time, and none is taken."
    )
    conservatism: float = _setting(
        0.0, "Weight of a loss that lowers the values of actions that replay lacks.", at_least=0
    )

    # Evaluation
    eval_every: int = _setting(
        10_000, "Time between evaluations, probes and stop checks; 0 has none.", STEPS, at_least=0
    )
    eval_episodes: int = _setting(
        10, "Episodes in each evaluation during training.", at_least=0, at_most=MAX_SIZE
    )
    eval_per_head: bool = _setting(False, "Evaluate each head as well as the vote.")
    eval_acting: bool = _setting(False, "Evaluate the rule that acts in training, too.")
    eval_epsilon: float = _fraction(0.0, "Chance of a random action in evaluation.")
    eval_max_steps: int = _size(10_000, "Cut an evaluation episode here.", "steps")

    # Exploration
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
    ] = _setting(
        "explorer",
        "A named choice of heads, mask, priors, rules and epsilon. A preset may choose another.",
    )
    explorer: bool = _setting(
        False, "Count cells of observations, learn their values, and explore by the counts."
    )
    planned_share: float = _fraction(
        0.8, "The most episodes that follow the planner to seldom tried actions."
    )
    novelty_share: float = _fraction(0.5, "The most of the other episodes that seek novelty.")
    novelty_gamma: float = _fraction(0.95, "Discount per step in the value of novelty.")
    count_elements: bool = _setting(
        True, "Weigh novelty by how rare a frame's single categories or pixels are."
    )
    cell_rate: float = _fraction(0.8, "The step size of the values that cells add to the heads'.")
    num_heads: int = _size(10, "Q-heads in the ensemble (K).")
    mask: Literal["bernoulli", "double-or-nothing", "ones", "poisson", "exponential"] = _setting(
        "bernoulli", "Distribution of each head's weight for a transition."
    )
    mask_prob: float = _setting(0.5, "Chance of a 1 in the bernoulli mask.", above=0, at_most=1)
    prior_scale: float = _setting(
        0.0, "Weight of each head's fixed random prior network.", at_least=0
    )
    standardize_priors: bool = _setting(
        False, "Give the priors mean 0 and deviation prior_scale across heads, for every input."
    )
    acting: Literal[
        "bootstrapped", "thompson", "vote", "ucb", "optimistic", "proportional", "softmax", "greedy"
    ] = _setting("bootstrapped", "How the heads' values become an action in training.")
    ucb_lambda: float = _setting(1.0, "Weight of the heads' standard deviation in ucb acting.")
    optimism: float = _setting(
        1.0, "What the optimistic rules hope that a doubted action is worth."
    )
    repeat_penalty: float = _setting(
        0.0,
        "An action loses this part of the best value each time an episode takes it at one "
        "observation. Above 0, a policy needs its episode's memory.",
        at_least=0,
    )
    temperature: float = _setting(0.1, "Temperature of softmax acting.", above=0)
    epsilon_start: float = _fraction(0.0, "Chance of a random action at the start.")
    epsilon_end: float = _fraction(0.0, "Chance of a random action after epsilon_steps.")
    epsilon_steps: int = _setting(
        0, "Length of epsilon's linear fall; 0 is a tenth of the run.", STEPS, at_least=0
    )
    dithering: Literal["epsilon-greedy", "ez-greedy"] = _setting(
        "epsilon-greedy", "Whether a random action is taken once, or repeated for a random time."
    )
    repeat_exponent: float = _setting(
        2.0, "In ez-greedy, n repeats have a chance in proportion to 1 / n^this.", above=0
    )
    bonus: Literal["none", "rnd"] = _setting(
        "none", "A reward for novelty, for learning alone: random network distillation."
    )
    bonus_scale: float = _setting(1.0, "Weight of the bonus beside the scaled reward.", at_least=0)
    bonus_rate: float = _setting(1e-4, "Adam's step size for the predictor of rnd.", above=0)

    # Network
    torso: Literal["auto", "none", "mlp", "nature", "small", "minatar"] = _setting(
        "auto", "Layers shared by the heads; auto is nature for images, else mlp or none."
    )
    torso_sizes: tuple[int, ...] = _size((), "Widths of the torso's dense layers.")
    layer_norm: bool = _setting(False, "Normalise the torso's last dense layer, before its ReLU.")
    recall: bool = _setting(
        False,
        "Tell the networks what the episode has seen and done, beside a grid of categories. "
        "A policy then needs its episode's memory.",
    )
    hidden_sizes: tuple[int, ...] = _size((64, 64), "Hidden layer widths of each head.")
    activation: Literal["relu", "elu", "tanh"] = _setting("relu", "Of the heads' hidden layers.")
    dueling: bool = _setting(False, "Each head predicts a state value and advantages.")
    noisy_layers: bool = _setting(False, "Give dense layers learned noise, as in NoisyNets.")
    normalize_observations: bool = _setting(
        True, "Free observations from their units, by statistics of those seen so far."
    )
    byte_scale: float = _setting(
        0.0, "Divide uint8 observations by this, and do not normalise them; 0 does not.", at_least=0
    )
    compute_dtype: Literal["float32", "bfloat16"] = _setting(
        "float32", "Precision of the layers' products. Parameters and losses stay float32."
    )

    # Learning
    gamma: float = _fraction(0.99, "Discount per step.")
    n_step: int = _setting(1, "Rewards summed before bootstrapping.", at_least=1, at_most=1024)
    target_rule: Literal["double", "plain", "optimistic"] = _setting(
        "double",
        "What values the next state: double or plain Q-learning, or one hope for all heads.",
    )
    target_period: int = _size(100, "Time between target copies.", "gradient updates")
    averaging: float = _fraction(
        0.0, "The policy averages the parameters over about this part of the updates so far."
    )
    action_gap: float = _setting(
        0.0,
        "Advantage learning: a target loses this part of how far its action is below the best.",
        at_least=0,
        below=1,
    )
    loss: Literal["huber", "squared"] = _setting("huber", "Loss on the temporal-difference error.")
    clip_rewards: bool = _setting(False, "Learn from rewards clipped to [-1, 1]. Scores stay raw.")
    normalize_rewards: bool = _setting(
        False, "Free rewards from their unit, by the largest discounted sum seen so far."
    )
    reward_scale: float = _setting(
        1.0, "Learn from rewards times this, which scales Q-values too. Scores stay raw.", above=0
    )
    reward_noise: float = _setting(
        0.0, "Give each head its own copy of each reward, with this deviation.", at_least=0
    )
    relative_noise: float = _setting(
        0.0, "Add this part of the reward's size to the deviation of reward_noise.", at_least=0
    )
    optimizer: Literal["adam", "sparse-adam", "rmsprop"] = _setting(
        "adam",
        "Adam; Adam that moves an index's row only when it is read; or DQN's centred RMSProp.",
    )
    learning_rate: float = _setting(1e-3, "The optimiser's step size.", above=0)
    input_rate: float = _setting(
        0.0,
        "Step the first layer at this rate divided by each input's use in the batch; "
        "0 leaves it to the optimiser.",
        at_least=0,
    )
    optimizer_eps: float = _setting(1e-8, "The constant in the optimiser's denominator.", above=0)
    max_grad_norm: float = _setting(0.0, "Clip the gradient's norm; 0 does not.", at_least=0)
    batch_size: int = _size(64, "Transitions in each update.")
    sampler: Literal["uniform", "prioritized"] = _setting(
        "uniform", "How transitions are drawn from replay."
    )
    priority_exponent: float = _setting(
        0.6, "Prioritized: chances are in proportion to errors to this power (alpha).", at_least=0
    )
    importance_exponent: float = _fraction(
        0.4, "Prioritized: the exponent of the importance weights at the start (beta)."
    )
    importance_steps: int = _setting(
        0, "Prioritized: length of beta's rise to 1; 0 is the whole run.", STEPS, at_least=0
    )
    recent_fraction: float = _fraction(0.0, "Part of each batch that favours recent transitions.")
    steps_per_update: float = _setting(
        4.0,
        "Replay ratio; below 1 means several updates a step.",
        "environment steps per update",
        at_least=1e-4,
    )
    learning_starts: int = _setting(1_000, "Time before the first update.", STEPS, at_least=0)
    buffer_size: int = _size(100_000, "Capacity of replay.", STEPS)

    def __post_init__(self) -> None:
        """Refuse settings that are each valid, but not together."""
        if self.seed + self.num_seeds - 1 > MAX_SEED:
            raise BdqnError(f"The last seed would exceed {MAX_SEED}. Lower seed or num_seeds.")
        least = self.num_envs * self.n_step
        if self.buffer_size < least:
            raise BdqnError(
                f"buffer_size ({self.buffer_size}) cannot hold n_step steps of each environment. "
                f"Raise it to at least {least}, or lower num_envs or n_step."
            )
        if "optimistic" in (self.acting, self.target_rule) and not self.prior_scale:
            raise BdqnError("The optimistic rules measure doubt against priors. Set prior_scale.")
        if self.standardize_priors and self.prior_scale and self.num_heads < 2:
            raise BdqnError("One head's prior has no spread. Turn standardize_priors off.")
        if self.single_copy and self.num_envs * self.num_seeds > 1:
            raise BdqnError(
                "Only one copy of this environment can be open (single_copy). "
                "Set num_envs and num_seeds to 1."
            )
        if self.offline and not self.dataset:
            raise BdqnError("Offline training has nothing to learn from. Give a dataset.")
        hopes = self.explorer or "optimistic" in (self.acting, self.target_rule)
        if self.offline and (hopes or self.bonus != "none" or "bonus" in self.python_objects):
            raise BdqnError(
                "Offline, nothing can correct a bonus, optimism or the explorer. Leave them out, "
                "or choose the algorithm bootstrapped or double-dqn."
            )
        if self.torso == "mlp" and not self.torso_sizes:
            raise BdqnError("The mlp torso has no layers. Set torso_sizes, or use torso none.")

    @property
    def seeds(self) -> range:
        """The seeds that the run covers."""
        return range(self.seed, self.seed + self.num_seeds)

    def as_dict(self) -> dict[str, Any]:
        """The settings as plain data, ready for TOML or JSON."""
        plain = {k: list(v) if isinstance(v, tuple) else v for k, v in vars(self).items()}
        return plain | {"env_args": arguments.encode(self.env_args)}


SETTINGS = {field.name: field for field in dataclasses.fields(Config)}
_FIRST_OF_GROUP = {
    "env": "Environment",
    "preset": "Run",
    "init_from": "Warm starts",
    "eval_every": "Evaluation",
    "algorithm": "Exploration",
    "torso": "Network",
    "gamma": "Learning",
}


def groups() -> dict[str, list[str]]:
    """The settings' names, by topic."""
    grouped: dict[str, list[str]] = {}
    for name in SETTINGS:
        if name in _FIRST_OF_GROUP:
            current = grouped.setdefault(_FIRST_OF_GROUP[name], [])
        current.append(name)
    return grouped


def choices(name: str) -> tuple[str, ...]:
    """The values that a setting accepts, if it is a choice among names."""
    kind = SETTINGS[name].type
    return typing.get_args(kind) if typing.get_origin(kind) is Literal else ()


def describe(name: str) -> str:
    """A setting's help, with its unit and its choices."""
    metadata = SETTINGS[name].metadata
    unit = f" Unit: {metadata['unit']}." if metadata["unit"] else ""
    options = f" One of: {', '.join(choices(name))}." if choices(name) else ""
    return f"{metadata['help']}{unit}{options}"
