"""Whether rows depend on each other: within groups, or over time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from schuss.ir.primitives import Array
from schuss.tabular import names
from schuss.tabular.answers import Answers
from schuss.tabular.columns import Labels, interpret
from schuss.tabular.features import Feature, QuantityFeature
from schuss.tabular.model import encode
from schuss.tabular.scoring.feature import ScoredFeature
from schuss.tabular.table import LABEL_KINDS, Column, Kind, Table, TableError

SIGNIFICANT = 1e-3
_MOST_CLASSES = 8
_PERIODS, _LEAST_ROWS, _MOST_ROWS = 5, 30, 10_000  # in the test for drift
_NEIGHBOURS = 3
_GIVEN_AWAY = 0.04  # the share of the target's variance that such a column leaves
_YEARS, _UNIX_SECONDS = (1600, 2200), (1e8, 1e19)  # or finer units


class Groups(NamedTuple):
    """Rows that belong together, as a patient's visits do."""

    column: str
    codes: Array  # of each row. One that lacks an id is a group of its own
    is_input: bool  # the model tells the groups that it knows apart

    @classmethod
    def of(cls, column: str, codes: Array, is_input: bool) -> "Groups":
        """In `codes`, a gap is -1."""
        return cls(column, np.where(codes < 0, codes.max() + np.cumsum(codes < 0), codes), is_input)

    def is_like(self, other: "Groups") -> bool:
        """Whether both put the same rows together."""
        pairs = self.codes * (other.codes.max() + 1) + other.codes
        return len({len(np.unique(each)) for each in (self.codes, other.codes, pairs)}) == 1


class Time(NamedTuple):
    column: str
    kind: Kind  # a date or a number
    values: Array  # of each row, NaN for a gap


class Effect(NamedTuple):
    """From an analysis of variance."""

    share: float  # of the variance that lies between the blocks, beyond chance
    p_value: float


def effect_on_target(codes: Array, answers: Answers) -> Effect:
    rows = np.flatnonzero(answers.known & (codes >= 0))
    return _effect(codes[rows], _signals(answers, rows))


def _signals(answers: Answers, rows: Array) -> list[Array]:
    """The target as numbers without outliers."""
    values = answers.values[rows]
    if not answers.classes:
        return [ranks(values)]
    commonest = np.argsort(-np.bincount(values), kind="stable")[:_MOST_CLASSES]
    return [(values == each).astype(np.float64) for each in commonest]


def ranks(values: Array) -> Array:
    """From 0 to 1. Equal values share one."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - counts / 2)[codes] / len(values))


def _effect(blocks: Array, signals: Sequence[Array]) -> Effect:
    """The mean share over the signals, and the least p-value with Bonferroni's correction."""
    from scipy.special import fdtrc

    _, blocks, sizes = np.unique(blocks, return_inverse=True, return_counts=True)
    between, within = len(sizes) - 1, len(blocks) - len(sizes)  # degrees of freedom
    if min(between, within) < 1 or not (signals := [each for each in signals if np.ptp(each)]):
        return Effect(0.0, 1.0)
    left = np.array(
        [np.var(each - (np.bincount(blocks, each) / sizes)[blocks]) / np.var(each) for each in signals]
    ).clip(1e-12, 1)
    p_values = fdtrc(between, within, (1 - left) / between / (left / within))
    return Effect(float(1 - left.mean() * (between + within) / within), float(p_values.min() * len(signals)))


def find_time(table: Table, features: Sequence[Feature], answers: Answers, name: str | None) -> Time | None:
    """It is guessed unless the `name` is given. "" is none."""
    if not name:
        return _find_drift(table, features, answers) if name is None else None
    column = table[name]
    return _read_time(column, next((each.kind for each in features if each.column == column.name), None))


def _read_time(column: Column, kind: Kind | None) -> Time:
    kind, read = interpret(column, None if kind in LABEL_KINDS else kind)
    if isinstance(read, Labels):
        raise TableError(f"Column {column.name!r} holds neither dates nor numbers, so it cannot be the time.")
    return Time(column.name, kind, read.values())


