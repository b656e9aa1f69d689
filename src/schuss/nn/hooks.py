"""Running a module's hooks around its `forward`."""

from collections.abc import Callable, Sequence
from typing import Any

from schuss import core
from schuss.core import Tensor
from schuss.core.autograd.hooks import HookHandle, handles, replaced
from schuss.core.autograd.joint import joint_node, result_node
from schuss.core.base import TapeNode, grad_edge, wrap

Gradients = tuple[Tensor | None, ...]


def call_with_hooks(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for handle in handles(module, "forward_pre"):
        if handle.with_kwargs:
            args, kwargs = handle.hook(module, args, kwargs) or (args, kwargs)
        elif (answer := handle.hook(module, args)) is not None:
            args = _as_tuple(answer)
    backward = (
        _BackwardHooks(module) if handles(module, "backward") or handles(module, "backward_pre") else None
    )
    if backward:
        args = backward.watch_inputs(args)
    output = module.forward(*args, **kwargs)
    for handle in handles(module, "forward"):
        given = (args, kwargs) if handle.with_kwargs else (args,)
        if (answer := handle.hook(module, *given, output)) is not None:
            output = answer
    return backward.watch_output(output) if backward else output


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


class _BackwardHooks:
    """The backward hooks of one call. The gradients of its results arrive first, and then its arguments'."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._of_outputs: Gradients = ()

    def watch_inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self._count, self._needs_input_gradient = len(args), any(map(_needs_gradient, args))
        return _tapped(args, self._at_inputs)

    def watch_output(self, output: Any) -> Any:
        if not isinstance(output, Tensor | tuple):
            raise TypeError(
                f"A backward hook needs a tensor or a tuple as output, not {type(output).__name__}."
            )
        values = _tapped(_as_tuple(output), self._at_outputs)
        return values[0] if isinstance(output, Tensor) else getattr(output, "_make", tuple)(values)

    def _at_outputs(self, gradients: Gradients) -> Gradients:
        for handle in handles(self._module, "backward_pre"):
            gradients = _answered(gradients, handle.hook(self._module, gradients))
        self._of_outputs = gradients
        if not self._needs_input_gradient:
            self._at_inputs((None,) * self._count)
        return gradients

    def _at_inputs(self, gradients: Gradients) -> Gradients:
        for handle in handles(self._module, "backward"):
            gradients = _answered(gradients, handle.hook(self._module, gradients, self._of_outputs))
        return gradients


def _answered(gradients: Gradients, answer: Sequence[Tensor | None] | None) -> Gradients:
    if answer is None:
        return gradients
    if isinstance(answer, Tensor) or len(answer) != len(gradients):
        raise TypeError(f"A backward hook returns None or a tuple of {len(gradients)} gradients.")
    return tuple(
        new if old is None or new is None else replaced(old, new)
        for old, new in zip(gradients, answer, strict=True)
    )


def _needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and core.is_grad_enabled()


def _tapped(values: tuple[Any, ...], revise: Callable[[Gradients], Gradients]) -> tuple[Any, ...]:
    """Copies of `values` whose gradients pass through `revise`, all together."""
    watched = {place: value for place, value in enumerate(values) if _needs_gradient(value)}
    if not watched:
        return values

    def rule(node: TapeNode, gradients: dict[int, Tensor], wanted: list[bool]) -> list[Tensor | None]:
        revised = revise(
            tuple(gradients[at].clone() if at in gradients else None for at in range(len(values)))
        )
        return [revised[place] for place in watched]

    storages, parents = [x.storage for x in watched.values()], list(map(grad_edge, watched.values()))
    joint = joint_node("backward_hook", rule, storages, parents)
    joint._hooks = (HookHandle(joint, revise, "module"),)  # so that this Python runs in every backward pass
    copies = {place: x.detach().clone().storage for place, x in watched.items()}
    return tuple(
        wrap(copies[place], result_node(joint, place, copies[place])) if place in copies else value
        for place, value in enumerate(values)
    )
