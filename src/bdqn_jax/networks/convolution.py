"""An unpadded convolution that stays fast on the CPU inside a compiled loop.

XLA's CPU backend has a fast kernel for NHWC convolutions only, and does not rearrange other
layouts into it inside a loop. The gradients that JAX derives use other layouts, and run some
fifteen times slower there. So on the CPU both gradients are spelled out in the fast layout.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

Images = Float[Array, "B H W C"]
Kernel = Float[Array, "h w C O"]


def convolve(x: Images, kernel: Kernel, stride: int) -> Images:
    """Slide `kernel` over `x` in steps of `stride`."""
    return lax.platform_dependent(
        x,
        kernel,
        cpu=functools.partial(_on_cpu, stride=stride),
        default=functools.partial(plain, stride=stride),
    )


def plain(x: Images, kernel: Kernel, stride: int = 1, padding: int = 0) -> Images:
    """XLA's own convolution."""
    return lax.conv_general_dilated(
        x, kernel, (stride,) * 2, [(padding,) * 2] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def _on_cpu(x: Images, kernel: Kernel, stride: int) -> Images:
    """Fold the stride into the channels, which leaves a small kernel and a stride of 1."""
    size = kernel.shape[0]
    padding = -size % stride
    kernel = jnp.pad(kernel, [(0, padding), (0, padding), (0, 0), (0, 0)])
    extra = [padding - (side - size) % stride for side in x.shape[1:3]]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *((0, n, 0) for n in extra), (0, 0, 0)])
    x = _fold(x, stride)
    kernel = jnp.moveaxis(_fold(jnp.moveaxis(kernel, -1, 0), stride), 0, -1)
    if kernel.shape[0] == 1:
        return _matmul(x.reshape(-1, x.shape[-1]), kernel[0, 0]).reshape(*x.shape[:3], -1)
    return _unit_stride(x, kernel)


def _fold(x: Images, block: int) -> Images:
    """Move each `block` x `block` square of pixels into the channels of one."""
    batch, height, width, channels = x.shape
    x = x.reshape(batch, height // block, block, width // block, block * channels)
    return x.swapaxes(2, 3).reshape(batch, height // block, width // block, -1)


@jax.custom_vjp
def _unit_stride(x: Images, kernel: Kernel) -> Images:
    return plain(x, kernel)


def _backward(saved: tuple[Images, Kernel], grad: Images) -> tuple[Images, Kernel]:
    x, kernel = saved
    flipped = kernel[::-1, ::-1].swapaxes(2, 3)
    x_grad = plain(grad, flipped, padding=kernel.shape[0] - 1)
    kernel_grad = plain(x.transpose(3, 1, 2, 0), grad.transpose(1, 2, 0, 3))
    return x_grad, kernel_grad.transpose(1, 2, 0, 3)


_unit_stride.defvjp(lambda x, kernel: (plain(x, kernel), (x, kernel)), _backward)


@jax.custom_vjp
def _matmul(x: Float[Array, "N C"], kernel: Float[Array, "C O"]) -> Float[Array, "N O"]:
    """A product whose kernel gradient sums over a minor axis, as the fast CPU kernel needs."""
    return x @ kernel


def _matmul_backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    x, kernel = saved
    barrier = lax.optimization_barrier  # Or XLA folds the transposes back into the product.
    return grad @ kernel.T, barrier(barrier(grad.T) @ x).T


_matmul.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _matmul_backward)
