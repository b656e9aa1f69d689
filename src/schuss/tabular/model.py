"""A trained network with everything that it needs to read a table, and its file."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from schuss import files, nn
from schuss.ir.primitives import Array
from schuss.tabular import recipe
from schuss.tabular.columns import Kind
from schuss.tabular.features import Feature, LabelFeature, QuantityFeature
from schuss.tabular.table import Table
from schuss.tabular.targets import ClassTarget, NumberTarget, Target, Task
from schuss.train import predict

FORMAT, FORMAT_VERSION = "table model", 1


@dataclass(frozen=True)
class TableModel:
    features: list[Feature]
    target: Target
    hidden: list[int]
    network: nn.Module

    @classmethod
    def untrained(cls, features: list[Feature], target: Target, hidden: list[int]) -> Self:
        widths = [sum(feature.width for feature in features), *hidden, target.outputs]
        return cls(features, target, hidden, recipe.network(widths))

    @property
    def columns(self) -> list[str]:
        return [feature.column for feature in self.features]

    def predict(self, table: Table) -> tuple[dict[str, Array], list[str]]:
        """Named columns with a row for each of the table's, and notes on gaps and unknown values."""
        notes: list[str] = []
        x = np.hstack([feature.inputs(table[feature.column], notes) for feature in self.features])
        return self.target.decode(predict(self.network, x)), notes

    def save(self, path: Path) -> None:
        metadata = {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "task": self.target.task,
            "target": asdict(self.target),
            "features": [asdict(feature) for feature in self.features],
            "hidden": self.hidden,
        }
        files.save(self.network.state_dict(), path, metadata)

    @classmethod
    def load(cls, path: Path) -> Self:
        metadata = files.load_metadata(path)
        if not isinstance(metadata, dict) or metadata.get("format") != FORMAT:
            raise files.FileFormatError(
                f"{path} holds weights, but not how to read a table. Only `schuss train` writes that."
            )
        if metadata.get("version") != FORMAT_VERSION:
            raise files.FileFormatError(
                f"{path} is a table model of version {metadata.get('version')}, and this schuss reads "
                f"version {FORMAT_VERSION}. Upgrade schuss."
            )
        weights = files.load(path)
        try:
            target = ClassTarget if Task(metadata["task"]) is Task.CLASSIFICATION else NumberTarget
            features = [_feature(**fields) for fields in metadata["features"]]
            model = cls.untrained(features, target(**metadata["target"]), metadata["hidden"])
            model.network.load_state_dict(weights)
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise files.FileFormatError(
                f"{path} is damaged: its parts do not fit together ({error})."
            ) from None
        return model


def _feature(kind: str, **fields: Any) -> Feature:
    feature = QuantityFeature if kind in (Kind.NUMBER, Kind.DATE) else LabelFeature
    return feature(kind=Kind(kind), **fields)
