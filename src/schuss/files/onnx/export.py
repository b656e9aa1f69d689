"""From a model to an ONNX file."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from schuss import core
from schuss.core import Tensor, tracing
from schuss.core.jit import pytree
from schuss.core.jit.families import fresh_symbols
from schuss.files.atomic import StrPath, atomic_write
from schuss.files.onnx.draft import Body, Draft, ExportError, Step
from schuss.files.onnx.loops import translate_all
from schuss.files.onnx.sizes import compute_sizes
from schuss.ir.arrays import to_host
from schuss.ir.graph import Node, ancestors
from schuss.ir.nesting import nested
from schuss.ir.sizes import Symbols, mapped
from schuss.nn import Module
from schuss.nn.calling import ByKeyword, as_module, by_position, in_mode, keywords_of, taking
from schuss.nn.inputs import example_inputs

OPSET, IR_VERSION = 17, 8

_BATCHES = (1009, 37, 100_003)  # primes that no layer is likely to have as a width
_FIX_IT = "Pass free_batch=False to export it for the example's batch size only."


class _Translation(NamedTuple):
    draft: Draft
    inputs: dict[str, Node]
    outputs: dict[str, Node]


def export_onnx(model: Module, example: Any, path: StrPath, *, free_batch: bool = True) -> None:
    """Write what `model` computes in evaluation mode.

    `example` is a batch, or a tuple or dictionary of the arguments. The file takes inputs of the same shapes,
    but for the first axis, which has any length if `free_batch`.
    """
    try:
        import onnx
    except ImportError:
        raise ImportError("export_onnx needs the onnx package: pip install 'schuss[onnx]'.") from None

    name, model = type(model).__name__, taking(as_module(model), keywords_of(example))
    with in_mode(model, training=False), core.no_grad():
        inputs = example_inputs(model, by_position(example))
        translation = _translation(model, inputs, batch=None)
        if free_batch:
            try:
                translation = _for_any_batch(model, inputs)
            except ExportError:
                raise
            except (ValueError, IndexError) as error:
                raise ExportError(f"The model fails at another batch size. {_FIX_IT}\n{error}") from error
    proto = _model_proto(name, translation)
    onnx.checker.check_model(proto)
    with atomic_write(path) as temporary:
        temporary.write_bytes(proto.SerializeToString())


def _numbered(stem: str, nodes: Sequence[Node]) -> dict[str, Node]:
    return {stem: nodes[0]} if len(nodes) == 1 else {f"{stem}_{n}": node for n, node in enumerate(nodes)}


def _translation(model: Module, inputs: Sequence[Tensor], batch: int | None) -> _Translation:
    with tracing.Trace() as trace:
        arguments = [
            trace.argument(x.shape if batch is None else (batch, *x.shape[1:]), x.dtype) for x in inputs
        ]
        results = [leaf for leaf in pytree.flatten(model(*arguments))[0] if leaf is not None]
        if not results or not all(isinstance(result, Tensor) for result in results):
            raise ExportError("The model must return a tensor, or a tuple, list or dictionary of tensors.")
        graph = trace.finish(results)
    if graph.updates:
        raise ExportError(
            "In evaluation mode the model draws random numbers or changes its tensors, and an ONNX file has "
            "no state. Do these only if `self.training`, or take the values as inputs."
        )
    named_inputs, outputs = (
        dict(zip(model.names, graph.inputs, strict=False))
        if isinstance(model, ByKeyword)
        else _numbered("input", graph.inputs[: len(inputs)]),
        _numbered("output", graph.outputs),
    )
    draft = Draft()
    draft.names = {node: name for name, node in named_inputs.items()}
    keys = {tensor.storage: key for key, tensor in model.state_dict().items()}
    for storage, node in graph.states.items():
        name = f"model.{keys[storage]}" if storage in keys else None
        draft.names[node] = draft.constant(to_host(storage.array), node.dtype, name)
    translate_all(draft, nested(ancestors(graph.nodes, graph.outputs)))
    draft.steps += [Step("Identity", (draft[node],), name, {}) for name, node in outputs.items()]
    compute_sizes(draft, next(iter(named_inputs)))
    draft.keep_only(outputs)
    return _Translation(draft, named_inputs, outputs)


def _for_any_batch(model: Module, inputs: Sequence[Tensor]) -> _Translation:
    """If the trace has assumed what fails at another batch size, a trace there must give the same file."""

    def traced(batch: int) -> tuple[_Translation, Symbols]:
        with fresh_symbols((batch,)) as symbols:
            return _translation(model, inputs, symbols[0]), symbols

    first, symbols = traced(_BATCHES[0])
    for batch in _BATCHES[1 : 2 if symbols.pinned else 3]:  # Python may loop over a pinned one
        if not symbols.admit([batch]) and not first.draft.agrees_with(traced(batch)[0].draft):
            raise ExportError(
                "The model computes something else at other batch sizes, or uses a number that it has made "
                f"from the batch size outside schuss. Write `x.shape[0]` for `len(x)`. {_FIX_IT}"
            )
    return first


def _model_proto(name: str, translation: _Translation) -> Any:
    from onnx import helper, numpy_helper

    def declared(name: str, node: Node) -> Any:
        shape = mapped(lambda n: "batch" if n.source == "(s0)" else None, node.shape)
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(node.dtype), shape)

    def operator(step: Step) -> Any:
        attrs = {name: attribute(step.output, value) for name, value in step.attrs.items()}
        return helper.make_node(step.op, step.inputs, [step.output, *step.more_outputs], **attrs)

    def attribute(owner: str, value: Any) -> Any:
        if isinstance(value, Body):
            inputs, outputs = (
                [
                    helper.make_tensor_value_info(key, attribute(key, dtype), shape)
                    for key, dtype, shape in side
                ]
                for side in (value.inputs, value.outputs)
            )
            return helper.make_graph(list(map(operator, value.steps)), owner, inputs, outputs)
        return helper.np_dtype_to_tensor_dtype(value) if isinstance(value, np.dtype) else value

    draft, inputs, outputs = translation
    graph = helper.make_graph(
        list(map(operator, draft.steps)),
        name,
        [declared(*each) for each in inputs.items()],
        [declared(*each) for each in outputs.items()],
        [numpy_helper.from_array(value, key) for key, value in draft.constants.items()],
    )
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, producer_name="schuss", ir_version=IR_VERSION, opset_imports=opsets)
