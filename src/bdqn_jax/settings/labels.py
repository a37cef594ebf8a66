"""Names for runs, made of the settings in which they differ."""

from collections.abc import Mapping
from typing import Any


def text(value: Any) -> str:
    """A setting's value, as it would be typed."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.12g}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(text, value))}]"
    if isinstance(value, str | int | Mapping | None):
        return str(value)
    return getattr(value, "__name__", type(value).__name__)


def of(settings: Mapping[str, Any], bare: tuple[str, ...] = ("algorithm",)) -> str:
    """Such as "dqn gamma=0.9". The values of `bare` names speak for themselves."""
    return " ".join(text(v) if k in bare else f"{k}={text(v)}" for k, v in settings.items())
