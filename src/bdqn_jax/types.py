"""The records that pass between the parts.

Axes, here and everywhere: S seeds, T ticks (steps of all environments together),
E environments, B batch, K heads, A actions.
"""

from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

type Key = PRNGKeyArray
type Tree = Any
"""A pytree of arrays: parameters, a state, or an observation in its space's structure."""
type Number = Any
"""A float, or a traced scalar in its place."""


class Visit(NamedTuple):
    """What the explorer notes of a step. F is the number of fine levels of cells."""

    cells: Int[Array, "E F"]
    next_cells: Int[Array, "E F"]
    novelty: Float[Array, "E"]
    off_policy: Any = False
    """Whether returns end before this step, as when it explored against the heads' advice."""


class Transition(NamedTuple):
    """One step of each environment. Observations are single frames."""

    obs: Tree
    action: Int[Array, "E"]
    reward: Float[Array, "E"]
    next_obs: Tree
    """What the action led to: the final observation, if the episode ended."""
    terminated: Bool[Array, "E"]
    truncated: Bool[Array, "E"]
    action_mask: Bool[Array, "E A"] | None = None
    next_action_mask: Bool[Array, "E A"] | None = None
    life_lost: Bool[Array, "E"] | bool = False
    """No value lies beyond this step, although the episode goes on."""
    first: Bool[Array, "E"] | None = None
    """Whether `obs` began an episode. The agent fills this in, for its bonus."""
    visit: Visit | None = None
    """The agent fills this in too, for replay."""
    recalled: Bool[Array, "E 2 R"] | None = None
    """And this, with `recall`: what the networks are told beside `obs` and `next_obs`."""

    @property
    def ended(self) -> Bool[Array, "E"]:
        """Whether the episode is over."""
        return self.terminated | self.truncated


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
    next_action_mask: Bool[Array, "B A"] | None = None
    """The actions that are legal at `next_obs`. No other is bootstrapped from."""
    action_mask: Bool[Array, "B A"] | None = None
    """Those that were legal at `obs`. Objectives and `action_gap` read it."""
    visit: Visit | None = None
    """The cells of `obs` and `next_obs`, which replay keeps so that they need not be found."""
    recalled: Bool[Array, "B 2 R"] | None = None
    """With `recall`, what the networks are told beside `obs` and `next_obs`."""

    def recalled_at(self, when: int) -> Bool[Array, "B R"] | None:
        """At `obs` for 0, and at `next_obs` for 1."""
        return None if self.recalled is None else self.recalled[:, when]


class Metrics(NamedTuple):
    """What an update saw, before it changed the parameters."""

    loss: Float[Array, ""]
    """The objective's value: by default, the sum over heads of each head's masked mean loss."""
    td_error: Float[Array, "B K"]
    """Target minus Q."""
    q_taken: Float[Array, "B K"]
    """Each head's value for the action that was taken."""
    extra: dict[str, Float[Array, ""]]
    """The objective's own metrics."""
