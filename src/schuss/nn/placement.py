"""The `device` and `dtype` arguments, which the constructor of every built-in layer takes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

Constructor = Callable[..., None]


def with_placement(construct: Constructor, move: Callable[..., object]) -> Constructor:
    """`construct`, and then `move(layer, device=, dtype=)`. By position they come last."""
    count = construct.__code__.co_argcount
    is_variadic = construct.__code__.co_flags & inspect.CO_VARARGS

    @functools.wraps(construct)
    def placed(*args: Any, device: Any = None, dtype: Any = None, **options: Any) -> None:
        if not is_variadic and count < len(args) <= count + 2 and isinstance(args[count], str | None):
            device, dtype = (*args[count:], dtype)[:2]
            args = args[:count]
        construct(*args, **options)
        if device is not None or dtype is not None:
            move(args[0], device=device, dtype=dtype)

    return placed
