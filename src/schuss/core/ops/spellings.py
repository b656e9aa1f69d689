"""PyTorch's other ways to spell a call. Operations are written with one, and given the rest on export."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

from schuss.core import dtypes
from schuss.core.creation import zeros

# Other names of functions. Those of methods and their in-place forms follow.
SYNONYMS = {
    "absolute": "abs", "arccos": "acos", "arccosh": "acosh", "arcsin": "asin", "arcsinh": "asinh",
    "arctan": "atan", "arctan2": "atan2", "arctanh": "atanh", "asarray": "as_tensor", "clip": "clamp",
    "concat": "cat", "concatenate": "cat", "divide": "div", "fix": "trunc", "ger": "outer", "greater": "gt",
    "greater_equal": "ge", "less": "lt", "less_equal": "le", "moveaxis": "movedim", "multiply": "mul",
    "negative": "neg", "not_equal": "ne", "row_stack": "vstack", "sgn": "sign", "split_with_sizes": "split",
    "subtract": "sub", "swapaxes": "transpose", "swapdims": "transpose", "trapz": "trapezoid",
    "true_divide": "div", "vdot": "dot",
}  # fmt: skip

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "axis0": "dim0", "axis1": "dim1"}
# These fill the next free places among the positional arguments, in this order.
_OPERANDS = (
    *("input", "tensor", "tensor1", "tensor2", "other", "mat2", "vec2", "src", "value", "probs"),
    *("size", "shape", "dims", "repeats", "split_size", "split_sizes", "indices", "sections"),
)
# PyTorch's older `x.add_(alpha, y)`: the keyword that comes first, and the number of operands after it.
_FACTOR_FIRST = {"add": ("alpha", 1), "sub": ("alpha", 1), "addcmul": ("value", 2), "addcdiv": ("value", 2)}
_HINTS = frozenset({"memory_format", "non_blocking", "pin_memory"})  # which change no result
_FOREIGN = _HINTS.union(_NUMPY_KEYWORDS, _OPERANDS, ["layout", "out"])


def spelled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which also takes `axis=`, `keepdims=`, `input=`, `other=`, `out=` and their like."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return function(*args)
        if _FOREIGN.isdisjoint(kwargs):
            return function(*args, **kwargs)
        return _call_respelled(function, args, kwargs)

    return call


def _with_factor_first(function: Callable[..., Any], keyword: str, operands: int) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) == operands + 2:
            return function(args[0], *args[2:], **{keyword: args[1]}, **kwargs)
        return function(*args, **kwargs)

    return call


def with_spellings(members: Mapping[str, Any], module: str, prefix: str = "") -> dict[str, Any]:
    """The public functions among `members`, with every spelling, and the synonyms of their names."""
    found = {}
    for name, member in members.items():
        if isinstance(member, FunctionType) and not name.startswith("_"):
            older = _FACTOR_FIRST.get(name.removesuffix("_"))
            found[name] = call = spelled(_with_factor_first(member, *older) if older else member)
            call.__module__, call.__qualname__ = module, prefix + name  # where pickle looks for it
    pairs = [(other + end, name + end) for other, name in SYNONYMS.items() for end in ("", "_")]
    return found | {other: found[name] for other, name in pairs if name in found}


def publish(namespace: dict[str, Any]) -> list[str]:
    """Give the functions of a public module every spelling. The result is their names."""
    functions = with_spellings(namespace, namespace["__name__"])
    namespace.update(functions)
    return list(functions)


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[list[str], set[str]]:
    """The names of those that can be passed by position, and of those that can be by keyword."""
    own = inspect.signature(function).parameters.values()
    positional = [each.name for each in own if each.kind is each.POSITIONAL_OR_KEYWORD]
    return positional, {*positional, *(each.name for each in own if each.kind is each.KEYWORD_ONLY)}


def _call_respelled(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    positional, own = _parameters(function)
    foreign = {name: kwargs.pop(name) for name in _FOREIGN.intersection(kwargs) - own}
    for name, usual in _NUMPY_KEYWORDS.items():
        if name in foreign:
            kwargs[name if usual in kwargs else usual] = foreign[name]
    for name in _OPERANDS:
        if name in foreign:
            while len(args) < len(positional) and positional[len(args)] in kwargs:
                args += (kwargs.pop(positional[len(args)]),)
            args += (foreign[name],)
    if (layout := foreign.get("layout")) is not None and not str(layout).endswith("strided"):
        raise NotImplementedError(f"`{function.__name__}` makes dense tensors, not ones of layout {layout}.")
    if (out := foreign.get("out")) is None:
        return function(*args, **kwargs)
    if "dtype" in own and "dtype" not in positional[: len(args)]:
        kwargs.setdefault("dtype", out.dtype)
    return _stored(function(*args, **kwargs), out)


def _stored(result: Any, out: Any) -> Any:
    if isinstance(result, tuple):
        return getattr(result, "_make", tuple)([_stored(*pair) for pair in zip(result, out, strict=True)])
    if dtypes.category(result.dtype) > dtypes.category(out.dtype):
        raise TypeError(f"A result of type {result.dtype} cannot be stored in an `out` of type {out.dtype}.")
    if out.shape != result.shape:
        if out.numel():
            raise ValueError(f"A result of shape {result.shape} does not fit an `out` of shape {out.shape}.")
        out.data = zeros(result.shape, dtype=out.dtype, device=out.device)
    return out.copy_(result)
