"""The rows of a large table that updates have read. No optimiser has moved the others."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

LARGE = 2**20
"""A table with more values than this keeps a list of its rows in use."""
AT_ONCE = 16


class RowsRead(NamedTuple):
    """The first `size` of `order` are the rows, as they were first read."""

    order: Int[Array, "N"]
    size: Int[Array, ""]
    is_listed: Bool[Array, "N"]

    @classmethod
    def empty(cls, table: Array) -> "RowsRead | None":
        """Before any update. A small table needs none."""
        order, is_listed = (jnp.zeros(len(table), kind) for kind in (jnp.int32, bool))
        return cls(order, jnp.int32(0), is_listed) if table.size > LARGE else None

    def including(self, rows: Int[Array, "B"]) -> "RowsRead":
        """With any of a batch's rows that are new."""
        is_repeat = jnp.tril(rows[:, None] == rows[None], -1).any(axis=1)
        is_new = ~(self.is_listed[rows] | is_repeat)
        places = jnp.where(is_new, self.size + is_new.cumsum() - 1, len(self.order))
        return RowsRead(
            self.order.at[places].set(rows, mode="drop"),
            self.size + is_new.sum(),
            # Writing only what is new puts the write after the read, so that XLA copies nothing.
            self.is_listed.at[jnp.where(is_new, rows, len(self.order))].set(True, mode="drop"),
        )


def changed(read: RowsRead | None, function: Callable[..., Array], *tables: Array) -> Array:
    """`function(*tables)`, if it works row by row and leaves the first's unread rows as they are.

    On the CPU it then costs only the rows that were read. An accelerator makes one quick pass.
    """
    if read is None:
        return function(*tables)

    def some(number: Array, table: Array) -> Array:
        places = number * AT_ONCE + jnp.arange(AT_ONCE)
        rows = jnp.where(places < read.size, read.order[places], len(table))
        new = function(*(each.at[rows].get(mode="clip") for each in (table, *tables[1:])))
        return table.at[rows].set(new, mode="drop")

    return lax.platform_dependent(
        cpu=lambda: lax.fori_loop(0, -(-read.size // AT_ONCE), some, tables[0]),
        default=lambda: function(*tables),
    )
