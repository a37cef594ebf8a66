"""Settings as users type them, checked and converted."""

import decimal
import math
import operator
import re
from collections.abc import Mapping
from typing import Any

from bdqn_jax.errors import BdqnError, suggestion
from bdqn_jax.settings import aliases, arguments
from bdqn_jax.settings.definitions import SETTINGS, choices

_LIMITS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}


def parse(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Check names and values as users type them, and return them in `Config`'s types."""
    parsed: dict[str, Any] = {}
    for typed, value in settings.items():
        name = typed.replace("-", "_")
        if name not in SETTINGS:
            hint = aliases.pointer(name) or suggestion(name, SETTINGS)
            raise BdqnError(f"There is no setting {typed!r}.{hint}")
        if name in parsed:
            raise BdqnError(f"{name} is given twice, in two spellings. Remove one.")
        try:
            parsed[name] = _convert(name, value)
        except ValueError as expected:
            raise BdqnError(f"{name} must be {expected}; got {value!r}.") from None
    return parsed


def _convert(name: str, value: Any) -> Any:
    """Raises a ValueError whose text says what was expected."""
    kind, limits = SETTINGS[name].type, SETTINGS[name].metadata["limits"]
    if kind in (int, float):
        return number(value, whole=kind is int, **limits)
    if kind == tuple[int, ...]:
        return tuple(number(size, whole=True, **limits) for size in _items(value))
    if kind == tuple[str, ...]:
        return tuple(map(str, _items(value)))
    if kind == arguments.Arguments:
        return arguments.parse(value)
    if kind is bool:
        if str(value).lower() not in ("true", "false"):
            raise ValueError("true or false")
        return str(value).lower() == "true"
    if not isinstance(value, str):
        raise ValueError("text")
    if not choices(name):
        return value
    choice = value.lower().replace("_", "-")
    if choice not in choices(name):
        raise ValueError(f"one of {', '.join(choices(name))}")
    return choice


def number(value: Any, *, whole: bool, **limits: float) -> Any:
    """A finite number within limits, from a number or from text such as 1e6 or 1_000."""
    try:
        exact = decimal.Decimal(str(value))
        finite = math.isfinite(exact)
    except decimal.InvalidOperation, ValueError:
        finite = False
    if not finite or (whole and exact != exact.to_integral_value()):
        raise ValueError("a whole number, such as 1000 or 1e3" if whole else "a finite number")
    result = int(exact) if whole else float(exact)
    for limit, bound in limits.items():
        if not _LIMITS[limit](result, bound):
            raise ValueError(f"{limit.replace('_', ' ')} {bound}")
    return result


def _items(value: Any) -> list[Any]:
    """A list from a sequence, a single value, or text such as "64,64"."""
    parts = value if isinstance(value, list | tuple) else [value]
    return [item for part in parts for item in re.findall(r"[^\s,\[\]()]+", str(part))]
