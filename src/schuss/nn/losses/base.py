"""What losses share: matching the target's shape, reducing, and telling built-in losses from a user's."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, ClassVar, TypeVar, cast

from schuss import core
from schuss.core import Tensor
from schuss.core.distributed import batch_shard
from schuss.core.jit.warmup import accelerated
from schuss.nn import options
from schuss.nn.module import Module

LossFunction = Callable[..., Tensor]
F = TypeVar("F", bound=Callable[..., Any])

_REDUCTIONS = ("mean", "sum", "none")
_BUILT_IN: list[LossFunction] = []
_empty_is_zero = ContextVar("empty_is_zero", default=False)


def _modernized(keywords: dict[str, Any]) -> dict[str, Any]:
    """With the `reduction` that PyTorch's older `size_average` and `reduce` stand for."""
    rest = dict(keywords)
    average, reduce = rest.pop("size_average", None), rest.pop("reduce", None)
    for name, flag in (("size_average", average), ("reduce", reduce)):
        options.require(flag in (None, False, True), "A loss", name, "True, False or None", flag)
    if average is not None or reduce is not None:
        rest["reduction"] = "none" if reduce == 0 else "sum" if average == 0 else "mean"
    return rest


def takes_legacy_reduction(function: F) -> F:
    """Adds `size_average` and `reduce`. They come before the keyword-only options, which so get positions."""
    code = inspect.unwrap(function).__code__
    count = code.co_argcount
    later = list(code.co_varnames[count : count + code.co_kwonlyargcount])
    between = [later.pop(0)] if later[:1] in (["ignore_index"], ["eps"]) else []
    names = ["size_average", *between, "reduce", *later] if later[:1] == ["reduction"] else []

    @wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        if count < len(args) <= count + len(names):
            return call(*args[:count], **dict(zip(names, args[count:], strict=False)), **keywords)
        return function(*args, **_modernized(keywords))

    return cast(F, call)


def loss_function(function: F) -> F:
    """Marks a function of `(input, target, *, reduction)` whose terms `per_row` may ask for."""
    function = takes_legacy_reduction(accelerated(function))
    _BUILT_IN.append(function)
    return function


def floats(input: Tensor) -> Tensor:
    input = core.as_tensor(input)
    return input if input.dtype.kind == "f" else input.float()


def matched(input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Both with the shape and float type of `input`. Broadcasting would compare each row with all."""
    input = floats(input)
    target = core.as_tensor(target, input.dtype)
    if target.shape == input.shape:
        return input, target
    if (*target.shape, 1) != input.shape and target.shape != (*input.shape, 1):
        raise ValueError(
            f"The output has shape {input.shape} and the target {target.shape}. "
            "A loss compares them element by element, so they may differ only by a last axis of length 1."
        )
    return input, target.reshape(input.shape)


def reduced(terms: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    """If the terms have been multiplied by `weights`, their mean is over the weights' sum."""
    if options.choice("A loss", "reduction", reduction, _REDUCTIONS) == "none":
        return terms
    if reduction == "sum":
        return terms.sum()
    if weights is None:
        return terms.mean()
    total = weights.sum()
    if (shard := batch_shard.current()) is not None:  # what these rows would weigh at the whole batch's mean
        total = shard.mean(total / shard.rows)[0] * shard.rows
    mean = terms.sum() / core.where(total == 0, 1, total)
    return mean if _empty_is_zero.get() else core.where(total == 0, core.nan, mean)  # and a gradient of 0


@contextmanager
def empty_as_zero() -> Iterator[None]:
    """Within the block, the mean over no counted label is 0. `fit` would take a NaN for divergence."""
    token = _empty_is_zero.set(True)
    try:
        yield
    finally:
        _empty_is_zero.reset(token)


class Loss(Module):
    """Calls `function` with the options that it was given, which are also its attributes."""

    function: ClassVar[LossFunction]
    _reductions: ClassVar[tuple[str, ...]] = _REDUCTIONS

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("schuss.nn."):
            cls.__init__ = takes_legacy_reduction(cls.__init__)  # type: ignore[method-assign]

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = options.choice(self, "reduction", reduction, self._reductions)
        self._options: tuple[str, ...] = ("reduction",)

    def _keep(self, **values: Any) -> None:
        self._options += tuple(values)
        for name, value in values.items():
            if name.endswith("weight"):
                self.register_buffer(name, None if value is None else floats(value))
            else:
                setattr(self, name, value)

    def _keywords(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._options}

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return type(self).function(input, target, **self._keywords())


class GeneralLoss(Loss):
    """A loss of any tensors. `fit` treats it as a user's own, and so asks for no terms of single rows."""

    def forward(self, *inputs: Any, **named: Any) -> Tensor:
        return type(self).function(*inputs, **named, **self._keywords())


def builtin(loss: object) -> "partial[Tensor] | None":
    """The built-in function and keywords behind a function, a `partial` or a loss module, or None."""
    if isinstance(loss, Loss) and type(loss).forward is Loss.forward and not loss._hooks:
        return partial(type(loss).function, **loss._keywords())
    if isinstance(loss, partial) and not loss.args and (inner := builtin(loss.func)):
        return partial(inner, **_modernized(loss.keywords))
    return next((partial(function) for function in _BUILT_IN if function is loss), None)


def per_row(loss: object) -> Callable[[Tensor, Tensor], Tensor] | None:
    """For a built-in loss, a function of `(output, target)` that gives one value for each row.

    It is the mean of the row's terms, or their sum under `reduction="sum"`. No row depends on another, so a
    loss's own class weights multiply the terms without being divided by their sum over the batch.
    """
    if (bound := builtin(loss)) is None:
        return None

    def rows(output: Tensor, target: Tensor) -> Tensor:
        terms = bound(output, target, reduction="none")
        if terms.ndim < 2:
            return terms
        axes = tuple(range(1, terms.ndim))
        return terms.sum(axes) if bound.keywords.get("reduction") == "sum" else terms.mean(axes)

    return rows
