"""The built-in torsos and heads, as Flax modules over a batch."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from bdqn_jax.errors import BdqnError
from bdqn_jax.networks.convolution import convolve


class Layer(NamedTuple):
    """The shape of a convolution."""

    features: int
    size: int
    stride: int
    centred: bool = False
    """Each filter sums to zero, so that it sees objects and not a flat background."""


CONVOLUTIONS = {
    "nature": (Layer(32, 8, 4), Layer(64, 4, 2), Layer(64, 3, 1)),
    "small": (Layer(16, 4, 4, centred=True), Layer(32, 3, 3)),
    "minatar": (Layer(16, 3, 1),),
}
CONTRAST = 4.0
"""The gain of centred filters: an object differs from its background by a fraction of white."""


def product(kernel: Float[Array, "O I"], x: Float[Array, "I B"], dtype: str) -> Float[Array, "O B"]:
    """A matrix product whose operands have the compute precision, and whose result is float32."""
    return jnp.matmul(kernel.astype(dtype), x.astype(dtype), preferred_element_type=jnp.float32)


def batch_last(x: Float[Array, "B I"]) -> Float[Array, "I B"]:
    """A transpose. On the CPU it is really made: folded into a product, it slows that down."""
    return lax.platform_dependent(x.T, cpu=lax.optimization_barrier, default=lambda x: x)


class MLP(nn.Module):
    """Dense layers: a torso, or with `num_actions` a head. Kernels are [out, in]."""

    sizes: tuple[int, ...]
    num_actions: int | None = None
    dueling: bool = False
    dtype: str = "float32"
    premultiplied: bool = False
    """The input is already the first layer's product, so that layer has only its bias here."""
    layer_norm: bool = False
    activation: str = "relu"

    @property
    def widths(self) -> tuple[int, ...]:
        """The width of every layer, the output's included."""
        outputs = () if self.num_actions is None else (self.num_actions + self.dueling,)
        return self.sizes + outputs

    @nn.compact
    def __call__(self, inputs: Float[Array, "B I"]) -> Float[Array, "B O"]:
        x = inputs.T  # With the batch last, even a layer of two units fills the vector lanes.
        for depth, width in enumerate(self.widths):
            if depth or not self.premultiplied:
                init = nn.initializers.lecun_normal(in_axis=-1, out_axis=-2)
                kernel = self.param(f"kernel_{depth}", init, (width, len(x)), jnp.float32)
                x = product(kernel, x, self.dtype)
            x += self.param(f"bias_{depth}", nn.initializers.zeros, (width,), jnp.float32)[:, None]
            if self.layer_norm and depth == len(self.sizes) - 1:
                x = jax.nn.standardize(x, axis=0)
            if depth < len(self.sizes):
                x = getattr(nn, self.activation)(x)
        if self.dueling:
            x = x[:1] + x[1:] - x[1:].mean(axis=0, keepdims=True)
        return x.T


class ConvNet(nn.Module):
    """Convolutions over each image, joined with any other input, then dense layers."""

    layers: tuple[Layer, ...]
    sizes: tuple[int, ...] = ()
    dtype: str = "float32"
    layer_norm: bool = False

    @nn.compact
    def __call__(self, inputs: Array | list[Array]) -> Float[Array, "B F"]:
        parts = [self._features(x) if x.ndim == 4 else x for x in jax.tree.leaves(inputs)]
        dense = MLP(self.sizes, dtype=self.dtype, layer_norm=self.layer_norm)
        return dense(jnp.concatenate(parts, axis=-1))

    def _features(self, x: Float[Array, "B H W C"]) -> Float[Array, "B F"]:
        for layer in self.layers:
            x = nn.relu(Conv(*layer, self.dtype)(x))
        return x.reshape(len(x), -1)


class Conv(nn.Module):
    """A square, unpadded convolution with a bias."""

    features: int
    size: int
    stride: int
    centred: bool = False
    dtype: str = "float32"

    @nn.compact
    def __call__(self, x: Float[Array, "B H W C"]) -> Float[Array, "B h w O"]:
        if min(x.shape[1:3]) < self.size:
            raise BdqnError(
                "The observation is too small for this convolutional torso. "
                "Choose torso small, minatar, mlp or none."
            )
        shape = (self.size, self.size, x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
        if self.centred:
            kernel = CONTRAST * (kernel - kernel.mean(axis=(0, 1, 2), keepdims=True))
        y = convolve(x.astype(self.dtype), kernel.astype(self.dtype), self.stride)
        return y.astype(jnp.float32) + bias[None, None, None]
