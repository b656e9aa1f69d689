"""A table model as one ONNX graph, from raw columns to predictions."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from schuss import core, files, nn
from schuss.core import Tensor
from schuss.files.atomic import StrPath
from schuss.tabular.features import Feature, LabelFeature
from schuss.tabular.model import TableModel
from schuss.tabular.table import Kind
from schuss.tabular.targets import ClassTarget

_ML = "ai.onnx.ml"
_INNER = "schuss/"  # keeps the graph's own names apart from the columns'
_TAKES = {
    Kind.NUMBER: "double, NaN for a gap",
    Kind.DATE: "double, days since 1970-01-01 UTC, NaN for a gap",
    Kind.CATEGORY: "string, empty for a gap",
    Kind.CODE: "string, empty for a gap",
}


class Signature(NamedTuple):
    inputs: dict[str, str]  # what each takes, in words
    outputs: list[str]


class _Whole(nn.Module):
    """All of the model that is arithmetic: from each column's numbers or codes to the predictions."""

    def __init__(self, model: TableModel) -> None:
        super().__init__()
        self._model = model
        # Inputs take the type of a model's first weight, and dates need double precision.
        self.precision = nn.Parameter(core.zeros((), dtype=core.float64))
        self.ensemble = model.ensemble

    def forward(self, *columns: Tensor) -> Tensor:
        pairs = zip(self._model.features, columns, strict=True)
        x = core.stack([part for feature, column in pairs for part in feature.inputs(column)], dim=1)
        return self._model.combine(self.ensemble(core.stack([x] * self.ensemble.design.folds, dim=1)))


def export_model(model: TableModel, path: StrPath) -> Signature:
    with TemporaryDirectory() as folder:
        files.export_onnx(_Whole(model), (np.zeros(2),) * len(model.features), Path(folder, "whole.onnx"))
        import onnx  # which the export has just found, or asked for

        proto = onnx.compose.add_prefix(onnx.load(Path(folder, "whole.onnx")), _INNER)
    graph = proto.graph
    entries = [
        _entry(feature, inner.name) for feature, inner in zip(model.features, graph.input, strict=True)
    ]
    exits, outputs = _exits(model, graph.output[0].name)
    nodes = [*(node for nodes, _ in entries for node in nodes), *graph.node, *exits]
    declared = {value.name: value for _, value in entries}
    inputs = [declared[name] for name in model.needs]
    graph.CopyFrom(onnx.helper.make_graph(nodes, "TableModel", inputs, outputs, graph.initializer))
    proto.opset_import.append(onnx.helper.make_opsetid(_ML, 2))
    onnx.checker.check_model(proto)
    with files.atomic_write(path) as temporary:
        temporary.write_bytes(proto.SerializeToString())
    return Signature(
        {name: _TAKES[model.columns[name]] for name in model.needs}, [each.name for each in outputs]
    )


def _entry(feature: Feature, inner: str) -> tuple[list[Any], Any]:
    """The nodes that lead from a column to the input `inner`, and the column's declaration."""
    from onnx import TensorProto, helper

    name = feature.column
    if not isinstance(feature, LabelFeature):
        declared = helper.make_tensor_value_info(name, TensorProto.DOUBLE, ["batch"])
        return [helper.make_node("Identity", [name], [inner])], declared
    codes = {text: code for texts in (feature.keys, feature.names) for code, text in enumerate(texts, 1)}
    table = {"keys_strings": list(codes), "values_int64s": list(codes.values()), "default_int64": 0}
    nodes = [
        helper.make_node("LabelEncoder", [name], [f"{inner}/code"], domain=_ML, **table),  # type: ignore[arg-type]
        helper.make_node("Cast", [f"{inner}/code"], [inner], to=TensorProto.DOUBLE),
    ]
    return nodes, helper.make_tensor_value_info(name, TensorProto.STRING, ["batch"])


def _exits(model: TableModel, inner: str) -> tuple[list[Any], list[Any]]:
    """The nodes that lead from the output `inner` to the named outputs, and their declarations."""
    from onnx import TensorProto, helper, numpy_helper

    def unused(name: str) -> str:
        return unused(f"{name}_") if name in model.columns else name

    target, prediction = model.target, unused("prediction")
    rows = unused("probabilities") if isinstance(target, ClassTarget) else prediction
    nodes = [helper.make_node("Identity", [inner], [rows])]
    outputs = [helper.make_tensor_value_info(rows, TensorProto.DOUBLE, ["batch", target.outputs])]
    if isinstance(target, ClassTarget):
        classes = numpy_helper.from_array(np.array(target.classes))
        nodes += [
            helper.make_node("Constant", [], [f"{inner}/classes"], value=classes),
            helper.make_node("ArgMax", [inner], [f"{inner}/best"], axis=1, keepdims=0),
            helper.make_node("Gather", [f"{inner}/classes", f"{inner}/best"], [prediction]),
        ]
        outputs.insert(0, helper.make_tensor_value_info(prediction, classes.data_type, ["batch"]))
    return nodes, outputs