def _find_drift(table: Table, features: Sequence[Feature], answers: Answers) -> Time | None:
    """The time with which the target drifts most, if it does: in its level, or in how it follows a number."""
    numbers = [each for each in features if isinstance(each, QuantityFeature)]
    kinds = {each.column: each.kind for each in features}
    times = [time for each in table.columns if (time := _as_time(each, kinds.get(each.name))) is not None]
    if not times:
        return None
    rows = np.random.default_rng(0).permutation(np.flatnonzero(answers.known))[:_MOST_ROWS]
    signals = _signals(answers, rows)
    if others := [each for each in numbers if each.column not in {time.column for time in times}]:
        target = signals[0] - signals[0].mean()
        signals += [target * (each - each.mean()) for each in encode(others, table, [], rows).T]

    def drift(time: Time) -> Effect:
        dated = ~np.isnan(values := time.values[rows])
        if dated.sum() < max(_LEAST_ROWS, len(rows) / 2):
            return Effect(0.0, 1.0)
        places, known = ranks(values[dated]), [each[dated] for each in signals]
        effect = _effect((places * _PERIODS).astype(int), known)
        if effect.p_value >= SIGNIFICANT and _is_series(time.values):  # it may wander, and yet come back
            return _effect((places * len(places) / _NEIGHBOURS).astype(int), known[:1])
        return effect

    drifting = [(effect.share, time) for time in times if (effect := drift(time)).p_value < SIGNIFICANT]
    return max(drifting, key=lambda pair: pair[0])[1] if drifting else None


def _is_series(times: Array) -> bool:
    """A row for each moment, at even steps but for the likes of weekends."""
    steps = np.diff(np.sort(times))
    return bool(steps.min() > 0 and np.quantile(steps, 0.1) > np.median(steps) / 2)


def _as_time(column: Column, kind: Kind | None) -> Time | None:
    """Dates; or numbers under a name of time that are years, Unix times, or a count with a row for each.

    A column that is no input has no `kind`, and may still be the time.
    """
    dated = Kind.DATE in (kind, column.declared) or (kind is None and names.is_occasion(column.name))
    if names.is_birth(column.name) or kind in LABEL_KINDS or not (dated or names.is_time(column.name)):
        return None
    try:
        time = _read_time(column, kind)
    except TableError:
        return None
    distinct = np.unique(time.values[~np.isnan(time.values)])
    if len(distinct) < _PERIODS or not (time.kind is Kind.DATE or names.is_time(column.name)):
        return None
    on_a_calendar = any(low <= distinct[0] and distinct[-1] <= high for low, high in (_YEARS, _UNIX_SECONDS))
    counts_rows = len(distinct) == len(column) and np.median(np.diff(distinct)) == 1
    return time if time.kind is Kind.DATE or on_a_calendar or counts_rows else None


def giveaways(
    table: Table, features: Sequence[Feature], answers: Answers, groups: Groups | None
) -> list[str]:
    """The columns that alone all but fix the target: sorted by one, neighbouring rows agree on it.

    One row stands for each group, or else any attribute of the groups would seem to.
    """
    rows = np.random.default_rng(0).permutation(np.flatnonzero(answers.known))[:_MOST_ROWS]
    if groups:
        rows = rows[np.sort(np.unique(groups.codes[rows], return_index=True)[1])]
    signals = np.array(_signals(answers, rows))
    if len(rows) < _LEAST_ROWS or not (by_chance := 2 * signals.var(axis=1).sum()):
        return []
    found = []
    for feature in (each for each in features if not isinstance(each, ScoredFeature)):
        order = np.argsort(feature.read(table[feature.column], [])[rows], kind="stable")
        if np.square(np.diff(signals[:, order])).mean(axis=1).sum() < _GIVEN_AWAY * by_chance:
            found.append(feature.column)
    return found
