"""The types in which a model gets the user's data.

Floats take the model's type, and integers and booleans stay what they are, so the model computes what it does
eagerly. Only if it refuses one of those does that input change its type, and then never its values.
"""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from schuss import core
from schuss.core import Tensor, tracing
from schuss.core.base import wrap
from schuss.core.jit.guards.variables import Items, Variable, assign
from schuss.core.jit.versioned import namespace_of
from schuss.core.memory.buffers import TraceError
from schuss.ir.graph import Node, ancestors
from schuss.ir.primitives import CAST, DType, OpKind
from schuss.nn.attention import MaskTypeError
from schuss.nn.calling import float_type, in_mode
from schuss.nn.module import Module

R = TypeVar("R")

_ROUNDED = (
    "The model takes {} out of a float64 input as an integer, but its own float32 has rounded that. "
    "Pass such codes as an array of integers, in a tuple beside the other inputs."
)


def evaluate(model: Module, *inputs: Tensor) -> Any:
    """The output in evaluation mode, without gradients."""
    with in_mode(model, training=False), core.no_grad():
        return call(model, list(map(core.as_tensor, inputs)), model)


def example_inputs(model: Module, example: Any) -> list[Tensor]:
    """A batch, or a tuple with one for each argument, as tensors of the types that the model takes."""
    inputs = [core.as_tensor(each) for each in (example if isinstance(example, tuple) else (example,))]
    return _accepted(model, inputs, model)


def call(function: Callable[..., R], inputs: Sequence[Tensor], model: Module) -> R:
    """`function(*inputs)`, which runs `model`. In a trace it runs once, unless it refuses a type."""
    if (trace := tracing.active()) is None:
        return function(*_accepted(function, inputs, model))
    given, start = [trace.read(x.storage) for x in inputs], len(trace.graph.nodes)
    if all(x.is_floating_point() for x in inputs):
        result = function(*_accepted(function, inputs, model))
    else:
        result = _attempts(function, inputs, _choices(inputs, model), model, trace)
    _refuse_rounded_codes({node for node in given if node.dtype == core.float64}, start, trace)
    return result


def converted(x: Tensor, dtype: DType) -> Tensor:
    """`x.to(dtype)`, which raises an `IndexError` rather than change an integer."""
    result = x.to(dtype)
    if x.dtype.kind in "iu" and x.dtype != dtype and x.dtype.itemsize >= dtype.itemsize:
        kept = (result.to(x.dtype) == x) & ((result < 0) == (x < 0))
        message = f"The data holds an integer ({{}} as int64) that would change when converted to {dtype}."
        core.checked(core.where(kept, 0, x), 0, 1, f"{message} Convert it yourself, or make it smaller.")
    return result


def _refuse_rounded_codes(inputs: set[Node], start: int, trace: tracing.Trace) -> None:
    """A table with any fractions holds its ids as float64 too, and the model takes them out again."""
    exact: dict[Node, Node] = {}  # what each rounded input, and each view of one, was before
    for node in trace.graph.nodes[start:] if inputs else ():
        source = node.args[0] if len(node.args) == 1 else None
        if node.op is CAST and source in inputs and node.dtype == core.float32:
            exact[node] = source
        elif source in exact and node.op.kind is OpKind.VIEW:
            exact[node] = trace.graph.apply(node.op, exact[source], **node.attrs)
        elif source in exact and node.op is CAST and node.dtype.kind == "i":
            before, after = (wrap(trace.tracer(each)) for each in (exact[source], node))
            changed = (before == before.floor()) & (before.to(node.dtype) != after)
            core.checked(core.where(changed, before, 0).long(), 0, 1, _ROUNDED)


@contextlib.contextmanager
def attributes_kept(model: Module) -> Iterator[None]:
    """For a trace that will not run. It must not use up the first call, in which a layer may initialise."""
    restore = _attribute_restorer(model)
    try:
        yield
    finally:
        restore()


def _attribute_restorer(model: Module) -> Callable[[], None]:
    namespaces: list[Variable] = [Items(namespace_of(module), dict) for module in model.modules()]
    return partial(assign, [(namespace, namespace.get()) for namespace in namespaces])


def _choices(inputs: Sequence[Tensor], model: Module) -> list[list[DType]]:
    """For each input, the types to try in turn. Unsigned integers widen, or `pixels - 128` would wrap.

    Integers come last again, for an input that was suspected of a refusal along with another.
    """
    floats, whole = float_type(model), core.int64
    by_kind = {"f": [floats], "u": [whole, floats, whole], "b": [core.bool, whole, floats, core.bool]}
    return [list(by_kind.get(x.dtype.kind, [x.dtype, floats, x.dtype])) for x in inputs]


def _accepted(function: Callable[..., Any], inputs: Sequence[Tensor], model: Module) -> list[Tensor]:
    """The inputs in types that `function` takes. An eager call cannot be undone, so a trace finds them."""
    choices = _choices(inputs, model)
    if not all(x.is_floating_point() for x in inputs):
        with attributes_kept(model), tracing.Trace() as trace, contextlib.suppress(TraceError):
            stand_ins = [trace.argument(x.shape, x.dtype, x.device) for x in inputs]
            _attempts(function, stand_ins, choices, model, trace)
    return [converted(x, types[0]) for x, types in zip(inputs, choices, strict=True)]


def _attempts(
    function: Callable[..., R],
    inputs: Sequence[Tensor],
    choices: list[list[DType]],
    model: Module,
    trace: tracing.Trace,
) -> R:
    """Each refusal strikes a type from `choices`, so the attempts are at most linear in the inputs."""
    restore, errors = _attribute_restorer(model), []
    while True:
        typed = [converted(x, types[0]) for x, types in zip(inputs, choices, strict=True)]
        try:
            with trace.undone_on_error():
                return function(*map(Tensor.clone, typed))
        except (TraceError, MaskTypeError):  # as floats, a mask would mean something else
            raise
        except Exception as error:
            errors.append(error)
        suspects = _suspects(errors[-1], [trace.read(x.storage) for x in typed], trace)
        if not (changeable := [choices[place] for place in suspects if len(choices[place]) > 1]):
            raise errors[0]
        for types in changeable:
            del types[0]
        restore()


def _suspects(error: Exception, inputs: Sequence[Node], trace: tracing.Trace) -> list[int]:
    """The places of the inputs behind the tensors that the code had at hand when it raised `error`."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))[1:]):
        storages = [value.storage for value in frame.f_locals.values() if isinstance(value, Tensor)]
        behind = set(ancestors(trace.graph.nodes, [trace.read(c) for c in storages if tracing.is_traced(c)]))
        if places := [place for place, node in enumerate(inputs) if node in behind]:
            return places
    return []
