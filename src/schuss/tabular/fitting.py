"""The steps around the recipe: from answers to what it trains on, and from its networks to a model."""

from dataclasses import replace

import numpy as np

from schuss.ir.primitives import Array
from schuss.tabular import reasons
from schuss.tabular.aims import Aims
from schuss.tabular.answers import Answers, exposed
from schuss.tabular.model import TableModel, encode
from schuss.tabular.objective import Objective
from schuss.tabular.recipe import Labelled, Trained
from schuss.tabular.survey import Survey
from schuss.tabular.table import Table
from schuss.tabular.targets import CountTarget, MeanTarget, QuantileTarget, Target, with_places

_BALANCED_ROWS = 1 << 17


def labelled(found: Survey, table: Table, answers: list[Answers], notes: list[str]) -> Labelled:
    """With an exposure the networks learn a rate, in which each row counts as much as it was exposed."""
    if found.exposure is None:
        return Labelled(table, answers)
    exposures = found.exposure.read(table[found.exposure.column], notes)
    rates = [each.as_rates(exposures) for each in exposed(answers, found.exposure, table, notes)]
    return Labelled(table, rates, exposures)


def objective_for(aims: Aims, data: Labelled, rows: Array, validation: Labelled | None = None) -> Objective:
    is_weighted = data.is_weighted or (validation is not None and validation.is_weighted)
    return Objective(aims.targets(data.answers, rows, data.exposures), is_weighted)


def finished(found: Survey, trained: Trained, rows: Array) -> TableModel:
    """`rows` are those that it was trained on."""
    kinds, data = {report.name: report.kind for report in found.reports}, trained.data
    model = TableModel(
        kinds, trained.features, trained.targets, trained.ensemble, found.reports, blend=trained.blend
    )
    model = replace(model, targets=_balanced(model, data, rows))
    sample = np.random.default_rng(0).permutation(rows)[: reasons.SAMPLED_ROWS]
    model = reasons.with_importances(model, encode(model.features, data.table, [], sample, data.scores))
    return replace(model, features=[*model.features, found.exposure]) if found.exposure else model


def _balanced(model: TableModel, data: Labelled, rows: Array) -> list[Target]:
    """With which the predicted means for the `rows` add up to the true total."""
    targets = list(model.targets)
    if not any(type(each) in (MeanTarget, CountTarget) for each in targets):
        return targets
    if not any(isinstance(each, CountTarget) for each in targets):  # whose totals rest on few events
        rows = np.sort(np.random.default_rng(0).permutation(rows)[:_BALANCED_ROWS])
    means = model.predict(encode(model.features, data.table, [], rows, data.scores))
    for index, (target, place) in enumerate(with_places(model.targets)):
        answers = data.answers[index]
        own = rows[known := answers.known[rows]]
        if isinstance(target, MeanTarget) and not isinstance(target, QuantileTarget) and len(own):
            targets[index] = target.balanced(
                means[known, place], answers.values[own], answers.weights_of(own)
            )
    return targets
