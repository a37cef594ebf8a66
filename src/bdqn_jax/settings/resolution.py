"""The order in which presets, files and flags apply."""

from collections.abc import Sequence

from bdqn_jax.errors import BdqnError, suggestion
from bdqn_jax.settings.definitions import Config
from bdqn_jax.settings.presets import ALGORITHMS, PRESETS, Settings
from bdqn_jax.spaces.observations import Field

FEW_EVALUATIONS = 5
"""The least that make a curve, which a short run gets too."""
_CHEAP_EVALUATIONS = 20_000
"""A preset that evaluates more seldom than this does so because that is dear."""


def merged(layers: Sequence[Settings]) -> Settings:
    """What some parsed layers give, the later ones winning, also among the `env_args`."""
    arguments = {name: value for layer in layers for name, value in layer.get("env_args", ())}
    given = {name: value for layer in layers for name, value in layer.items()}
    return given | {"env_args": tuple(sorted(arguments.items()))}


def expand(layers: Sequence[Settings], advice: Settings) -> Settings:
    """Every setting, from the preset, then the environment's `advice`, then each parsed layer.

    A layer that names another algorithm first undoes the previous one; its other settings follow.
    """
    given = merged(layers)
    name = given.get("preset") or advice.get("preset", "")
    if name and name not in PRESETS:
        known = f" The presets are {', '.join(PRESETS)}."
        raise BdqnError(f"There is no preset {name!r}.{suggestion(name, PRESETS) or known}")
    base = vars(Config()) | PRESETS.get(name, {}) | advice

    def algorithm(name: str) -> Settings:
        needs_priors = name == "optimistic" and not base["prior_scale"]
        return ALGORITHMS[name] | ({"prior_scale": 1.0} if needs_priors else {})

    settings = base | algorithm(base["algorithm"])
    for layer in layers:
        if layer.get("algorithm", settings["algorithm"]) != settings["algorithm"]:
            settings |= {key: base[key] for key in algorithm(settings["algorithm"])}
            settings |= algorithm(layer["algorithm"])
        settings |= layer
    if settings["acting"] == "optimistic" and "prior_scale" not in given:
        settings["prior_scale"] = settings["prior_scale"] or 1.0
    return settings | {"preset": name, "env_args": given["env_args"]}


def resolve(layers: Sequence[Settings], advice: Settings) -> Config:
    """A run's settings, with the lengths that depend on its own filled in."""
    settings = expand(layers, advice)
    total = settings["total_timesteps"]
    lengths = {"epsilon_steps": total // 10, "log_every": total // 100}
    if settings["sampler"] == "prioritized":
        lengths["importance_steps"] = total
    settings |= {name: settings[name] or max(1, value) for name, value in lengths.items()}
    if "eval_every" not in merged(layers) and settings["eval_every"] <= _CHEAP_EVALUATIONS:
        settings["eval_every"] = min(settings["eval_every"], max(total // FEW_EVALUATIONS, 500))
    return Config(**settings)


def by_spaces(fields: list[Field], given: Settings) -> Settings:
    """The preset for an observation's fields, unless one is `given`."""
    if any(field.is_image for field in fields):
        return {"preset": "pixels"}
    if given.get("algorithm", "explorer") == "explorer":
        return {"preset": "explorer-grid" if any(x.is_view for x in fields) else "explorer"}
    few_states = all(field.sizes and not field.is_view for field in fields)
    return {"preset": "discrete" if few_states else "classic"}
