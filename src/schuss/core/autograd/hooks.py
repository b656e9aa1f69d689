"""Functions that the backward pass calls on its way."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from schuss.core.autograd.joint import require_whole_gradient
from schuss.core.base import GradEdge, TensorBase, grad_edge
from schuss.core.dispatch import clone
from schuss.core.jit.versioned import clock

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor


@dataclass(eq=False)
class HookHandle:
    """One entry in the `_hooks` of a tensor, a tape node or a module. As a context manager it is removed."""

    owner: Any
    hook: Callable[..., Any]
    event: str = "forward"
    with_kwargs: bool = False

    def attach(self, prepend: bool = False) -> Self:
        self.owner._hooks = (self, *self.owner._hooks) if prepend else (*self.owner._hooks, self)
        clock.ticks += 1
        return self

    def remove(self) -> None:
        self.owner._hooks = tuple(handle for handle in self.owner._hooks if handle is not self)
        clock.ticks += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def handles(owner: Any, event: str) -> list[HookHandle]:
    return [handle for handle in owner._hooks if handle.event == event]


def register_hook(x: Tensor, hook: Callable[[Tensor], Tensor | None]) -> HookHandle:
    """Call `hook(gradient)` whenever this tensor's gradient is complete. What it returns replaces that."""
    if (source := grad_edge(x)) is None:
        raise RuntimeError("This tensor does not require a gradient, so a hook would never be called.")
    require_whole_gradient(source)
    return HookHandle(source, hook, "gradient").attach()


def register_post_accumulate_grad_hook(x: Tensor, hook: Callable[[Tensor], None]) -> HookHandle:
    """Call `hook(x)` whenever `backward` has added to `x.grad`."""
    if grad_edge(x) is not x:
        raise RuntimeError("Only a leaf that requires a gradient accumulates one.")
    return HookHandle(x, hook, "accumulated").attach()


def hooked(source: GradEdge, gradient: Tensor) -> Tensor:
    """The gradient after the hooks of `source`."""
    for handle in handles(source, "gradient"):
        gradient = clone(gradient)  # other tensors may have the same gradient, and a hook may write to it
        gradient = replaced(gradient, handle.hook(gradient))
    return gradient


def replaced(gradient: Tensor, answer: Any) -> Tensor:
    """The gradient to go on with, once a hook has given its answer."""
    if answer is None:
        return gradient
    if not isinstance(answer, TensorBase.public) or (answer.shape, answer.dtype) != (
        gradient.shape,
        gradient.dtype,
    ):
        raise TypeError(
            f"A hook returns None, or a gradient of shape {gradient.shape} and type {gradient.dtype}, "
            f"not {answer!r}."
        )
    return answer


def accumulated(leaf: Tensor) -> None:
    for handle in handles(leaf, "accumulated"):
        handle.hook(leaf)
