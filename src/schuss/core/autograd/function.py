"""PyTorch's form of `custom_gradient`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from schuss.core.autograd.joint import joint_node, result_node
from schuss.core.base import TapeNode, TensorBase, grad_edge, wrap
from schuss.core.creation import zeros_like
from schuss.core.dispatch import clone, detach
from schuss.core.memory.buffers import TensorStorage
from schuss.core.modes import modes, no_grad

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor


class Context:
    """What a `Function` hands from `forward` to `backward`. It takes any attributes."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self._constants: set[int] = set()
        self._materializes = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        self._constants.update(map(id, outputs))

    def set_materialize_grads(self, value: bool) -> None:
        """Whether `backward` gets zeros or None for a result that no gradient has reached."""
        self._materializes = value


class Function:
    """A subclass has the static methods `forward(context, *args)` and `backward(context, *gradients)`.

    With a third, `setup_context(context, args, output)`, its `forward` takes no context.
    """

    forward: ClassVar[Callable[..., Any]]
    backward: ClassVar[Callable[..., Any]]
    setup_context: ClassVar[Callable[..., None] | None] = None

    @classmethod
    def apply(cls, *args: Any) -> Any:
        parents = [grad_edge(x) if _is_tensor(x) else None for x in args]
        context = Context(tuple(parent is not None for parent in parents))
        with no_grad():
            if cls.setup_context is None:
                output = cls.forward(context, *args)
            else:
                cls.setup_context(context, args, output := cls.forward(*args))
        if not modes.grad or not any(context.needs_input_grad):
            return output

        given = output if isinstance(output, tuple) else (output,)
        roots = [_root(x) for x in args if _is_tensor(x)]
        # A write to a result that shows an argument would bypass that one's history.
        results = [clone(detach(y)) if _is_tensor(y) and _root(y) in roots else y for y in given]
        keys = [
            key
            for key, y in enumerate(given)
            if _is_tensor(y) and y.dtype.kind == "f" and id(y) not in context._constants
        ]
        operands = [x.storage if _is_tensor(x) else x for x in (*args, *results)]
        places = {id(x): place for place, x in reversed(list(enumerate((*args, *given))))}
        saved = [places.get(id(x)) for x in context.saved_tensors]
        rule = _Backward(cls, context, keys, saved)
        joint = joint_node(cls.__name__, rule, operands, [*parents, *[None] * len(results)])
        for key in keys:
            results[key] = wrap(results[key].storage, result_node(joint, key, results[key].storage))
        return tuple(results) if isinstance(output, tuple) else results[0]


class _Backward:
    """The joint rule of one call. `saved` has each saved tensor's place among the arguments and results."""

    def __init__(self, owner: type[Function], context: Context, keys: list[int], saved: list[int | None]):
        self.owner, self.context, self.keys, self.saved = owner, context, keys, saved

    def __call__(self, joint: TapeNode, gradients: dict[int, Tensor], _: list[bool]) -> Any:
        context, recorded = self.context, joint.inputs
        count = len(context.needs_input_grad)
        for key in self.keys if modes.grad else ():
            result = recorded[count + key]
            result._grad_fn = result_node(joint, key, result.storage)
        # The recorded ones have their history, for higher derivatives, and notice later writes.
        pairs = zip(self.saved, context.saved_tensors, strict=True)
        context.saved_tensors = tuple(x if place is None else recorded[place] for place, x in pairs)
        for key, y in enumerate(recorded[count:]):
            if key not in gradients and context._materializes and _is_tensor(y):
                gradients[key] = zeros_like(y)
        return self.owner.backward(context, *map(gradients.get, range(len(recorded) - count)))


def _is_tensor(x: object) -> bool:
    return isinstance(x, TensorBase)


def _root(x: Tensor) -> TensorStorage:
    return x.storage.root or x.storage
