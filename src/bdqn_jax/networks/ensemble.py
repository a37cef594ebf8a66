"""K Q-heads as one parameter pytree, on an optional shared torso."""

import dataclasses
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from bdqn_jax.errors import BdqnError
from bdqn_jax.networks.encoding import Encoder, FieldStatistics
from bdqn_jax.networks.modules import MLP, batch_last, product
from bdqn_jax.spaces import observations
from bdqn_jax.types import Key, Tree


class Heads(NamedTuple):
    """The parameters of all heads. Every leaf has the head axis first."""

    kernel: Any
    """The built-in heads' first layer, [K, H, I]. They share an input, so it is one product."""
    rest: Tree
    """The head module's variables."""


class Params(NamedTuple):
    """An ensemble's parameters."""

    table: Any
    """For index observations, the first layer's kernel: [N, H] in a torso, else [N, K, H]."""
    torso: Tree
    heads: Heads
    cell_values: Any = None
    """What each fine cell adds to every head's values, [rows, A]. No optimiser moves it."""


@dataclasses.dataclass(frozen=True)
class Ensemble:
    """The network's pure functions. The first layer of a `premultiplied` module is made here."""

    encoder: Encoder
    torso: nn.Module | None
    head: nn.Module
    num_heads: int
    num_actions: int
    num_flags: int = 0
    """Inputs that follow those of an observation which holds categories."""

    @property
    def looks_up(self) -> bool:
        """Whether the first layer is a row of a table, in place of a product with a one-hot."""
        first = self.head if self.torso is None else self.torso
        return observations.is_index(self.encoder.space) and _is_premultiplied(first)

    def init(self, key: Key) -> Params:
        """Fresh parameters. Each head is initialised as it would be alone."""
        table_key, torso_key, kernel_key, heads_key = jax.random.split(key, 4)
        params = Params(self._init_table(table_key), None, Heads(None, None))
        x = self.inputs(params, {}, observations.zeros(self.encoder.space, 1))
        torso = kernel = None
        if self.torso is not None:
            x, torso = self.torso.init_with_output(torso_key, x)
        if _is_premultiplied(self.head) and not (self.looks_up and self.torso is None):
            init = nn.initializers.lecun_normal(in_axis=-1, out_axis=-2, batch_axis=0)
            kernel = init(kernel_key, (self.num_heads, self.head.widths[0], x.size), jnp.float32)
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
        return Params(params.table, torso, Heads(kernel, heads))

    def inputs(
        self, params: Params, statistics: FieldStatistics, obs: Tree, flags: Array | None = None
    ) -> Tree:
        """What the first module reads: rows of the table, or the encoded observations."""
        if self.looks_up:
            return params.table[self.rows(obs)]
        return self.encoded(statistics, obs, flags)

    def encoded(self, statistics: FieldStatistics, obs: Tree, flags: Array | None) -> Tree:
        """The encoded observations, and then the flags, which by default are all 0."""
        x = self.encoder(statistics, obs)
        if not self.num_flags:
            return x
        (*images, vector), structure = jax.tree.flatten(x)
        flags = jnp.zeros((len(vector), self.num_flags)) if flags is None else flags
        joined = jnp.concatenate([vector, flags.astype(vector.dtype)], axis=1)
        return jax.tree.unflatten(structure, [*images, joined])

    def values(self, params: Params, x: Tree, key: Key | None = None) -> Float[Array, "B K A"]:
        """Every head's values, from `inputs`. With a key, modules have a "noise" stream."""

        def apply(module: nn.Module, variables: Tree, x: Tree, number: Any) -> Any:
            rngs = None if key is None else {"noise": jax.random.fold_in(key, number)}
            return module.apply(variables, x, rngs=rngs)

        if self.torso is not None:
            # K heads each send the torso a gradient: scale their sum to that of one.
            x = apply(self.torso, params.torso, x, self.num_heads)
            x = optax.scale_gradient(x, 1 / self.num_heads)
        x = self._first_layer(params.heads.kernel, x)
        each_head = jax.vmap(lambda *own: apply(self.head, *own), (0, self._input_axis, 0), 1)
        return each_head(params.heads.rest, x, jnp.arange(self.num_heads))

    def rows(self, obs: Int[Array, "B"]) -> Int[Array, "B"]:
        """Each index observation's row in a table; the nearest, if it is out of range."""
        return jnp.clip(obs - self.encoder.space.starts[0], 0, self.encoder.space.sizes[0] - 1)

    @property
    def _input_axis(self) -> int | None:
        """Each built-in head gets its own slice of the first product. Others share one input."""
        return 1 if _is_premultiplied(self.head) else None

    def _first_layer(self, kernel: Float[Array, "K H I"] | None, x: Tree) -> Tree:
        if kernel is None:
            return x
        merged = kernel.reshape(-1, kernel.shape[-1])
        y = product(merged, batch_last(x.reshape(len(x), -1)), self.head.dtype)
        return jnp.moveaxis(y.reshape(*kernel.shape[:2], len(x)), -1, 0)

    def _init_table(self, key: Key) -> Array | None:
        """The kernel of a dense layer on one-hot inputs, for the torso or for each head."""
        if not self.looks_up:
            return None
        heads = () if self.torso else (self.num_heads,)
        shape = (self.encoder.space.sizes[0], *heads, (self.torso or self.head).widths[0])
        init = nn.initializers.lecun_normal(0, -1, batch_axis=(1,) * len(heads))
        return init(key, shape, jnp.float32)


def _is_premultiplied(module: nn.Module) -> bool:
    return isinstance(module, MLP) and module.premultiplied
