"""A first look at a table: which columns become inputs, and which rows belong together."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from schuss.ir.primitives import Array
from schuss.tabular import names
from schuss.tabular.answers import Answers
from schuss.tabular.bags import ngrams
from schuss.tabular.bags.feature import BagFeature
from schuss.tabular.columns import FEW_VALUES, Labels, Quantities, interpret, read_labels, read_quantities
from schuss.tabular.dependence import SIGNIFICANT, Groups, effect_on_target
from schuss.tabular.features import (
    ColumnReport,
    ExposureFeature,
    Feature,
    LabelFeature,
    QuantityFeature,
    exposure_among,
    in_order,
    shown,
)
from schuss.tabular.ids import IdFinder, Verdict, are_rounded, codes_of
from schuss.tabular.pictures import paths
from schuss.tabular.pictures.feature import PictureFeature, PictureSettings
from schuss.tabular.spellings import folded
from schuss.tabular.table import CHOICES, Column, Kind, Table, TableError, counted, for_each, listed

AS_ASKED = "as asked"
_VOCABULARY, _LEAST_CATEGORIES = 12_000, 1000  # of the table, and of a column. Each costs time at every step
_FEW_SUBJECTS = 5
_UNCOVERED = 0.1  # of a column's rows
_LARGE_GROUP = 20  # rows: enough to learn from, even where the mean of the target shows no effect


class Survey(NamedTuple):
    reports: list[ColumnReport]  # in the table's order
    features: list[Feature]  # in the order of the networks' inputs
    groups: Groups | None

    @property
    def inputs(self) -> list[Feature]:
        return [each for each in self.features if each is not self.exposure]

    @property
    def pictures(self) -> list[PictureFeature]:
        return [each for each in self.features if isinstance(each, PictureFeature)]

    @property
    def notes(self) -> list[str]:
        """On the files that were read as gaps."""
        return [each.album.complaint() for each in self.pictures if each.album and each.album.faults]

    @property
    def exposure(self) -> ExposureFeature | None:
        return exposure_among(self.features)


class _Finding(NamedTuple):
    report: ColumnReport
    feature: Feature | None = None
    groups: Groups | None = None
    leak: float = 0.0  # how much of the target a random split would give away through these groups


def survey(
    table: Table,
    answers: Answers,
    kinds: Mapping[str, str],
    group: str | None = None,
    pictures: PictureSettings | None = None,
) -> Survey:
    """A column's kind is guessed unless `kinds` names it, and so is the column of groups. "" is none."""
    if unknown := [kind for kind in kinds.values() if kind not in CHOICES]:
        raise ValueError(f"A column's kind is one of {listed(CHOICES, 10)}, not {unknown[0]!r}.")
    asked = {table[str(name)].name: Kind(kind) for name, kind in kinds.items()}
    if len(exposures := [name for name, kind in asked.items() if kind is Kind.EXPOSURE]) > 1:
        raise TableError(f"A model has one exposure, and these are {listed(exposures)}.")
    group = group and table[group].name
    surveyor = _Surveyor(
        IdFinder(table), answers, group, len(table.columns) == 1, pictures or PictureSettings(), []
    )
    columns = [table[column.name] for column in table.columns]  # refuses twins
    # The order of the table's columns does not change the model.
    by_name = sorted(columns, key=lambda each: (each.name != group, folded(each.name)))
    findings = for_each(lambda column: surveyor.look_at(column, asked.get(column.name)), by_name)
    found = {each.report.name: each for each in _within_vocabulary(findings)}
    reports = [found[column.name].report for column in columns]
    features = [feature for name in sorted(found, key=folded) if (feature := found[name].feature)]
    if len(features) == len(exposures):
        reasons = "".join(f" {report.name!r} is left out: {report.details}." for report in reports[:5])
        raise TableError(f"There is no column to predict {answers.column!r} from.{reasons}")
    grouping = [each for name, each in found.items() if each.groups and group in (None, name)]
    groups = max(grouping, key=lambda each: each.leak).groups if grouping else None
    return Survey(reports, in_order(features), groups)


