"""The built-in torsos and heads, as Flax modules over a batch."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bdqn_jax.errors import BdqnError
from bdqn_jax.networks.convolution import convolve

# Channels, kernel size and stride of each layer.
CONVOLUTIONS = {
    "nature": ((32, 8, 4), (64, 4, 2), (64, 3, 1)),
    "small": ((16, 4, 4), (32, 3, 2)),
    "minatar": ((16, 3, 1),),
}


def product(subscripts: str, a: Array, b: Array, dtype: str) -> Array:
    """An einsum whose operands have the compute precision, and whose result is float32."""
    return jnp.einsum(
        subscripts, a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32
    )


class MLP(nn.Module):
    """Dense layers with ReLUs: a torso, or with `num_actions` a head. Kernels are [out, in]."""

    sizes: tuple[int, ...]
    num_actions: int | None = None
    dueling: bool = False
    dtype: str = "float32"
    premultiplied: bool = False
    """The input is already the first layer's product, so that layer has only its bias here."""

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
                x = product("oi,ib->ob", kernel, x, self.dtype)
            x += self.param(f"bias_{depth}", nn.initializers.zeros, (width,), jnp.float32)[:, None]
            if depth < len(self.sizes):
                x = nn.relu(x)
        if self.dueling:
            x = x[:1] + x[1:] - x[1:].mean(axis=0, keepdims=True)
        return x.T


class ConvNet(nn.Module):
    """Convolutions over each image, joined with any other input, then dense layers."""

    layers: tuple[tuple[int, int, int], ...]
    sizes: tuple[int, ...] = ()
    dtype: str = "float32"

    @nn.compact
    def __call__(self, inputs: Array | list[Array]) -> Float[Array, "B F"]:
        parts = [self._features(x) if x.ndim == 4 else x for x in jax.tree.leaves(inputs)]
        return MLP(self.sizes, dtype=self.dtype)(jnp.concatenate(parts, axis=-1))

    def _features(self, x: Float[Array, "B H W C"]) -> Float[Array, "B F"]:
        for layer in self.layers:
            x = nn.relu(Conv(*layer, self.dtype)(x))
        return x.reshape(len(x), -1)


class Conv(nn.Module):
    """A square, unpadded convolution with a bias."""

    features: int
    size: int
    stride: int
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
        y = convolve(x.astype(self.dtype), kernel.astype(self.dtype), self.stride)
        return y.astype(jnp.float32) + bias[None, None, None]
