"""K Q-heads as one parameter pytree, on an optional shared torso."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from bdqn_jax import spaces
from bdqn_jax.config import Config
from bdqn_jax.errors import BdqnError
from bdqn_jax.networks.encoding import encode, is_grid
from bdqn_jax.networks.modules import CONVOLUTIONS, MLP, ConvNet, batch_last, product
from bdqn_jax.spaces import Field, Space
from bdqn_jax.types import Key, Parts, Tree


class Heads(NamedTuple):
    """The parameters of all heads. Every leaf has the head axis first."""

    kernel: Tree
    """The built-in heads' first layer, [K, H, I]. They share an input, so it is one product."""
    rest: Tree
    """The head module's variables."""


class Params(NamedTuple):
    """An ensemble's parameters."""

    table: Tree
    """For index observations, the first layer's kernel: [N, H] in a torso, else [N, K, H]."""
    torso: Tree
    heads: Heads


class Ensemble:
    """The network's pure functions: `init` makes parameters and `apply` evaluates them."""

    def __init__(self, space: Space, num_actions: int, config: Config, parts: Parts) -> None:
        self.space, self.num_actions, self.num_heads = space, num_actions, config.num_heads
        self.byte_scale, self.dtype = config.byte_scale, config.compute_dtype
        fields = jax.tree.leaves(space)
        images = [field for field in fields if field.is_image]
        kind = config.torso
        if kind == "auto":
            kind = "nature" if images else "mlp" if config.torso_sizes else "none"

        # A user's module gets one-hot floats. Only ours can take a looked-up row instead.
        user_is_first = parts.torso is not None or (kind == "none" and parts.head is not None)
        self.looks_up = isinstance(space, Field) and space.is_index and not user_is_first

        self.torso: nn.Module | None = parts.torso
        self.images: list[Field] = []
        if parts.torso is not None or kind in CONVOLUTIONS:
            self.images = images or [field for field in fields if is_grid(field)]
        if parts.torso is None and kind == "mlp":
            self.torso = MLP(
                config.torso_sizes,
                dtype=self.dtype,
                premultiplied=self.looks_up,
                layer_norm=config.layer_norm,
            )
        elif parts.torso is None and kind in CONVOLUTIONS:
            if not self.images:
                raise BdqnError(
                    f"The {kind} torso is convolutional, but the observation is no image. "
                    "Choose torso mlp or none, or another preset."
                )
            self.torso = ConvNet(
                CONVOLUTIONS[kind], config.torso_sizes, self.dtype, config.layer_norm
            )
        self.head: nn.Module = parts.head or MLP(
            config.hidden_sizes,
            num_actions,
            config.dueling,
            self.dtype,
            premultiplied=True,
            activation=config.activation,
        )
        self.starts_with_heads = self.torso is None and parts.head is None
        # Each built-in head gets its own slice of the first product. A user's share one input.
        self._input_axis = 1 if parts.head is None else None

    def init(self, key: Key) -> Params:
        """Fresh parameters. Each head is initialised as it would be alone."""
        table_key, torso_key, kernel_key, heads_key = jax.random.split(key, 4)
        table = self._init_table(table_key) if self.looks_up else None
        x = self.inputs(table, spaces.zeros(self.space, 1))
        torso = kernel = None
        if self.torso is not None:
            x, torso = self.torso.init_with_output(torso_key, x)
        if isinstance(self.head, MLP) and not (self.looks_up and self.torso is None):
            init = nn.initializers.lecun_normal(in_axis=-1, out_axis=-2, batch_axis=0)
            x = x.reshape(1, -1)
            shape = (self.num_heads, self.head.widths[0], x.size)
            kernel = init(kernel_key, shape, jnp.float32)
        keys = jax.random.split(heads_key, self.num_heads)
        init_heads = jax.vmap(self.head.init_with_output, (0, self._input_axis))
        q, heads = init_heads(keys, self._first_layer(kernel, x))
        if q.shape[1:] != (1, self.num_actions):
            raise BdqnError(
                f"A head must give one value per action, [batch, {self.num_actions}], "
                f"but for a batch of 1 it gave {list(q.shape[1:])}."
            )
        if extra := ({*heads} | {*(torso or {})}) - {"params"}:
            raise BdqnError(
                f"The network keeps mutable state ({', '.join(sorted(extra))}), which a pure "
                "update cannot carry. Use layers without it, such as LayerNorm for BatchNorm."
            )
        return Params(table, torso, Heads(kernel, heads))

    def apply(self, params: Params, obs: Tree) -> Float[Array, "B K A"]:
        """Every head's values for a batch of observations."""
        return self.values(params, self.inputs(params.table, obs))

    def inputs(self, table: Array | None, obs: Tree) -> Tree:
        """What the first module reads: rows of the table, or the encoded observations."""
        if table is not None:
            return table[self.rows(obs)]
        parts = encode(self.space, obs, images=self.images, byte_scale=self.byte_scale)
        return parts[0] if len(parts) == 1 else parts

    def values(self, params: Params, x: Tree) -> Float[Array, "B K A"]:
        """Every head's values, from `inputs`."""
        if self.torso is not None:
            # K heads each send the torso a gradient: scale their sum to that of one.
            x = optax.scale_gradient(self.torso.apply(params.torso, x), 1 / self.num_heads)
        x = self._first_layer(params.heads.kernel, x)
        return jnp.asarray(
            jax.vmap(self.head.apply, (0, self._input_axis), 1)(params.heads.rest, x)
        )

    def rows(self, obs: Int[Array, "B"]) -> Int[Array, "B"]:
        """Each index observation's row in a table."""
        return jnp.clip(obs - self.space.starts[0], 0, self.space.sizes[0] - 1)

    def _first_layer(self, kernel: Float[Array, "K H I"] | None, x: Tree) -> Tree:
        if kernel is None:
            return x
        merged = kernel.reshape(-1, kernel.shape[-1])
        y = product(merged, batch_last(x.reshape(len(x), -1)), self.dtype)
        return jnp.moveaxis(y.reshape(*kernel.shape[:2], len(x)), -1, 0)

    def _init_table(self, key: Key) -> Array:
        """The kernel of a dense layer on one-hot inputs, for the torso or for each head."""
        first = self.torso or self.head
        assert isinstance(first, MLP)
        heads = () if self.torso else (self.num_heads,)
        init = nn.initializers.lecun_normal(0, -1, batch_axis=(1,) * len(heads))
        return init(key, (self.space.sizes[0], *heads, first.widths[0]), jnp.float32)
