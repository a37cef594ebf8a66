"""What can go wrong inside a compiled program, which cannot raise. It sets a bit instead."""

import enum

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from bdqn_jax.errors import FaultError


class Fault(enum.IntFlag):
    """In the order in which one causes another."""

    REWARD, OBSERVATION, NO_LEGAL_ACTION, ACTION, LOSS, SAMPLE = 1, 2, 4, 8, 16, 32

    def unless(self, fine: Bool[Array, "..."]) -> Int[Array, ""]:
        """This fault's bit, or 0 if all is `fine`."""
        return jnp.where(fine.all(), 0, jnp.int32(self.value))


_MESSAGES = {
    Fault.REWARD: "The environment gave a NaN or infinite reward {}. Make its rewards finite.",
    Fault.OBSERVATION: "The environment gave a NaN or infinite observation, or a category outside "
    "its space, {}. Give a finite reading in its place, or widen observation_space.",
    Fault.NO_LEGAL_ACTION: "The action mask left no legal action in a running episode {}. "
    "End the episode there, or keep an action such as passing legal.",
    Fault.ACTION: "An action was out of range {}. An acting rule must give 0 to {last}.",
    Fault.LOSS: "The loss diverged to NaN or infinity {}. Lower learning_rate, set max_grad_norm, "
    "or scale the rewards; and if you passed a function or component of your own, check it.",
    Fault.SAMPLE: "The sampler drew an id that holds no transition {}. Observe before you learn, "
    "and draw only ids that `stored.ids` gives, or that were added and not removed.",
}


def describe(bits: int, where: str, num_actions: int) -> str:
    """The message for the first of some faults; empty if there are none."""
    return next((_MESSAGES[x].format(where, last=num_actions - 1) for x in Fault(int(bits))), "")


def raise_first(bits: int, where: str, num_actions: int) -> None:
    """Raise that message, if there is one."""
    if bits:
        raise FaultError(describe(bits, where, num_actions))
