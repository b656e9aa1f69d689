"""Trained networks with everything that they need to read a table, and their file."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from schuss import core, files, nn
from schuss.core import Tensor
from schuss.files.atomic import StrPath
from schuss.ir.primitives import Array
from schuss.tabular.features import Feature, LabelFeature, QuantityFeature
from schuss.tabular.network import Design, Network
from schuss.tabular.table import Kind, Table
from schuss.tabular.targets import ClassTarget, MeanTarget, QuantileTarget, Target
from schuss.train import predict

FORMAT, FORMAT_VERSION = "table model", 1
_TARGETS: dict[str, type[Target]] = {"class": ClassTarget, "mean": MeanTarget, "quantile": QuantileTarget}
_BLOCK_ROWS = 1 << 16  # that are predicted at a time


def encode(features: Sequence[Feature], table: Table, notes: list[str], rows: Array | None = None) -> Array:
    """The networks' inputs for some rows, or for all. `notes` learns of gaps and unknown values."""
    x = np.empty((len(table if rows is None else rows), sum(each.width for each in features)), np.float32)
    places = iter(x.T)
    for feature in features:
        values = feature.read(table[feature.column], notes)
        for part in feature.inputs(core.from_numpy(values if rows is None else values[rows])):
            next(places)[:] = part.numpy()
    return x


@dataclass(frozen=True)
class TableModel:
    columns: dict[str, Kind]  # all that it was given, in their order
    features: list[Feature]  # in the order of the networks' inputs
    target: Target
    networks: list[Network]

    @property
    def needs(self) -> list[str]:
        """The columns that it uses."""
        return [name for name, kind in self.columns.items() if kind is not Kind.IGNORE]

    def predict(self, x: Array) -> Array:
        """A row as the target defines it for each row of encoded inputs."""
        predictions = np.empty((len(x), self.target.outputs))
        for start in range(0, len(x), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            outputs = [core.from_numpy(predict(network, x[block])) for network in self.networks]
            predictions[block] = self.combine(outputs).numpy()
        return predictions

    def combine(self, outputs: Sequence[Tensor]) -> Tensor:
        return self.target.decode(sum(outputs[1:], outputs[0]) / len(outputs))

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
            "design": asdict(self.networks[0].design),
            "networks": len(self.networks),
        }
        files.save(nn.ModuleList(self.networks).state_dict(), path, metadata)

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
            target, design = (
                _TARGETS[metadata["predicts"]](**metadata["target"]),
                Design(**metadata["design"]),
            )
            if (design.inputs, design.outputs) != (sum(each.width for each in features), target.outputs):
                raise ValueError("the networks were made for other columns")
            with core.random.using(core.Generator(0)):  # leaves the user's own random numbers alone
                networks = [Network(design) for _ in range(metadata["networks"])]
            nn.ModuleList(networks).load_state_dict(weights)
            return cls(columns, features, target, networks), dict(metadata["settings"])
        except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
            raise files.FileFormatError(
                f"{path} is damaged: its parts do not fit together ({error})."
            ) from None


def _feature(kind: str, **fields: Any) -> Feature:
    feature = QuantityFeature if kind in (Kind.NUMBER, Kind.DATE) else LabelFeature
    return feature(kind=Kind(kind), **fields)
