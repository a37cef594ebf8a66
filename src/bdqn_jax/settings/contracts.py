"""What a user's functions and components must give, checked as they are traced."""

import difflib
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bdqn_jax.errors import BdqnError
from bdqn_jax.settings import purity
from bdqn_jax.settings.recipe import KINDS, Parts
from bdqn_jax.types import Tree


class Wanted(NamedTuple):
    """One of a function's results."""

    name: str
    shape: tuple[int, ...] | None = None
    """With None it is a pytree of arrays."""
    dtype: Any = jnp.float32
    like: Tree = ...
    """For a state: the one that went in."""


def _state(like: Tree = ...) -> Wanted:
    return Wanted("state", like=like)


_ACTION = Wanted("action", (), jnp.int32)
_RESULTS: dict[str, Callable[..., list[Wanted]]] = {
    "mask": lambda key, shape: [Wanted("weights", shape)],
    "loss": lambda errors: [Wanted("losses", errors.shape)],
    "target_rule": lambda online, target: [Wanted("values", target.shape[:1])],
    "acting": lambda *_: [_ACTION],
    "actor.act": lambda state, *_: [_state(state), _ACTION],
    "actor.head": lambda _: [Wanted("head", (), jnp.int32)],
    "bonus.observe": lambda state, _, step: [_state(state), Wanted("bonus", step.action.shape)],
    "bonus.learn": lambda state, _, batch: [_state(state), Wanted("bonus", batch.action.shape)],
    "objective.loss": lambda state, *_: [_state(state), Wanted("loss", ()), Wanted("metrics")],
    "sampler.sample": lambda *x: [Wanted("ids", x[3:], jnp.int32), Wanted("weights", x[3:])],
}
for _name in ("add", "remove", "update"):
    _RESULTS[f"sampler.{_name}"] = lambda state, *_: [_state(state)]
for _name in ("actor", "bonus", "objective", "sampler"):
    _RESULTS[f"{_name}.init"] = lambda *_: [_state()]


def checked(parts: Parts) -> Any:
    """The same parts, of which each function checks itself."""
    given = dict(vars(parts))
    for name in parts.names:
        methods = [key.partition(".")[2] for key in _RESULTS if key.startswith(f"{name}.")]
        if methods:
            _require_methods(name, given[name], methods)
            own = {m: _checking(f"{name}.{m}", getattr(given[name], m)) for m in methods}
            given[name] = types.SimpleNamespace(**own)
        elif name in _RESULTS:
            given[name] = _checking(name, given[name])
    return types.SimpleNamespace(**given)


def _require_methods(name: str, component: Any, methods: list[str]) -> None:
    """A method under a wrong name would never be called, and the default would be."""
    base = KINDS[name]
    for method in methods:
        wanted = list(inspect.signature(getattr(base, method)).parameters)
        try:
            inspect.signature(getattr(component, method)).bind(*wanted[1:])
        except TypeError:
            raise BdqnError(f"Your {name}.{method} must take ({', '.join(wanted)}).") from None
    inherited = [each for each in methods if getattr(type(component), each) is getattr(base, each)]
    for own in {*dir(type(component))} - {*dir(base)}:
        near = difflib.get_close_matches(own, inherited, cutoff=0.85)
        if near and own[0] != "_" and callable(getattr(component, own)):
            raise BdqnError(f"Your {name} has a method {own}. Did you mean {near[0]}?")


def _checking(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    home = "its state" if "." in name else "a component's state (docs/extending.md)"
    is_pure = False

    def call(*arguments: Any) -> Any:
        nonlocal is_pure
        if not is_pure:
            purity.require(name, function, arguments, f"Keep what changes in {home}.")
            is_pure = True
        result, wanted = function(*arguments), _RESULTS[name](*arguments)
        if len(wanted) == 1:
            return conformed(name, wanted[0], result)
        if not isinstance(result, tuple) or len(result) != len(wanted):
            names = ", ".join(each.name for each in wanted)
            raise BdqnError(f"Your {name} must return ({names}); it gave {_sketch(result)}.")
        return tuple(conformed(name, *pair) for pair in zip(wanted, result, strict=True))

    return call


def conformed(name: str, wanted: Wanted, result: Any) -> Any:
    """A result of the function `name` in the wanted dtype, if it has the right shape and kind."""

    def convert(value: Any, shape: Any, dtype: Any) -> Any:
        array = jnp.asarray(value)
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            return jax.random.key_data(array)
        dtype = dtype or array.dtype
        is_float = [jnp.issubdtype(each, jnp.inexact) for each in (array.dtype, dtype)]
        if is_float == [True, False] or shape not in (None, array.shape):
            raise ValueError
        return array.astype(dtype)

    try:
        if wanted.shape is not None:
            kind = "integers" if wanted.dtype == jnp.int32 else "numbers"
            should = f"{kind} of shape {list(wanted.shape)}"
            return convert(result, wanted.shape, wanted.dtype)
        if wanted.name == "metrics":
            should = "a dictionary of single numbers"
            return {str(k): convert(v, (), jnp.float32) for k, v in dict(result).items()}
        if wanted.like is ...:
            should = "arrays and numbers, in any tuples and dictionaries"
            return jax.tree.map(lambda new: convert(new, None, None), result)
        should = f"{_sketch(wanted.like)} as before (start fractions from a float, such as 0.0)"
        if len({jax.tree.structure(wanted.like), jax.tree.structure(result)}) > 1:
            raise ValueError
        return jax.tree.map(
            lambda old, new: convert(new, old.shape, old.dtype), wanted.like, result
        )
    except TypeError, ValueError:
        raise BdqnError(
            f"The {wanted.name} from your {name} must be {should}; got {_sketch(result)}."
        ) from None


def _sketch(tree: Tree) -> str:
    """A pytree with each array as its dtype and shape."""

    def leaf(x: Any) -> str:
        return f"{x.dtype}{list(x.shape)}" if hasattr(x, "dtype") else repr(x)

    return str(jax.tree.map(leaf, tree)).replace("'", "")
