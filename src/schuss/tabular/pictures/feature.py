"""A column of pictures, and its scores."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from schuss import core
from schuss.files.atomic import StrPath
from schuss.ir.primitives import Array
from schuss.tabular.pictures import decoding, paths
from schuss.tabular.pictures.album import Album, read_album
from schuss.tabular.pictures.network import FEATURES, STRIDE, MobileNet
from schuss.tabular.pictures.weights import pretrained
from schuss.tabular.scoring.feature import ScoredFeature
from schuss.tabular.table import Column, Kind, TableError, counted
from schuss.train import predict

_LEAST_SIDE, _MOST_SIDE = 2 * STRIDE, 7 * STRIDE  # the latter is what the network was trained on
_MOST_ENLARGEMENT = 4
_PIXELS_PER_SECOND = 4e6  # through the network: half of what one core manages
_SHRINKAGE = 0.1  # of the features' deviations towards their mean, since some hardly ever differ from zero


class PictureSettings(NamedTuple):
    weights: StrPath | None = None
    time_limit: float | None = None
    progress: bool = False


class Scorer(NamedTuple):
    network: MobileNet
    means: Array  # of its features, for a row that has no picture
    weights: Array  # (features, outputs)
    offsets: Array  # (outputs,)

    def scores(self, squares: Array) -> Array:
        """Less the offsets."""
        return np.asarray(np.einsum("pf,fo->po", predict(self.network, squares) - self.means, self.weights))


@dataclass(frozen=True)
class PictureFeature(ScoredFeature):
    column: str
    kind: Kind
    side: int  # of the square that each picture is stretched to
    levels: list[float] | None  # as in `decoding.Look`
    faults_are_gaps: bool  # or else a file that cannot be read is an error
    width: int = 1
    scorer: Scorer | None = field(default=None, compare=False)
    album: Album | None = field(default=None, compare=False)  # the table's features, until it is trained

    held_apart: ClassVar = "scorer", "album"

    @classmethod
    def surveyed(cls, column: Column, asked: bool, settings: PictureSettings) -> tuple[Self, str]:
        """With its album, and a description for the user."""
        if not (files := [each for each in paths.files_of(column, column.distinct()[0]) if each]):
            raise TableError(f"Column {column.name!r} is empty, so it has no pictures.")
        look, network = decoding.look_of(files), pretrained(settings.weights)
        side, rows = _side_for(look, len(files), settings.time_limit), np.arange(len(column))
        album = read_album(column, rows, side, look.levels, partial(predict, network), settings.progress)
        if album.faults and not asked and column.declared is not Kind.IMAGE:
            in_file, name = column.conventions.in_file, column.name
            option = f"--column {f'{name}=image'!r}" if in_file else f"kinds={{{name!r}: 'image'}}"
            raise _objection(column, album, f"Correct them, or pass {option} to read them as gaps.")
        scorer = Scorer(network, *[np.zeros(0, np.float32)] * 3)
        feature = cls(
            column.name, Kind.IMAGE, side, look.levels, asked and bool(album.faults), 1, scorer, album
        )
        different, present = len(album.outputs) - 1, int((album.codes >= 0).sum())
        copies = f" and {counted(present - different, 'duplicate')}" * (present > different)
        sizes = f"about {look.width} x {look.height}, read at {side} x {side}"
        return feature, f"{counted(different, 'picture')}{copies}, {sizes}"

    @property
    def is_sound(self) -> bool:
        if self.scorer is None or not all(np.isfinite(each).all() for each in self.scorer[1:]):
            return False
        shapes = [each.shape for each in self.scorer[1:]]
        return (
            shapes == [(FEATURES,), (FEATURES, self.width), (self.width,)]
            and self.side in range(_LEAST_SIDE, _MOST_SIDE + 1, STRIDE)
            and (self.levels is None or (len(self.levels) == 2 and self.levels[0] < self.levels[1]))
        )

    def as_matrix(self, column: Column, rows: Array, outputs: int) -> tuple[Self, Array]:
        """Standardised, so that the mean row has length 1. A row without a picture has the mean features."""
        assert self.scorer is not None and self.album is not None
        matrix, present = self.album.outputs[codes := self.album.codes[rows]], codes >= 0
        count = max(1, present.sum())
        means = (matrix.sum(axis=0, dtype=np.float64) / count).astype(np.float32)
        np.subtract(matrix, means, out=matrix, where=present[:, None])
        deviations = np.sqrt(np.einsum("pf,pf->f", matrix, matrix) / count)
        scales = 1 / (deviations + _SHRINKAGE * deviations.mean() + 1e-6)
        scales = (scales / max(1.0, float(np.linalg.norm(deviations * scales)))).astype(np.float32)
        matrix *= scales
        return replace(self, scorer=self.scorer._replace(means=means, weights=scales[:, None])), matrix

    def weighing(self, weights: Array, offsets: Array) -> Self:
        assert self.scorer is not None
        scorer = self.scorer._replace(weights=self.scorer.weights * weights, offsets=offsets)
        return replace(self, width=len(offsets), scorer=scorer, album=None)

    def scores(self, column: Column, rows: Array, notes: list[str]) -> Array:
        scores, album = self.scores_with_album(column, rows)
        if album.faults and not self.faults_are_gaps:
            raise _objection(column, album, "Correct them, or empty their cells.")
        if album.faults and not column.conventions.in_file:
            warnings.warn(album.complaint(), stacklevel=2)
        notes += [album.complaint()] if album.faults else []
        if gaps := int((album.codes < 0).sum()):
            notes.append(f"Column {column.name!r} has {counted(gaps, 'row')} without a picture.")
        return scores

    def scores_with_album(self, column: Column, rows: Array) -> tuple[Array, Album]:
        assert self.scorer is not None
        album = read_album(column, rows, self.side, self.levels, self.scorer.scores)
        return album.outputs[album.codes] + self.scorer.offsets, album

    def arrays(self) -> dict[str, Array]:
        assert self.scorer is not None
        own = self.scorer._asdict()
        return {
            f"network.{name}": each.numpy() for name, each in own.pop("network").state_dict().items()
        } | own

    def holding(self, arrays: Mapping[str, Array]) -> Self:
        weights = {name.removeprefix("network."): core.from_numpy(each) for name, each in arrays.items()}
        parts: list[Any] = [MobileNet.holding(weights), *(arrays[name] for name in Scorer._fields[1:])]
        return replace(self, scorer=Scorer(*parts))


def _objection(column: Column, album: Album, cure: str) -> TableError:
    return TableError(f"In column {column.name!r}, {album.complaint()} {cure}")


def _side_for(look: decoding.Look, count: int, time_limit: float | None) -> int:
    """The network sees more in a tiny picture that is enlarged. It may take half of the time."""
    side = _MOST_ENLARGEMENT * math.sqrt(look.width * look.height)
    affordable = math.sqrt((time_limit or math.inf) / 2 * _PIXELS_PER_SECOND / count)
    return max(_LEAST_SIDE, int(min(side, affordable, _MOST_SIDE)) // STRIDE * STRIDE)
