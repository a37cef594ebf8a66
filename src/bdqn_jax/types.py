"""The records that pass between the parts, and the functions that users may replace.

Axes, here and everywhere: S seeds, T ticks (steps of all environments together),
E environments, B batch, K heads, A actions.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import flax.linen as nn
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bdqn_jax.errors import BdqnError

Key: TypeAlias = PRNGKeyArray
Tree: TypeAlias = Any
"""A pytree of arrays: parameters, a state, or an observation in its space's structure."""


class Batch(NamedTuple):
    """Transitions to learn from. The target is `reward + gamma * discount * value`."""

    obs: Tree
    action: Int[Array, "B"]
    reward: Float[Array, "B"] | Float[Array, "B K"]
    discount: Float[Array, "B"]
    """0 at termination, otherwise gamma^(m-1) for a transition of m steps."""
    next_obs: Tree
    mask: Float[Array, "B K"]
    """Each head's weight for each transition."""


class Metrics(NamedTuple):
    """What an update saw, before it changed the parameters."""

    loss: Float[Array, ""]
    """The sum over heads of each head's masked mean loss."""
    td_error: Float[Array, "B K"]
    """Target minus Q."""
    q_taken: Float[Array, "B K"]
    """Each head's value for the action that was taken."""


class Step(NamedTuple):
    """What a batch of environments did in one tick."""

    obs: Tree
    """The observation that the action led to: the final one, if the episode ended."""
    reward: Float[Array, "E"]
    terminal: Bool[Array, "E"]
    """No value lies beyond this step. A lost life can be terminal without ending the episode."""
    ended: Bool[Array, "E"]
    """The episode is over, by termination or truncation."""
    first_obs: Tree
    """The next episode's first observation; meaningful only where `ended`."""


Mask: TypeAlias = Callable[[Key, tuple[int, int]], Float[Array, "B K"]]
"""(key, shape) -> weights."""
Loss: TypeAlias = Callable[[Float[Array, "..."]], Float[Array, "..."]]
"""Temporal-difference errors -> losses, element by element."""
TargetRule: TypeAlias = Callable[[Float[Array, "K A"], Float[Array, "K A"]], Float[Array, "K"]]
"""(online Q, target Q) at the next state -> the value that each head bootstraps from."""
ActingRule: TypeAlias = Callable[[Key, Float[Array, "K A"], Int[Array, ""]], Int[Array, ""]]
"""(key, Q, the episode's head) -> an action, counted from 0."""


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
