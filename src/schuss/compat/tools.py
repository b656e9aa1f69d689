"""Tools that change how fast PyTorch runs a function, or in how much memory, and not what it gives."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

from schuss import nn
from schuss.compat.cures import ignored


def _unchanged(function: Any = None, *args: object, **kwargs: object) -> Any:
    """A decorator, with or without parentheses."""
    return function if callable(function) else _unchanged


@contextmanager
def _record_function(name: str) -> Iterator[None]:
    yield


def _checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    """Keeps the intermediate values, where PyTorch computes them again."""
    return function(*args, **kwargs)


def _checkpoint_sequential(functions: Sequence[Any], segments: int, input: Any, **options: object) -> Any:
    for function in functions:
        input = function(input)
    return input


checkpointing = SimpleNamespace(checkpoint=_checkpoint, checkpoint_sequential=_checkpoint_sequential)
dynamo = SimpleNamespace(config=SimpleNamespace(), reset=ignored, disable=_unchanged)
fx = SimpleNamespace(wrap=lambda function: function)
jit = SimpleNamespace(
    **dict.fromkeys(
        (
            "_overload_method",
            "_script_if_tracing",
            "export",
            "ignore",
            "script",
            "script_method",
            "trace",
            "unused",
        ),
        _unchanged,
    ),
    ScriptModule=nn.Module,
    annotate=lambda annotation, value: value,
    is_scripting=lambda: False,
    is_tracing=lambda: False,
)
serialization = SimpleNamespace(add_safe_globals=ignored, safe_globals=lambda allowed: nullcontext())
profiler = SimpleNamespace(record_function=_record_function)
