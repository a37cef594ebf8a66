"""A setting that is given takes effect, or is refused. This says when each has none."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import jax

from bdqn_jax.errors import NoEffectError
from bdqn_jax.settings import resolution
from bdqn_jax.settings.definitions import Config
from bdqn_jax.settings.presets import Settings
from bdqn_jax.spaces.observations import Space

Condition = Callable[[Any], Any]
"""Of the settings, where a Python object that the user passed is "own", and of the facts."""

_NEEDS: list[tuple[str, Condition, str]] = [
    ("mask_prob", lambda s: s.mask == "bernoulli", "mask is bernoulli"),
    ("ucb_lambda", lambda s: s.acting == "ucb" and not s.actor, "acting is ucb"),
    ("temperature", lambda s: s.acting == "softmax" and not s.actor, "acting is softmax"),
    ("acting dithering", lambda s: not s.actor, "you leave out your own actor"),
    ("dithering", lambda s: s.epsilon_start or s.epsilon_end, "epsilon is above 0"),
    ("repeat_exponent", lambda s: s.dithering == "ez-greedy", "dithering is ez-greedy"),
    (
        "optimism",
        lambda s: "optimistic" in (s.acting, s.target_rule),
        "acting or target_rule is optimistic",
    ),
    (
        "planned_share novelty_share novelty_gamma count_elements cell_rate",
        lambda s: s.explorer,
        "explorer is on",
    ),
    ("planned_share novelty_share", lambda s: not s.actor, "you leave out your own actor"),
    ("normalize_rewards", lambda s: not s.clip_rewards, "clip_rewards is off"),
    ("standardize_priors", lambda s: s.prior_scale, "prior_scale is above 0"),
    ("reward_noise relative_noise", lambda s: s.num_heads > 1, "num_heads is above 1"),
    ("bonus_scale", lambda s: s.bonus != "none", "there is a bonus"),
    ("bonus_rate", lambda s: s.bonus == "rnd", "bonus is rnd"),
    ("recent_fraction", lambda s: s.sampler == "uniform", "sampler is uniform"),
    (
        "priority_exponent importance_exponent importance_steps",
        lambda s: s.sampler == "prioritized",
        "sampler is prioritized",
    ),
    ("torso_sizes", lambda s: s.torso not in ("none", "own"), "the torso is a built-in one"),
    (
        "layer_norm",
        lambda s: s.torso_sizes and s.torso not in ("none", "own"),
        "a built-in torso has torso_sizes",
    ),
    (
        "recall",
        lambda s: s.has_view and "own" not in (s.torso, s.head),
        "an observation holds a grid of categories, and the network is a built-in one",
    ),
    ("hidden_sizes dueling", lambda s: not s.head, "you leave out your own head"),
    ("activation", lambda s: s.hidden_sizes and not s.head, "built-in heads have hidden_sizes"),
    (
        "noisy_layers compute_dtype",
        lambda s: not s.head or (s.torso_sizes and s.torso not in ("none", "own")),
        "some dense layers are built in",
    ),
    (
        "learning_rate optimizer_eps input_rate",
        lambda s: s.optimizer != "own",
        "you leave out your own optimizer",
    ),
    (
        "byte_scale",
        lambda s: s.has_bytes or s.byte_scale == 255,
        "an observation holds uint8 quantities",
    ),
    (
        "terminal_on_life_loss full_action_space noop_max fire_on_reset",
        lambda s: s.is_atari,
        "the environment is an Atari game of envpool, such as Pong-v5",
    ),
    ("single_copy", lambda s: s.backend == "gymnasium", "the backend is gymnasium"),
    ("seeds_per_call", lambda s: s.parallel != "data", "parallel is other than data"),
]


def facts_of(space: Space) -> Settings:
    """What the settings' effects depend on in an observation."""
    fields = jax.tree.leaves(space)
    return {
        "has_bytes": any(field.dtype == "uint8" and not field.sizes for field in fields),
        "has_view": any(field.is_view for field in fields),
    }


def lacking(name: str, settings: Settings, facts: Settings) -> str:
    """What a setting needs in order to take effect; empty if it has that."""
    own = dict.fromkeys(settings["python_objects"], "own")
    known = SimpleNamespace(**{"actor": None, "head": None} | settings | facts | own)
    unmet = (need for names, holds, need in _NEEDS if name in names.split() and not holds(known))
    return next(unmet, "")


def applying(config: Config) -> Settings:
    """A run's settings, without those that its others leave with no effect."""
    facts = {"is_atari": True, "has_bytes": True, "has_view": True}
    return {k: v for k, v in vars(config).items() if not lacking(k, vars(config), facts)}


def require(layers: Sequence[Settings], advice: Settings, facts: Settings) -> None:
    """Refuse a value that differs from what the run would have had, and that changes nothing.

    `facts` says whether the environment `is_atari`, besides `facts_of` its space. A later layer
    may take a setting's effect away, as `--algorithm dqn` does to a file's `mask_prob`.
    """
    final = resolution.expand(layers, advice)
    for count, layer in enumerate(layers, 1):
        so_far = resolution.expand(layers[:count], advice)
        for name, value in layer.items():
            need = lacking(name, final, facts)
            if not (need and lacking(name, so_far, facts)):
                continue
            others = [{k: v for k, v in each.items() if k != name} for each in layers]
            if all(value != resolution.expand(others[:n], advice)[name] for n in (count, None)):
                raise NoEffectError(
                    f"{name} = {value!r} would have no effect: it applies only if {need}. "
                    "Change that too, or leave it out.",
                    name,
                )
