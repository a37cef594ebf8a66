"""Shows the settings to `help` and to a notebook's completion, where a function takes them."""

import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from bdqn_jax.settings import definitions
from bdqn_jax.settings.keywords import Keywords


def takes_settings[F: Callable[..., Any]](function: F) -> F:
    """Name each setting in a function's signature, and describe it in its docstring."""
    signature, kind = inspect.signature(function), inspect.Parameter
    own = [x.replace(annotation=x.empty) for x in signature.parameters.values()][:-1]
    added = [kind(name, kind.KEYWORD_ONLY, default=...) for name in Keywords.__annotations__]
    function.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    sections = [inspect.getdoc(function) or ""]
    for topic, names in definitions.groups().items():
        lines = (f"{x}: {definitions.describe(x)}" for x in names if x in Keywords.__annotations__)
        wrapped = (
            textwrap.fill(x, 92, initial_indent="  ", subsequent_indent=" " * 6) for x in lines
        )
        sections.append("\n".join([f"{topic}:", *wrapped]))
    function.__doc__ = "\n\n".join(sections)
    return function
