"""What the subcommands do for pictures alone."""

import base64
import io
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from schuss.command.scores import figure
from schuss.ir.primitives import Array
from schuss.tabular.answers import Answers
from schuss.tabular.assessment import Assessment
from schuss.tabular.model import TableModel, encode
from schuss.tabular.pictures import decoding
from schuss.tabular.pictures.feature import PictureFeature
from schuss.tabular.pictures.paths import files_of
from schuss.tabular.sources.folders import Sorted
from schuss.tabular.splits import HeldOut, as_given
from schuss.tabular.survey import Survey
from schuss.tabular.table import Column, Places, Table, TableError, counted, listed
from schuss.tabular.targets import ClassTarget, MeanTarget

_MISTAKES, _THUMBNAIL = 18, 192
_LEFT_OUT = "Such pictures are left out."


def split(
    folder: Sorted, found: Survey, answers: Answers, notes: list[str]
) -> tuple[list[Answers], list[HeldOut]]:
    """Leaves out the files that cannot be read, and holds out the folder's own test pictures, if any."""
    album = found.pictures[0].album
    assert album is not None
    known = album.codes >= 0
    answers = replace(answers, known=known, reason="by the names of the folders")
    notes += [_LEFT_OUT] if album.faults else []
    if folder.test_folder is None or not (known & folder.is_test).any():
        return [answers], []
    if (leaks := known & ~folder.is_test & np.isin(album.codes, album.codes[folder.is_test])).any():
        files = folder.table.columns[0].texts(leaks)
        copies = f"{counted(len(files), 'picture')} that {folder.test_folder!r} has too"
        notes.append(f"Left out {copies}: {listed(files, 3)}.")
    answers = replace(answers, known=known & ~leaks)
    return [answers], [as_given(answers, folder.is_test, album.codes, folder.test_folder)]


def only_input(model: TableModel, data: Path) -> PictureFeature:
    first, *others = model.features
    if others or not isinstance(first, PictureFeature):
        raise TableError(
            f"{data} is no table, and the model needs one with the columns {listed(model.needs, 20)}."
        )
    return first


def readable(model: TableModel, table: Table) -> tuple[Table, Array]:
    """The rows of a folder whose files can be read, and their encoded inputs."""
    (feature,) = model.features
    assert isinstance(feature, PictureFeature)
    scores, album = feature.scores_with_album(table.columns[0], np.arange(len(table)))
    if not len(rows := np.flatnonzero(album.codes >= 0)):
        raise TableError(album.complaint())
    table.notes += [album.complaint(), _LEFT_OUT] if album.faults else []
    x = encode(model.features, table, [], rows, {feature.column: scores})
    places = Places("row", rows + 1)
    columns = [replace(each, codes=each.distinct()[1][rows], places=places) for each in table.columns]
    return Table(columns, table.notes), x


class Mistake(NamedTuple):
    pictures: list[tuple[str, str | None]]  # each cell, and its thumbnail as a URL
    truth: str
    prediction: str


def worst_mistakes(assessment: Assessment, table: Table) -> list[Mistake]:
    features = [each for each in assessment.model.features if isinstance(each, PictureFeature)]
    mistakes, target = [], assessment.target
    for place in assessment.worst_mistakes(_MISTAKES) if features else ():
        truth, predictions = assessment.truth[place], assessment.predictions[place]
        if isinstance(target, ClassTarget):
            names = [*map(str, target.classes), "of an unknown class"]
            verdict = names[truth], f"{names[predictions.argmax()]} ({predictions.max():.0%})"
        else:
            assert isinstance(target, MeanTarget)
            verdict = figure(truth), figure(target.central(predictions[None])[0])
        row = assessment.rows[place]
        mistakes.append(Mistake([_shown(each, table[each.column], row) for each in features], *verdict))
    return mistakes


def _shown(feature: PictureFeature, column: Column, row: int) -> tuple[str, str | None]:
    """The thumbnail is made from the pixels, so nothing else of the file gets into the page."""
    (cell,) = column.texts([row])
    (file,) = files_of(column, [cell])
    with suppress(decoding.UnreadableError), decoding.quietly():
        if file:
            picture, encoded = decoding.upright(file, _THUMBNAIL, feature.levels), io.BytesIO()
            picture.info.clear()
            picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
            picture.save(encoded, "JPEG", quality=90)
            return cell, f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
    return cell or "no picture", None
