"""Spares every command the seconds that libraries spend importing what is never used here."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any


@contextlib.contextmanager
def postponed(name: str) -> Iterator[None]:
    """Whatever imports `name` in here gets a stand-in, which imports it when it is first used."""

    def withdraw() -> None:
        if sys.modules.get(name) is stand_in:
            del sys.modules[name]

    class StandIn(ModuleType):
        def __getattr__(self, attribute: str) -> Any:
            withdraw()
            return getattr(importlib.import_module(name), attribute)

    sys.modules.setdefault(name, stand_in := StandIn(name))
    try:
        yield
    finally:
        withdraw()
