"""The interface of a pure JAX environment."""

import abc
import dataclasses
from typing import Any, ClassVar

import gymnasium
from jaxtyping import Array, ArrayLike, Int

from bdqn_jax.settings.presets import Settings
from bdqn_jax.types import Key, Tree


class JaxEnv(abc.ABC):
    """One environment as pure functions. The library adds batching and resets.

    Give it gymnasium spaces, as attributes or properties, or in `__init__`.
    """

    observation_space: Any
    action_space: Any

    def layout(self, key: Key) -> Tree:
        """What stays fixed through one seed's run, such as a maze or an action map."""
        return None

    @abc.abstractmethod
    def reset(self, key: Key, layout: Tree) -> tuple[Tree, Tree]:
        """Begin an episode: (state, observation)."""

    @abc.abstractmethod
    def step(
        self, key: Key, state: Tree, action: Int[Array, ""], layout: Tree
    ) -> tuple[Tree, Tree, ArrayLike, ArrayLike, ArrayLike]:
        """Take an action: (state, observation, reward, terminated, truncated)."""

    def action_mask(self, state: Tree, layout: Tree) -> ArrayLike | None:
        """Which actions are legal in a state; None if all always are."""
        return None

    def info(self, state: Tree, layout: Tree) -> dict[str, ArrayLike]:
        """Named numbers for an episode's final state, such as is_success, which are logged."""
        return {}

    def tally(self, state: Tree) -> ArrayLike:
        """A number for an episode's final state, which a run sums for reports. No agent sees it."""
        return 0.0


@dataclasses.dataclass(frozen=True)
class Task(JaxEnv):
    """A built-in environment of some size. Its fields are its `env_args`."""

    SIZES: ClassVar[range] = range(2, 2**15 + 1)
    action_space = gymnasium.spaces.Discrete(2)

    size: int

    @property
    @abc.abstractmethod
    def protocol(self) -> Settings:
        """The lengths and the compute budget under which this task's figures are published."""

    def solved_at(self, returns: Any, evaluations: Any) -> int | None:
        """The episode at which the task's published criterion was met, for reports only.

        `returns` are one seed's training returns, and `evaluations` its evaluations by vote.
        """
        return None
