"""What a batch of environments gives, whether it is compiled or runs on the host."""

from typing import Any, NamedTuple

from bdqn_jax.types import Transition, Tree

MASK_KEY = "action_mask"


class Observation(NamedTuple):
    """A frame, and if the environment has a mask, which actions are legal there."""

    obs: Tree
    legal: Any = None


class Step(NamedTuple):
    """One tick. Every step is a real one: a reset is part of the step that ends an episode."""

    result: Observation
    """What the action led to: the final observation, if the episode ended."""
    reward: Any
    terminal: Any
    """No value lies beyond this step. A lost life can be terminal without ending the episode."""
    ended: Any
    present: Observation
    """What to act on next: `result`, or a new episode's first observation."""
    info: Any = None
    """The numbers that the environment reports, by name. They count where an episode ended."""

    def transition(self, before: Observation, action: Any) -> Transition:
        """This step as an agent observes it."""
        return Transition(
            *(before.obs, action, self.reward, self.result.obs),
            terminated=self.ended & self.terminal,
            truncated=self.ended & ~self.terminal,
            action_mask=before.legal,
            next_action_mask=self.result.legal,
            life_lost=self.terminal & ~self.ended,
        )
