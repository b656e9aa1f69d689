"""Encoding for a service that predicts a row at a time, where the work for each column would dominate."""

from collections.abc import Sequence

import numpy as np

from schuss import core
from schuss.ir.primitives import Array
from schuss.tabular.features import GAP, Feature, LabelFeature, QuantityFeature, squashed, with_inputs
from schuss.tabular.spellings import LARGEST, spell
from schuss.tabular.table import Kind

MOST_ROWS = 16
_PLAIN = {int, float}


class FewRows:
    """Takes all plain numbers at once, and looks up the spellings that training saw."""

    def __init__(self, columns: Sequence[str], features: Sequence[Feature]) -> None:
        self._features, self._width = features, sum(each.width for each in features)
        places = {name: place for place, name in enumerate(columns)}
        slots = [(each, places[each.column], inputs.start) for each, inputs in with_inputs(features)]
        numbers = [
            ((place, start), (each.centres[0], each.scales[0], GAP * each.knows_gaps))
            for each, place, start in slots
            if isinstance(each, QuantityFeature) and each.kind is Kind.NUMBER and not each.unit
        ]
        self._places, self._inputs = np.array([each for each, _ in numbers], int).reshape(-1, 2).T
        self._centres, self._scales, self._gaps = (
            np.array([each for _, each in numbers]).reshape(-1, 3).T.copy()
        )
        self._labels = [
            (place, start, each.codes_of([*each.names, *each.variants, ""]))
            for each, place, start in slots
            if isinstance(each, LabelFeature)
        ]

    def encode(self, cells: Array) -> tuple[Array, list[tuple[Feature, slice]]]:
        """The inputs for a matrix of objects, and the features that it leaves to be read in full."""
        x = np.full((len(cells), self._width), np.nan, np.float32)
        numbers = [cell if type(cell) in _PLAIN else np.inf for cell in cells[:, self._places].flat]
        values = np.array(numbers, np.float64).reshape(len(cells), -1)
        values[odd := abs(values) >= LARGEST] = 0
        inputs = squashed(core.from_numpy((values - self._centres) * self._scales)).numpy()
        x[:, self._inputs] = np.where(odd, np.nan, np.where(np.isnan(values), self._gaps, inputs))
        for row, own in zip(x, cells.tolist(), strict=True):
            for place, start, codes in self._labels:
                row[start] = codes.get(spell(own[place]).strip(), np.nan)
        if not (left := set(np.nonzero(np.isnan(x))[1].tolist())):
            return x, []
        return x, [(each, inputs) for each, inputs in with_inputs(self._features) if inputs.start in left]
