"""A table model as one ONNX graph, from raw columns to predictions."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from schuss import core, files, nn
from schuss.core import Tensor
from schuss.files.atomic import StrPath
from schuss.tabular.features import LabelFeature
from schuss.tabular.model import TableModel
from schuss.tabular.onnx_text import IR_VERSION, ML_DOMAIN, ML_OPSET, OPSET, encoding_nodes
from schuss.tabular.scoring.feature import ScoredFeature
from schuss.tabular.table import Kind, TableError, listed
from schuss.tabular.targets import ClassTarget, named_for, with_places

_INNER = "schuss/"  # keeps the graph's own names apart from the columns'
_TAKES = {
    Kind.NUMBER: "double, NaN for a gap",
    Kind.DATE: "double, days since 1970-01-01 UTC, NaN for a gap",
    Kind.CATEGORY: "string, empty for a gap",
    Kind.CODE: "string, empty for a gap",
    Kind.EXPOSURE: "double",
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
        self.ensemble, self.blend = model.ensemble, model.blend

    def forward(self, *columns: Tensor) -> Tensor:
        pairs = zip(
            (each for each in self._model.features if not isinstance(each, ScoredFeature)),
            columns,
            strict=True,
        )
        x = core.stack([part for feature, column in pairs for part in feature.inputs(column)], dim=1)
        inputs = x[:, : self.ensemble.design.inputs]
        outputs = self.ensemble(core.stack([inputs] * self.ensemble.design.folds, dim=1))
        return self._model.combine(x, outputs, 0.0 if self.blend is None else self.blend(inputs))


def export_model(model: TableModel, path: StrPath) -> Signature:
    if bags := [each.column for each in model.features if isinstance(each, ScoredFeature)]:
        raise TableError(
            f"ONNX export does not cover free text, pictures or a wide sparse matrix, and the model reads "
            f"{listed(bags)}. Predict with schuss, or train with such columns of the kind 'ignore'."
        )
    with TemporaryDirectory() as folder:
        files.export_onnx(_Whole(model), (np.zeros(2),) * len(model.features), Path(folder, "whole.onnx"))
        import onnx  # which the export has just found, or asked for

        whole = onnx.version_converter.convert_version(onnx.load(Path(folder, "whole.onnx")), OPSET)
    proto = onnx.compose.add_prefix(whole, _INNER)
    graph, helper, types = proto.graph, onnx.helper, onnx.TensorProto
    labels = [each for each in model.features if isinstance(each, LabelFeature)]
    nodes, codes = encoding_nodes(labels, f"{_INNER}text/")
    for feature, inner in zip(model.features, graph.input, strict=True):
        source = codes.get(feature.column, feature.column)
        nodes.append(helper.make_node("Cast", [source], [inner.name], to=types.DOUBLE))
    inputs = [
        helper.make_tensor_value_info(name, types.STRING if name in codes else types.DOUBLE, ["batch"])
        for name in model.needs
    ]
    exits, outputs = _exits(model, graph.output[0].name)
    graph.CopyFrom(
        helper.make_graph([*nodes, *graph.node, *exits], "TableModel", inputs, outputs, graph.initializer)
    )
    proto.opset_import.append(helper.make_opsetid(ML_DOMAIN, ML_OPSET))
    proto.ir_version = IR_VERSION
    onnx.checker.check_model(proto)
    with files.atomic_write(path) as temporary:
        temporary.write_bytes(proto.SerializeToString())
    return Signature(
        {name: _TAKES[model.columns[name]] for name in model.needs}, [each.name for each in outputs]
    )


def _exits(model: TableModel, inner: str) -> tuple[list[Any], list[Any]]:
    """The nodes that lead from the output `inner` to the named outputs, and their declarations."""
    from onnx import TensorProto, helper, numpy_helper

    def unused(name: str) -> str:
        return unused(f"{name}_") if name in model.columns else name

    def constant(name: str, values: Any) -> str:
        nodes.append(
            helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(values)))
        )
        return name

    nodes: list[Any] = []
    outputs = []
    for target, place in with_places(model.targets):
        own = f"{inner}/{place.start}"
        prediction, rows = (
            unused(named_for(target, each, model.targets)) for each in ("prediction", "probabilities")
        )
        rows = rows if isinstance(target, ClassTarget) else prediction
        columns = constant(f"{own}/columns", range(place.start, place.stop))
        nodes.append(helper.make_node("Gather", [inner, columns], [rows], axis=1))
        if isinstance(target, ClassTarget):
            classes = constant(f"{own}/classes", target.classes)
            kind = nodes[-1].attribute[0].t.data_type
            nodes.append(helper.make_node("ArgMax", [rows], [f"{own}/best"], axis=1, keepdims=0))
            nodes.append(helper.make_node("Gather", [classes, f"{own}/best"], [prediction]))
            outputs.append(helper.make_tensor_value_info(prediction, kind, ["batch"]))
        outputs.append(helper.make_tensor_value_info(rows, TensorProto.DOUBLE, ["batch", target.outputs]))
    return nodes, outputs
