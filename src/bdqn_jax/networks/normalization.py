"""Running statistics that free an observation from its units, its offset and its dtype."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

GAIN = 2.0
"""The deviation of a reading once it is standardised."""
LINEAR_RANGE = 3.0
"""Beyond about this many deviations it grows only as a logarithm."""
WIDE = 48
"""With this many inputs, it pays on the CPU to ask whether any needs that logarithm."""


class Statistics(NamedTuple):
    """What each of F inputs has been so far."""

    samples: Float[Array, ""]
    low: Float[Array, "F"]
    high: Float[Array, "F"]
    mean: Float[Array, "F"]
    deviation: Float[Array, "F"]
    at_ends: Float[Array, "2 F"]
    """How often it has been exactly `low`, and exactly `high`."""

    @classmethod
    def empty(cls, size: int) -> "Statistics":
        """Before anything has been seen."""
        return cls(*(jnp.zeros(shape, jnp.float32) for shape in [(), *[size] * 4, (2, size)]))

    def widened(self, x: Float[Array, "N F"]) -> "Statistics":
        """With some more values counted, and inside the range."""
        low = jnp.minimum(jnp.where(self.samples > 0, self.low, jnp.inf), x.min(axis=0))
        high = jnp.maximum(jnp.where(self.samples > 0, self.high, -jnp.inf), x.max(axis=0))
        return self._replace(samples=self.samples + len(x), low=low, high=high)

    def updated(self, x: Float[Array, "N F"]) -> "Statistics":
        """With some more values in the mean and the deviation too."""
        new = self.widened(x)
        mean = jnp.where(self.samples > 0, self.mean, x[0])
        # In units of the range no square overflows, and a constant has a deviation of exactly 0.
        unit = jnp.where(new.high > new.low, new.high - new.low, 1)
        distance = (x - mean[None]) / unit[None]
        shift = distance.sum(axis=0) / new.samples
        before = self.samples / new.samples * ((self.deviation / unit) ** 2 + shift**2)
        variance = before + jnp.square(distance - shift[None]).sum(axis=0) / new.samples
        ends = jnp.stack([new.low, new.high])
        at_ends = jnp.where(ends == jnp.stack([self.low, self.high]), self.at_ends, 0)
        at_ends += (x[:, None] == ends[None]).sum(axis=0)
        return new._replace(
            mean=mean + shift * unit, deviation=variance**0.5 * unit, at_ends=at_ends
        )

    def within_range(self, x: Float[Array, "N F"]) -> Float[Array, "N F"]:
        """0 at the lowest value so far, and 1 at the highest."""
        return (x - self.low[None]) * _reciprocal(self.high - self.low)[None]

    def standardized(self, x: Float[Array, "N F"]) -> Float[Array, "N F"]:
        """Deviations from the mean; but `within_range`, as far as it sits at its range's ends.

        So a flag is 0 or 1, and one-hots and sparse codes stay sparse.
        """
        between = jnp.maximum(self.samples - self.at_ends.sum(axis=0), 0)
        share = (between / jnp.maximum(self.samples, 1))[None]

        def blended() -> Array:
            z = (x - self.mean[None]) * _reciprocal(LINEAR_RANGE * self.deviation)[None]
            return share * GAIN * LINEAR_RANGE * _arcsinh(z) + (1 - share) * self.within_range(x)

        def unless_all_flags() -> Array:
            return lax.cond(share.any(), blended, lambda: self.within_range(x))

        if x.shape[1] < WIDE:
            return blended()
        return lax.platform_dependent(cpu=unless_all_flags, default=blended)


def _arcsinh(z: Array) -> Array:
    """Twice as fast as XLA's, which also keeps the last digits of values near 0."""
    size = jnp.minimum(jnp.abs(z), 1e19)
    return jnp.sign(z) * jnp.log(size + jnp.sqrt(size * size + 1))


def _reciprocal(scale: Array) -> Array:
    """An input that never varied has taught the network nothing, and is ignored."""
    return jnp.where(scale > 0, 1 / scale, 0)
