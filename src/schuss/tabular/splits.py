"""Which rows are held out, so that a score on them holds for rows that are yet to come."""

from collections.abc import Sequence
from enum import StrEnum, auto
from typing import NamedTuple

import numpy as np

from schuss.ir.primitives import Array
from schuss.tabular.answers import Answers
from schuss.tabular.dependence import Groups, Time, ranks
from schuss.tabular.features import shown
from schuss.tabular.table import TableError, counted
from schuss.train.data.split import split_rows

_MIN_ROWS = 10
_SHARE, _SECOND_SHARE = 0.2, 0.125  # the second is for rows at random, beside another split
_MOST_ROWS = 50_000
_PERIODS = 4  # errors that are close in time are alike, so only long periods count as independent


class Split(StrEnum):
    RANDOM = auto()
    NEW_GROUPS = auto()
    KNOWN_GROUPS = auto()
    LATEST = auto()
    GIVEN = auto()


class HeldOut(NamedTuple):
    split: Split
    description: str  # follows "40 rows"
    rows: Array
    units: Array  # for each of them. Rows of different units are independent


def hold_out(
    answers: Answers, groups: Groups | None, time: Time | None, seed: int, others: Sequence[Answers] = ()
) -> list[HeldOut]:
    """Sets that share no row: the latest, whole groups among the rest, and rows at random among the rest.

    Their rows have a value for the `others` among the targets too.
    """
    targets = [answers, *others]
    rows = np.flatnonzero(np.all([each.known for each in targets], axis=0))
    if len(rows) < (least := max(_MIN_ROWS, 2 * len(answers.classes or ()))):
        wanted = " and ".join(repr(each.column) for each in targets)
        why = ", two for each class" if least > _MIN_ROWS else ""
        raise TableError(
            f"The table has {counted(len(rows), 'row')} with a value for {wanted}. "
            f"Training and scoring need at least {least:,}{why}."
        )
    sets = []
    if time:
        sets.append(_latest(rows, time))
        rows = np.setdiff1d(rows, sets[-1].rows, assume_unique=True)
    if groups:
        sets.append(_new_groups(rows, answers, groups, seed))
        rows = np.setdiff1d(rows, sets[-1].rows, assume_unique=True)
    if not groups or groups.is_input:
        sets.append(_at_random(rows, answers, groups, _SECOND_SHARE if sets else _SHARE, seed))
    return [each for each in sets if len(each.rows)]


def as_given(answers: Answers, mask: Array, copies: Array, name: str) -> HeldOut:
    """The rows that their owner set aside under a `name`. Rows that are alike have one code in `copies`."""
    if (count := int((answers.known & ~mask).sum())) < _MIN_ROWS:
        raise TableError(f"There are {counted(count, 'row')} beside {name!r}. Training needs {_MIN_ROWS}.")
    rows = np.flatnonzero(answers.known & mask)
    return HeldOut(Split.GIVEN, f"in {name!r}", rows, copies[rows])


def _latest(rows: Array, time: Time) -> HeldOut:
    """Rows of one moment stay together."""
    dated = rows[~np.isnan(time.values[rows])]
    moments, counts = np.unique(time.values[dated], return_counts=True)
    if len(moments) < 2 or len(rows) - counts[-1] < _MIN_ROWS / 2:
        raise TableError(f"Column {time.column!r} has too few rows before its latest time to train on.")
    from_then_on = np.cumsum(counts[::-1])[::-1]
    start = 1 + np.abs(from_then_on[1:] - min(_SHARE * len(dated), _MOST_ROWS)).argmin()
    held = dated[time.values[dated] >= moments[start]]
    description = f"with the latest {time.column!r}, from {shown(moments[start], time.kind)} on"
    periods = (ranks(time.values[held]) * _PERIODS).astype(np.int64)
    return HeldOut(Split.LATEST, description, held, periods if np.ptp(periods) else held)


def _new_groups(rows: Array, answers: Answers, groups: Groups, seed: int) -> HeldOut:
    _, codes = np.unique(groups.codes[rows], return_inverse=True)
    if (count := int(codes.max()) + 1) < 3:
        raise TableError(
            f"Column {groups.column!r} has {counted(count, 'group')} to train and score on, and that "
            "takes 3. Pass --group '' to split by rows."
        )
    labels = None
    if answers.classes:  # a group counts as of its rarest class
        rarity = np.argsort(np.argsort(np.bincount(answers.values[rows]), kind="stable"))
        labels = np.full(count, len(rarity))
        np.minimum.at(labels, codes, rarity[answers.values[rows]])
    for_an_interval = 3 if count >= 9 else min(2, count - 2)
    wanted = max(for_an_interval, round(count * min(_SHARE, _MOST_ROWS / len(rows))))
    held = rows[np.isin(codes, split_rows(count, wanted, seed, labels)[1])]
    description = f"of {counted(wanted, 'new group')} by {groups.column!r}"
    return HeldOut(Split.NEW_GROUPS, description, held, groups.codes[held])


def _at_random(rows: Array, answers: Answers, groups: Groups | None, share: float, seed: int) -> HeldOut:
    """Each class is shared out evenly, and is trained on."""
    labels = answers.values[rows] if answers.classes else None
    kept, held = (
        rows[each] for each in split_rows(len(rows), min(round(share * len(rows)), _MOST_ROWS), seed, labels)
    )
    if not groups:
        return HeldOut(Split.RANDOM, "drawn at random", held, held)
    held = held[np.isin(groups.codes[held], groups.codes[kept])]
    return HeldOut(Split.KNOWN_GROUPS, f"of known groups by {groups.column!r}", held, groups.codes[held])
