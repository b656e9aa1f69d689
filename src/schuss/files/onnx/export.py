"""From a model to an ONNX file.

A traced graph has fixed shapes. So the model is traced at several batch sizes, and the constants that differ
between the translations become `base + slope * batch`, computed from the input's shape.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from schuss import core
from schuss.core import Tensor, tracing
from schuss.core.jit import pytree
from schuss.files.atomic import StrPath, atomic_write
from schuss.files.onnx.draft import Body, Draft, ExportError, Step
from schuss.files.onnx.loops import translate_all
from schuss.ir.arrays import to_host
from schuss.ir.graph import Node, ancestors
from schuss.ir.nesting import nested
from schuss.ir.primitives import Array
from schuss.nn import Module
from schuss.nn.calling import check_model, in_mode
from schuss.nn.inputs import example_inputs

OPSET, IR_VERSION = 17, 8

# Two sizes fit a line and the third tests it. They are primes that no layer is likely to have as a width.
_BATCHES = (37, 43, 1009)
_BATCH = "/batch"
_FIX_IT = "Pass free_batch=False to export it for the example's batch size only."


class _Translation(NamedTuple):
    draft: Draft
    inputs: dict[str, Node]
    outputs: dict[str, Node]


def export_onnx(model: Module, example: Any, path: StrPath, *, free_batch: bool = True) -> None:
    """Write what `model` computes in evaluation mode.

    `example` is a batch, or a tuple with one for each argument. The file takes inputs of the same shapes,
    but for the first axis, which has any length if `free_batch`.
    """
    try:
        import onnx
    except ImportError:
        raise ImportError("export_onnx needs the onnx package: pip install 'schuss[onnx]'.") from None

    check_model(model)
    with in_mode(model, training=False), core.no_grad():
        inputs = example_inputs(model, example)
        translations = [_translation(model, inputs, batch=None)]
        if free_batch:
            try:
                translations = [_translation(model, inputs, batch) for batch in _BATCHES]
            except (ValueError, IndexError) as error:
                raise ExportError(f"The model fails at another batch size. {_FIX_IT}\n{error}") from error
            _free_the_batch(translations)
    proto = _model_proto(type(model).__name__, translations)
    onnx.checker.check_model(proto)
    with atomic_write(path) as temporary:
        temporary.write_bytes(proto.SerializeToString())


def _numbered(stem: str, nodes: Sequence[Node]) -> dict[str, Node]:
    return {stem: nodes[0]} if len(nodes) == 1 else {f"{stem}_{n}": node for n, node in enumerate(nodes)}


def _translation(model: Module, inputs: Sequence[Tensor], batch: int | None) -> _Translation:
    with tracing.Trace() as trace:
        arguments = [trace.argument((batch, *x.shape[1:]) if batch else x.shape, x.dtype) for x in inputs]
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
        _numbered("input", graph.inputs[: len(inputs)]),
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
    draft.keep_only(outputs)
    return _Translation(draft, named_inputs, outputs)


def _free_the_batch(translations: Sequence[_Translation]) -> None:
    """Rewrite the first draft so that it serves every batch size."""
    first, *others = drafts = [translation.draft for translation in translations]
    if any(other.steps != first.steps for other in others):
        raise ExportError(f"The model runs other operations at other batch sizes. {_FIX_IT}")
    length = Step("Shape", (next(iter(translations[0].inputs)),), "/length", {"end": 1})
    steps = [length, Step("Squeeze", (length.output,), _BATCH, {})]
    for name in list(first.constants):
        values = [draft.constants[name] for draft in drafts]
        if all(value is values[0] or np.array_equal(value, values[0], equal_nan=True) for value in values):
            continue
        base, slope = _line(values)
        del first.constants[name]
        first.constants |= {f"{name}/base": base, f"{name}/slope": slope}
        steps += [
            Step("Cast", (_BATCH,), f"{name}/batch", {"to": base.dtype}),
            Step("Mul", (f"{name}/batch", f"{name}/slope"), f"{name}/growth", {}),
            Step("Add", (f"{name}/growth", f"{name}/base"), name, {}),
        ]
    first.steps[:0] = steps
    first.keep_only(translations[0].outputs)


def _line(values: Sequence[Array]) -> tuple[Array, Array]:
    """The base and the slope that give each of `values` at its batch size."""
    if len({value.shape for value in values}) == 1 and values[0].dtype.kind in "if":
        slope = (values[1] - values[0]) / (_BATCHES[1] - _BATCHES[0])
        slope = np.asarray(slope, values[0].dtype)
        base = np.asarray(values[0] - slope * _BATCHES[0])
        if all(np.array_equal(base + slope * n, value) for n, value in zip(_BATCHES, values, strict=True)):
            return base, slope
    raise ExportError(f"The model uses a number that does not grow in step with the batch size. {_FIX_IT}")


def _model_proto(name: str, translations: Sequence[_Translation]) -> Any:
    from onnx import helper, numpy_helper

    def dimension(*lengths: int) -> int | str | None:
        if len(set(lengths)) == 1:
            return lengths[0]
        return "batch" if lengths == _BATCHES else None

    def declared(name: str, nodes: Sequence[Node]) -> Any:
        shape = list(map(dimension, *(node.shape for node in nodes)))
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(nodes[0].dtype), shape)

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

    draft, inputs, outputs = translations[0]
    graph = helper.make_graph(
        list(map(operator, draft.steps)),
        name,
        [declared(key, [each.inputs[key] for each in translations]) for key in inputs],
        [declared(key, [each.outputs[key] for each in translations]) for key in outputs],
        [numpy_helper.from_array(value, key) for key, value in draft.constants.items()],
    )
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, producer_name="schuss", ir_version=IR_VERSION, opset_imports=opsets)
