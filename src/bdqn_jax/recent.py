"""Holds on to the few things that were last asked for, whose programs are dear to compile."""

import functools
from collections.abc import Callable
from typing import Any

import jax

KEPT = 12


class LastUsed:
    """Give it nothing that is built from a user's objects, which may change between calls."""

    def __init__(self) -> None:
        self._slot: Callable[..., list[Any]] = functools.lru_cache(KEPT)(lambda *key: [])

    def get[T](self, key: str, make: Callable[[], T]) -> T:
        """The thing under `key` and JAX's present options, which is made if need be."""
        if not (slot := self._slot(key, repr(jax.config.values))):
            slot.append(make())
        return slot[0]
