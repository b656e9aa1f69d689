"""Trained networks with everything that they need to read a table, and their file."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from schuss import core, files
from schuss.core import Tensor
from schuss.files.atomic import StrPath
from schuss.ir.locks import cached_property
from schuss.ir.primitives import Array
from schuss.tabular.features import (
    BOUND,
    FEATURES,
    ColumnReport,
    ExposureFeature,
    Feature,
    LabelFeature,
    exposure_among,
    in_order,
    with_inputs,
)
from schuss.tabular.few_rows import FewRows
from schuss.tabular.members.blend import Blend
from schuss.tabular.network import Design, Ensemble
from schuss.tabular.scoring.feature import ScoredFeature
from schuss.tabular.stored import checksum, record, require
from schuss.tabular.table import SPELLED_KINDS, Column, Kind, Table, for_each
from schuss.tabular.targets import ClassTarget, CountTarget, MeanTarget, QuantileTarget, Target, with_places
from schuss.train import predict

FORMAT, FORMAT_VERSION = "table model", 3
_TARGETS: dict[str, type[Target]] = {
    "class": ClassTarget,
    "mean": MeanTarget,
    "count": CountTarget,
    "quantile": QuantileTarget,
}
_NAMES = {kind: name for name, kind in _TARGETS.items()}
_BATCH_ROWS = 32
_BLOCK_ROWS = 256 * _BATCH_ROWS  # whose outputs are combined at a time


def encode(
    features: Sequence[Feature],
    table: Table,
    notes: list[str],
    rows: Array | None = None,
    scores: Mapping[str, Array] | None = None,
) -> Array:
    """The inputs for an array of row numbers, or for all. `notes` learns of gaps and unknown values.

    `scores` has those of the scored columns for the whole table, if they are known already.
    """
    shape = (len(table),) if rows is None else rows.shape
    x = np.empty((*shape, sum(each.width for each in features)), np.float32)
    places = iter(np.moveaxis(x, -1, 0))

    def fill(pair: tuple[Feature, Column]) -> None:
        feature, column = pair
        if isinstance(feature, ScoredFeature):
            own = np.arange(len(table)) if rows is None else rows
            found = scores[feature.column][own] if scores else feature.scores(column, own, notes)
            parts = list(np.moveaxis(found.clip(-BOUND, BOUND), -1, 0))
        else:
            values = core.from_numpy(feature.read(column, notes)[slice(None) if rows is None else rows])
            parts = [each.numpy() for each in feature.inputs(values)]
        for part in parts:
            next(places)[:] = part

    for_each(fill, zip(features, table.select([each.column for each in features]), strict=True))
    return x


def id_inputs(features: Sequence[Feature]) -> list[int]:
    """Which of the inputs are ids."""
    return [
        inputs.start
        for each, inputs in with_inputs(features)
        if isinstance(each, LabelFeature) and each.is_id
    ]


def for_each_fold(rows: Array, folds: int) -> Array:
    return np.repeat(rows[:, None], folds, axis=1)


@dataclass(frozen=True)
class TableModel:
    columns: dict[str, Kind]  # all that it was given, in their order
    features: list[Feature]  # in the order of the networks' inputs
    targets: list[Target]
    ensemble: Ensemble
    reports: Sequence[ColumnReport] = ()  # these four came with version 3
    average: Tensor | None = None  # of the training rows' embeddings
    importances: list[float] | None = None  # of the `inputs`
    blend: Blend | None = None  # the members other than the networks

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "target" in state:  # a pickle from before there were several
            state["targets"] = [state.pop("target")]
        vars(self).update(state)

    @property
    def target(self) -> Target:
        """The first."""
        return self.targets[0]

    @property
    def exposure(self) -> ExposureFeature | None:
        return exposure_among(self.features)

    @property
    def inputs(self) -> list[Feature]:
        """The features that the networks see."""
        return self.features[:-1] if self.exposure else self.features

    @property
    def members(self) -> list[str]:
        """The kinds that have a say beside the networks."""
        return [] if self.blend is None else list(dict.fromkeys(self.blend.kinds))

    @cached_property
    def few_rows(self) -> FewRows:
        return FewRows(list(self.columns), self.features)

    @property
    def importance_by_column(self) -> dict[str, float]:
        return {each.column: share for each, share in zip(self.inputs, self.importances or (), strict=False)}

    @property
    def needs(self) -> list[str]:
        """The columns that it uses."""
        return [name for name, kind in self.columns.items() if kind is not Kind.IGNORE]

    @property
    def labels(self) -> list[str]:
        """The columns that it reads as labels or text."""
        return [name for name, kind in self.columns.items() if kind in SPELLED_KINDS]

    def predict(self, x: Array) -> Array:
        """For each row of encoded inputs, a row as the targets define it, one after the other."""
        predictions = np.empty((len(x), self.ensemble.design.outputs))
        for start in range(0, len(x), _BLOCK_ROWS):
            block = x[start : start + _BLOCK_ROWS]
            batches = np.split(
                block[:, : self.ensemble.design.inputs], range(_BATCH_ROWS, len(block), _BATCH_ROWS)
            )
            outputs = map(np.concatenate, zip(*map(self._outputs, batches), strict=True))
            combined = self.combine(*map(core.from_numpy, (block, *outputs)))
            predictions[start : start + _BLOCK_ROWS] = combined.numpy()
        return predictions

    def mostly_unknown(self, x: Array) -> list[str]:
        """The columns of labels for which most rows of encoded inputs have the code for unknown values."""
        design = self.ensemble.design
        labels = self.inputs[len(self.inputs) - len(design.categories) :]
        unknown = (x[:, design.numbers : design.inputs] == 0).mean(axis=0)
        return [each.column for each, share in zip(labels, unknown, strict=True) if share > 0.5]

    def _outputs(self, x: Array) -> list[Array]:
        """Every batch has one size, so that a row's bits do not depend on how many come with it."""
        batch = np.resize(x, (_BATCH_ROWS, x.shape[1]))
        outputs = predict(self.ensemble, for_each_fold(batch, self.ensemble.design.folds))[: len(x)]
        return [outputs] if self.blend is None else [outputs, predict(self.blend, batch)[: len(x)]]

    def combine(self, x: Tensor, outputs: Tensor, blended: Tensor | float = 0.0) -> Tensor:
        """From the outputs of all the networks, and those of the blend, to the predictions."""
        pooled = self._pooled(outputs, x)
        if self.blend is not None:
            pooled = pooled * self.blend.network_weights + blended
        predictions = core.cat(
            [each.decode(pooled[:, place]) for each, place in with_places(self.targets)], 1
        )
        return predictions * x[:, -1:].double() if self.exposure else predictions

    def _pooled(self, outputs: Tensor, x: Tensor) -> Tensor:
        """A fold that held out a row's id has no say, unless all of them did."""
        if not (places := id_inputs(self.features)):
            return outputs.double().mean(dim=(1, 2))
        numbers, categories = self.ensemble.design.numbers, self.ensemble.categories
        knows = [categories.knows(place - numbers, x[:, place]).double() for place in places]
        known = core.stack(knows).sum(0)  # (rows, folds)
        weights = (known == known.amax(1, keepdim=True)).double().unsqueeze(-1)
        return (outputs.double().mean(2) * weights).sum(1) / weights.sum(1)

    def save(self, path: StrPath, settings: dict[str, Any]) -> None:
        """`settings` is JSON that `load` hands back."""
        metadata = {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "settings": settings,
            "columns": self.columns,
            "features": [
                each.plain_fields() if isinstance(each, ScoredFeature) else asdict(each)
                for each in self.features
            ],
            "targets": [{"predicts": _NAMES[type(each)], "target": asdict(each)} for each in self.targets],
            "design": asdict(self.ensemble.design),
            "reports": [asdict(each.without_cells()) for each in self.reports],
            "importances": self.importances,
            "members": [] if self.blend is None else self.blend.kinds,
        }
        weights = self.ensemble.state_dict() | ({} if self.average is None else {"average": self.average})
        if self.blend is not None:
            weights |= {f"blend.{name}": each for name, each in self.blend.state_dict().items()}
        for index, feature in enumerate(self.features):
            if isinstance(feature, ScoredFeature):
                arrays = feature.arrays().items()
                weights |= {f"scorers.{index}.{name}": core.from_numpy(each) for name, each in arrays}
        files.save(weights, path, metadata | {"checksum": checksum(metadata, weights)})

    @classmethod
    def load(cls, path: StrPath) -> tuple[Self, dict[str, Any]]:
        metadata = files.load_metadata(path)
        if not isinstance(metadata, dict) or metadata.get("format") != FORMAT:
            raise files.FileFormatError(
                f"{path} holds weights, but not how to read a table. "
                "Only `schuss train` and the estimators of schuss.tabular write that."
            )
        if (version := metadata.get("version")) not in range(1, FORMAT_VERSION + 1):
            raise files.FileFormatError(
                f"{path} is a table model of version {str(version)[:20]}, and this schuss reads up to "
                f"version {FORMAT_VERSION}. Upgrade schuss."
            )
        weights = files.load(path)
        stored = metadata.get("checksum")
        if (stored or version != 1) and stored != checksum(metadata, weights):
            raise files.FileFormatError(f"{path} is damaged: its checksum is wrong. Copy or save it again.")
        try:
            return cls._assembled(metadata, weights), dict(metadata["settings"])
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
            raise files.FileFormatError(
                f"{path} is damaged: its parts do not fit together ({str(error)[:200]})."
            ) from None

    @classmethod
    def _assembled(cls, metadata: dict[str, Any], weights: dict[str, Tensor]) -> Self:
        columns = {name: Kind(kind) for name, kind in metadata["columns"].items()}
        features: list[Feature] = [record(FEATURES[each["kind"]], each) for each in metadata["features"]]
        for index, feature in enumerate(features):
            if isinstance(feature, ScoredFeature):
                own = _taken(weights, f"scorers.{index}.")
                features[index] = feature.holding({name: each.numpy() for name, each in own.items()})
        stored = metadata.get("targets", [metadata])  # up to version 2 there was one, at the top
        targets = [record(_TARGETS[each["predicts"]], each["target"]) for each in stored]
        reports = [record(ColumnReport, each) for each in metadata.get("reports", ())]
        design = record(Design, metadata["design"])
        used = [(name, kind) for name, kind in columns.items() if kind is not Kind.IGNORE]
        require(
            sorted(used) == sorted((each.column, each.kind) for each in features), "it lists other columns"
        )
        require(features and all(each.is_sound for each in features), "a column cannot be encoded")
        require(features == in_order(features), "its columns are out of order")
        require(targets and all(each.is_sound for each in targets), "a target cannot be decoded")
        labels = [len(each.names) + 1 for each in features if isinstance(each, LabelFeature)]
        inputs = sum(each.width for each in features if each.kind is not Kind.EXPOSURE)
        sizes = inputs, labels, sum(each.outputs for each in targets)
        require(
            sizes == (design.inputs, design.categories, design.outputs), "the networks are for other columns"
        )
        bags = [each.width for each in features if isinstance(each, ScoredFeature)]
        require(sum(bags) == design.scores and set(bags) <= {design.outputs}, "scores are lost")
        average, importances = weights.pop("average", None), metadata.get("importances")
        own = _taken(weights, "blend.")
        ensemble = Ensemble.restored(design, weights)
        blend = Blend.restored(metadata["members"], own, design) if own else None
        model = cls(columns, features, targets, ensemble, reports, average, importances, blend)
        require(
            average is None or average.shape == (design.folds, 1, design.width + design.scores),
            "the average is misshapen",
        )
        require(
            importances is None or len([*map(float, importances)]) == len(model.inputs),
            "importances are lost",
        )
        return model


def _taken(weights: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Removes those under the `prefix`, and names them without it."""
    return {name.removeprefix(prefix): weights.pop(name) for name in [*weights] if name.startswith(prefix)}