def _within_vocabulary(findings: list[_Finding]) -> list[_Finding]:
    """Cuts the longest lists of categories to one length, if together they are too long."""
    sizes = sorted(len(each.feature.names) for each in findings if isinstance(each.feature, LabelFeature))
    shares = ((_VOCABULARY - sum(sizes[:whole])) // (len(sizes) - whole) for whole in range(len(sizes)))
    most = max([_LEAST_CATEGORIES, *shares])

    def cut(finding: _Finding) -> _Finding:
        report, feature = finding.report, finding.feature
        if not isinstance(feature, LabelFeature) or len(feature.names) <= most:
            return finding
        report = replace(report, details=f"{report.details}; all but the {most:,} commonest read as one")
        return finding._replace(report=report, feature=replace(feature, names=feature.names[:most]))

    return list(map(cut, findings))


@dataclass(frozen=True)
class _Surveyor:
    ids: IdFinder
    answers: Answers
    group: str | None
    alone: bool  # the table has one column
    pictures: PictureSettings
    kept_ids: list[Groups]

    def look_at(self, column: Column, asked: Kind | None) -> _Finding:
        is_group = column.name == self.group
        if asked is Kind.IGNORE:
            return self._left_out(column, is_group)
        if column.declared is Kind.SPARSE:
            size = column.values.shape[1]
            report = ColumnReport(column.name, Kind.SPARSE, 0, counted(size, "column"))
            return _Finding(report, BagFeature(column.name, Kind.SPARSE, size))
        if asked is Kind.EXPOSURE:
            amounts = read_quantities(column, Kind.NUMBER)
            report = replace(_describe(column, Kind.NUMBER, amounts), kind=asked)
            return _Finding(report, ExposureFeature(column.name, unit=amounts.unit))
        if finding := self._pictures(column, asked):
            return finding
        kind, read = _interpreted(column, asked, is_group)
        report = _describe(column, kind, read)
        if report.gaps == len(column):
            return _ignored(report, "it is empty")
        if isinstance(read, Labels) and (
            asked is Kind.TEXT or (not (asked or is_group) and _is_text(column, read))
        ):
            report = replace(report, kind=Kind.TEXT, details=counted(len(read.names), "different text"))
            finding = _Finding(report, BagFeature(column.name, Kind.TEXT, 2 * ngrams.BUCKETS))
            is_id = is_group or names.is_id(column.name)
            return self._with_groups(finding, codes_of(read)) if is_id else finding
        if is_group and (asked is Kind.NUMBER or kind is Kind.DATE):
            return self._with_groups(self._input(report, read), codes_of(read))
        may_be_id = Kind.NUMBER not in (asked, column.declared) and not self.alone
        verdict = self.ids.verdict(column, read) if may_be_id else Verdict.NO
        if is_group or verdict is Verdict.ID:
            return self._id(report, read, asked)
        if verdict is Verdict.ID_OR_ATTRIBUTE:  # any true id goes first
            return self._with_groups(self._input(report, read), codes_of(read))._replace(leak=-math.inf)
        if isinstance(read, Labels) and read.mostly_unique and not (asked or column.declared):
            return _ignored(report, f"names or ids, with {len(read.names):,} different values")
        return self._input(report, read)

    def _pictures(self, column: Column, asked: Kind | None) -> _Finding | None:
        """Duplicates are a group, or else they would be scored as new. Names without files may be labels."""
        is_meant = (asked or column.declared) is Kind.IMAGE
        if not is_meant and (asked or not paths.names_pictures(column)):
            return None
        if not is_meant and paths.home_of(column) is None:
            if not (read := read_labels(column, Kind.CODE)).mostly_unique:
                return None
            places = " or ".join(map(str, paths.homes(column)))
            return _ignored(
                _describe(column, Kind.CODE, read), f"names of pictures; they are not in {places}"
            )
        feature, details = PictureFeature.surveyed(column, asked is Kind.IMAGE, self.pictures)
        assert feature.album is not None
        codes = feature.album.codes
        report = ColumnReport(column.name, Kind.IMAGE, int((codes < 0).sum()), details)
        return self._with_groups(_Finding(report, feature), codes)

    def _left_out(self, column: Column, is_group: bool) -> _Finding:
        """If it is an id, its rows still belong together."""
        texts, codes = column.distinct()
        gaps = np.array([not text for text in texts])[codes]
        finding = _Finding(ColumnReport(column.name, Kind.IGNORE, int(gaps.sum()), AS_ASKED))
        if is_group or names.is_id(column.name) or self.ids.has_repeated_measures(column, len(texts)):
            return self._with_groups(finding, np.where(gaps, -1, codes.astype(np.int64)))
        return finding

    def _input(self, report: ColumnReport, read: Quantities | Labels, is_id: bool = False) -> _Finding:
        rows = np.flatnonzero(self.answers.known)
        feature: Feature
        if isinstance(read, Quantities):
            feature = QuantityFeature.fit(read, rows)
        else:
            feature = replace(LabelFeature.fit(report.name, report.kind, read, rows), is_id=is_id)
            report = replace(report, details="an id: " * is_id + report.details)
        if not feature.width:
            return _ignored(report, "its training rows are all alike, or no category recurs in them")
        return _Finding(report, feature)

    def _id(self, report: ColumnReport, read: Quantities | Labels, asked: Kind | None) -> _Finding:
        """In a sorted file an id gives the target away, so it is never a quantity."""
        codes = codes_of(read)
        if codes.max() + 1 == (codes >= 0).sum():
            return self._with_groups(_ignored(report, "an id or a row number"), codes)
        grouping = self._may_be_groups(report.name, codes)
        if grouping and not asked and (flaw := self._why_no_input(codes)):
            return self._with_groups(_ignored(report, f"an id {flaw}"), codes)
        if isinstance(read, Quantities):
            column, read = read.column, read_labels(read.column, Kind.CATEGORY)
            report = _describe(column, Kind.CATEGORY, read)
        if grouping:
            self.kept_ids.append(Groups.of(report.name, codes, True))
        return self._with_groups(self._input(report, read, grouping), codes)

    def _may_be_groups(self, name: str, codes: Array) -> bool:
        """Or else they are categories, which new rows will have too."""
        count, few = int(codes.max()) + 1, _FEW_SUBJECTS if names.is_subject(name) else FEW_VALUES
        return name == self.group or (few < count < int((codes >= 0).sum()) and not names.is_closed_set(name))

    def _why_no_input(self, codes: Array) -> str | None:
        count, rows = int(codes.max()) + 1, int((codes >= 0).sum())
        effect, own = effect_on_target(codes, self.answers), Groups.of("", codes, True)
        if twin := next(filter(own.is_like, self.kept_ids), None):
            return f"that says the same as {twin.column!r}"
        if rows < 2 * count:
            return "that seldom recurs"
        if effect.share > 1 - 1e-6:
            return f"of {counted(count, 'group')}, within which the target never varies"
        if effect.p_value > SIGNIFICANT and rows < _LARGE_GROUP * count:
            return f"of {counted(count, 'group')}, which says little of the target"
        return None

    def _with_groups(self, finding: _Finding, codes: Array) -> _Finding:
        if not self._may_be_groups(finding.report.name, codes):
            return finding
        groups = Groups.of(finding.report.name, codes, isinstance(finding.feature, LabelFeature))
        repeats = 1 - (groups.codes.max() + 1) / len(codes)
        return finding._replace(groups=groups, leak=repeats * effect_on_target(codes, self.answers).share)


def _interpreted(column: Column, asked: Kind | None, is_group: bool) -> tuple[Kind, Quantities | Labels]:
    """Among ids, `C1043` beside `1042` is no slip, and every digit counts."""
    if not asked and not column.declared and (is_group or names.is_id(column.name)):
        numbers = read_quantities(column, Kind.NUMBER)
        has_text = numbers.strays.any() and not names.is_occasion(column.name)
        if (has_text and len(column.values) > FEW_VALUES) or are_rounded(numbers.readings[0]):
            asked = Kind.CATEGORY
    return interpret(column, asked)


def _is_text(column: Column, read: Labels) -> bool:
    """Several words to a cell, and too many cells that come only once for a category to cover them."""
    if column.declared or len(texts := read.names) <= 2 * FEW_VALUES or not ngrams.is_prose(texts):
        return False
    once = (np.bincount(read.codes) == 1).sum()
    return read.mostly_unique or (once > _UNCOVERED * (~read.gaps).sum() and not names.is_id(column.name))


def _ignored(report: ColumnReport, reason: str) -> _Finding:
    return _Finding(replace(report, kind=Kind.IGNORE, details=reason))


def _describe(column: Column, kind: Kind, read: Quantities | Labels) -> ColumnReport:
    if isinstance(read, Labels):
        details = [listed(read.recurring_names, 4), *read.merges()]
        return ColumnReport(column.name, kind, int(read.gaps.sum()), "; ".join(details))
    details = []
    if read.understood.any():
        ends = np.nanmin(values := read.values()), np.nanmax(values)
        details.append(" to ".join(shown(end, kind) for end in ends))
    if read.strays.any():
        details.append(f"{listed(column.texts(read.strays), 3)} read as gaps")
    return ColumnReport(column.name, kind, int((~read.understood).sum()), "; ".join(details))
