"""All that defines a run: its settings, its spaces, and the Python objects that it was given."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import flax.linen as nn
import optax

from bdqn_jax.core import priors
from bdqn_jax.core.actors import Actor
from bdqn_jax.core.bonuses import Bonus
from bdqn_jax.core.exploration import ActingRule
from bdqn_jax.core.losses import Loss, TargetRule
from bdqn_jax.core.masks import Mask
from bdqn_jax.core.objectives import Objective
from bdqn_jax.errors import BdqnError
from bdqn_jax.replay.samplers import Sampler
from bdqn_jax.settings import effects, resolution
from bdqn_jax.settings.definitions import Config
from bdqn_jax.settings.presets import Settings
from bdqn_jax.spaces import Sizes, Spaces

SMALL_REPLAYS = 2**12, 2**16, 2**20


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What a run stores of itself. It is resolved once, when the run is made."""

    config: Config
    spaces: Spaces
    given: tuple[str, ...] = ()
    """The settings that the user spelled out."""
    origin: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    """What the run started from, and its place in a sweep's grid, as plain data."""
    standardize: priors.Standardize = priors.standardize
    replaces_time_limit: bool = True
    """Whether `max_episode_steps` can lengthen episodes. Only a migration changes these two."""

    @classmethod
    def resolve(
        cls, layers: Sequence[Settings], spaces: Spaces, advice: Settings, is_atari: bool = False
    ) -> "Recipe":
        """The recipe for some parsed layers of settings, each of which must take effect."""
        config = resolution.resolve(layers, advice)
        effects.require(
            layers, advice, {"is_atari": is_atari} | effects.facts_of(spaces.observation)
        )
        return cls(config, spaces, tuple(sorted({name for layer in layers for name in layer})))

    @property
    def sizes(self) -> Sizes:
        """What components are told of the run. Replay holds whole ticks."""
        config, count = self.config, self.config.num_envs
        return Sizes(
            *(self.spaces.observation, count, config.num_heads, self.spaces.actions.count),
            batch_size=config.batch_size,
            capacity=-(-config.buffer_size // count) * count,
        )

    @property
    def replay_room(self) -> int:
        """The steps that training allocates: `buffer_size`, or less that it still cannot fill."""
        config = self.config
        # Each step may bring two frames. The sizes are few, so that runs share their programs.
        needed = 2 * (config.total_timesteps + config.n_step * config.num_envs)
        smaller = () if config.dataset or not self.replaces_time_limit else SMALL_REPLAYS
        return min([config.buffer_size, *(size for size in smaller if size >= needed)])

    def with_settings(self, **changes: Any) -> "Recipe":
        """The same recipe with some settings changed, and no other."""
        return dataclasses.replace(self, config=dataclasses.replace(self.config, **changes))


@dataclasses.dataclass(frozen=True)
class Parts:
    """Python objects that stand in for named settings."""

    torso: nn.Module | None = None
    head: nn.Module | None = None
    optimizer: optax.GradientTransformation | None = None
    mask: Mask | None = None
    loss: Loss | None = None
    target_rule: TargetRule | None = None
    acting: ActingRule | None = None
    actor: Actor | None = None
    bonus: Bonus | None = None
    objective: Objective | None = None
    sampler: Sampler | None = None

    def __post_init__(self) -> None:
        for name in self.names:
            part, kind = getattr(self, name), KINDS.get(name)
            if not (isinstance(part, kind) if kind else callable(part)):
                fitting = [other for other, each in KINDS.items() if isinstance(part, each)]
                hint = f"Pass it as {fitting[0]}=." if fitting else "See docs/extending.md."
                wanted = f"an instance of {kind.__name__}" if kind else "a function"
                raise BdqnError(f"{name}= takes {wanted}; got {part!r}. {hint}")
        if self.actor and self.acting:
            raise BdqnError("An actor takes the place of the acting rule. Pass only one of them.")

    @classmethod
    def split(cls, arguments: dict[str, Any]) -> tuple["Parts", dict[str, Any]]:
        """Separate keyword arguments into Python objects and plain settings."""
        names = {field.name for field in dataclasses.fields(cls)}
        objects = {k: v for k, v in arguments.items() if k in names and not isinstance(v, str)}
        return cls(**objects), {k: v for k, v in arguments.items() if k not in objects}

    @classmethod
    def only(cls, arguments: dict[str, Any]) -> "Parts":
        """Keyword arguments among which no plain setting may be."""
        parts, plain = cls.split(arguments)
        if plain:
            raise BdqnError(
                f"Unexpected argument {next(iter(plain))!r}. A stored run keeps its settings, and "
                "takes only the Python objects that it was built with."
            )
        return parts

    @property
    def names(self) -> tuple[str, ...]:
        """The parts that were given."""
        return tuple(name for name, part in vars(self).items() if part is not None)


KINDS: dict[str, type] = {
    "torso": nn.Module,
    "head": nn.Module,
    "optimizer": optax.GradientTransformation,
    "actor": Actor,
    "bonus": Bonus,
    "objective": Objective,
    "sampler": Sampler,
}


def require_objects(needed: Iterable[str], given: Iterable[str]) -> None:
    """Python objects are not stored, so those that are `needed` must be passed again."""
    if missing := [name for name in needed if name not in given]:
        raise BdqnError(
            f"This run was built with your own {', '.join(missing)}. Open it in Python, "
            f"and pass {', '.join(f'{name}=' for name in missing)} again."
        )
