"""An environment's arguments, which must come back from a file exactly as they were given.

TOML and JSON lack some of Python's types, so a table of one key names the type: {tuple = [0, 4]},
{list = [...]}, {none = true} or {dict = [[key, value], ...]}. A plain array is a list, but under
a name that ends in "shape" it is a tuple.
"""

import ast
import tomllib
from collections.abc import Mapping
from typing import Any

Arguments = tuple[tuple[str, Any], ...]
"""Keyword arguments as sorted pairs."""

_TAGS = ("tuple", "list", "none", "dict")
_SCALARS = (str, int, float, bool)


def parse(value: Any) -> Arguments:
    """Arguments from a mapping, from pairs or from NAME=VALUE texts. Raises a ValueError."""
    if isinstance(value, list | tuple):
        value = dict(_assignment(item) if isinstance(item, str) else item for item in value)
    if not isinstance(value, Mapping):
        raise ValueError("a table of names and values")
    exact = {name.replace("-", "_"): _decode(_encode(v, name), name) for name, v in value.items()}
    return tuple(sorted(exact.items()))


def encode(arguments: Arguments) -> dict[str, Any]:
    """The arguments as a table for a file."""
    return {name: _encode(value, name) for name, value in arguments}


def decode(table: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments in a file's table."""
    return {name: _decode(value, name) for name, value in table.items()}


def _encode(value: Any, name: str = "") -> Any:
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        value = value.item()
    if type(value) in _SCALARS:
        return value
    if value is None:
        return {"none": True}
    if type(value) in (list, tuple):
        items = list(map(_encode, value))
        return items if type(value) is _array_type(name) else {type(value).__name__: items}
    if isinstance(value, Mapping):
        if all(type(key) is str for key in value) and not _is_tagged(value):
            return {key: _encode(item, key) for key, item in value.items()}
        return {"dict": [[_encode(key), _encode(item)] for key, item in value.items()]}
    raise ValueError(
        "text, numbers, booleans, None, lists, tuples and dictionaries, which a run can record "
        "(for anything else, pass a function that makes the environment)"
    )


def _decode(value: Any, name: str = "") -> Any:
    if isinstance(value, list):
        return _array_type(name)(map(_decode, value))
    if not isinstance(value, dict):
        return value
    match value if _is_tagged(value) else None:
        case {"none": True}:
            return None
        case {"tuple": list(items)}:
            return tuple(map(_decode, items))
        case {"list": list(items)}:
            return list(map(_decode, items))
        case {"dict": list(pairs)}:
            return {_decode(key): _decode(item) for key, item in pairs}
    return decode(value)


def _array_type(name: str) -> type:
    return tuple if name.endswith("shape") else list


def _is_tagged(table: Mapping[Any, Any]) -> bool:
    return len(table) == 1 and next(iter(table)) in _TAGS


def _assignment(text: str) -> tuple[str, Any]:
    """NAME=VALUE, where VALUE is read as TOML, or else as a Python literal, or else is text."""
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError("NAME=VALUE pairs")
    try:
        return name, _decode(tomllib.loads(f"value = {value}")["value"], name)
    except tomllib.TOMLDecodeError:
        pass
    try:
        literal = value in ("True", "False", "None") or value[:1] in ("(", "[", "{")
        return name, ast.literal_eval(value) if literal else value
    except ValueError, SyntaxError:
        return name, value
