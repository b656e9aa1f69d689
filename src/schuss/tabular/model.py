"""Trained networks with everything that they need to read a table, and their file."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from schuss import core, files
from schuss.core import Tensor
from schuss.files.atomic import StrPath
from schuss.ir.primitives import Array
from schuss.tabular.features import Feature, LabelFeature, QuantityFeature
from schuss.tabular.network import Design, Ensemble
from schuss.tabular.table import LABEL_KINDS, Kind, Table
from schuss.tabular.targets import ClassTarget, MeanTarget, QuantileTarget, Target
from schuss.train import predict

FORMAT, FORMAT_VERSION = "table model", 1
_TARGETS: dict[str, type[Target]] = {"class": ClassTarget, "mean": MeanTarget, "quantile": QuantileTarget}
_BATCH_ROWS = 128
_BLOCK_ROWS = 64 * _BATCH_ROWS  # whose outputs are combined at a time


def encode(features: Sequence[Feature], table: Table, notes: list[str], rows: Array | None = None) -> Array:
    """The inputs for an array of row numbers, or for all. `notes` learns of gaps and unknown values."""
    shape = (len(table),) if rows is None else rows.shape
    x = np.empty((*shape, sum(each.width for each in features)), np.float32)
    places = iter(np.moveaxis(x, -1, 0))
    for feature, column in zip(features, table.select([each.column for each in features]), strict=True):
        values = feature.read(column, notes)
        for part in feature.inputs(core.from_numpy(values if rows is None else values[rows])):
            next(places)[:] = part.numpy()
    return x


def for_each_fold(rows: Array, folds: int) -> Array:
    return np.repeat(rows[:, None], folds, axis=1)


@dataclass(frozen=True)
class TableModel:
    columns: dict[str, Kind]  # all that it was given, in their order
    features: list[Feature]  # in the order of the networks' inputs
    target: Target
    ensemble: Ensemble

    @property
    def needs(self) -> list[str]:
        """The columns that it uses."""
        return [name for name, kind in self.columns.items() if kind is not Kind.IGNORE]

    @property
    def labels(self) -> list[str]:
        """The columns that it reads as labels."""
        return [name for name, kind in self.columns.items() if kind in LABEL_KINDS]

    def predict(self, x: Array) -> Array:
        """A row as the target defines it for each row of encoded inputs."""
        predictions = np.empty((len(x), self.target.outputs))
        for start in range(0, len(x), _BLOCK_ROWS):
            firsts = range(start, min(start + _BLOCK_ROWS, len(x)), _BATCH_ROWS)
            outputs = np.concatenate([self._outputs(x[first : first + _BATCH_ROWS]) for first in firsts])
            predictions[start : start + _BLOCK_ROWS] = self.combine(core.from_numpy(outputs)).numpy()
        return predictions

    def _outputs(self, x: Array) -> Array:
        """Every batch has one size, so that a row's bits do not depend on how many come with it."""
        batch = for_each_fold(np.resize(x, (_BATCH_ROWS, x.shape[1])), self.ensemble.design.folds)
        return np.asarray(predict(self.ensemble, batch)[: len(x)])

    def combine(self, outputs: Tensor) -> Tensor:
        return self.target.decode(outputs.double().mean(dim=(1, 2)))

    def save(self, path: StrPath, settings: dict[str, Any]) -> None:
        """`settings` is JSON that `load` hands back."""
        metadata = {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "settings": settings,
            "columns": self.columns,
            "features": list(map(asdict, self.features)),
            "predicts": next(name for name, kind in _TARGETS.items() if type(self.target) is kind),
            "target": asdict(self.target),
            "design": asdict(self.ensemble.design),
        }
        files.save(self.ensemble.state_dict(), path, metadata)

    @classmethod
    def load(cls, path: StrPath) -> tuple[Self, dict[str, Any]]:
        metadata = files.load_metadata(path)
        if not isinstance(metadata, dict) or metadata.get("format") != FORMAT:
            raise files.FileFormatError(
                f"{path} holds weights, but not how to read a table. "
                "Only `schuss train` and the estimators of schuss.tabular write that."
            )
        if metadata.get("version") != FORMAT_VERSION:
            raise files.FileFormatError(
                f"{path} is a table model of version {metadata.get('version')}, and this schuss reads "
                f"version {FORMAT_VERSION}. Upgrade schuss."
            )
        weights = files.load(path)
        try:
            columns = {name: Kind(kind) for name, kind in metadata["columns"].items()}
            features = [_feature(**fields) for fields in metadata["features"]]
            target = _TARGETS[metadata["predicts"]](**metadata["target"])
            design, settings = Design(**metadata["design"]), dict(metadata["settings"])
            if (design.inputs, design.outputs) != (sum(each.width for each in features), target.outputs):
                raise ValueError("the networks were made for other columns")
            return cls(columns, features, target, Ensemble.holding(design, weights)), settings
        except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
            raise files.FileFormatError(
                f"{path} is damaged: its parts do not fit together ({error})."
            ) from None


def _feature(kind: str, **fields: Any) -> Feature:
    feature = LabelFeature if kind in LABEL_KINDS else QuantityFeature
    return feature(kind=Kind(kind), **fields)
