"""The design matrix of a linear or kernel model: standardised numbers, and flags for gaps and categories."""

from enum import IntEnum
from typing import Self

import numpy as np

from schuss import core
from schuss.core import Tensor
from schuss.ir.primitives import Array
from schuss.tabular.features import BOUND, GAP
from schuss.tabular.members.member import Member, Sample

MOST_FLAGS = 400  # for the commonest categories of all columns
_REACH = 4.0  # a number counts up to so many times its range beyond it


class Scale(IntEnum):
    SQUASHED = 0  # as the networks see a number
    LOGARITHMIC = 1  # far from the median
    LINEAR = 2


class Terms(Member):
    codes: Tensor  # that each flag stands for. The flags follow the numbers
    lows: Tensor
    highs: Tensor
    centres: Tensor
    factors: Tensor

    def __init__(self, scale: Array, **arrays: Array) -> None:
        super().__init__(scale=scale, **arrays)
        self._scale = Scale(int(scale))

    @classmethod
    def of(cls, sample: Sample, scale: Scale) -> tuple[Self, Array]:
        """With the sample's design matrix."""
        x, numbers = sample.x, sample.numbers
        flagged, codes = common_codes(sample)
        values = _unsquashed(core.from_numpy(x[:, :numbers]).double(), scale).numpy()
        matrix = np.hstack([values, x[:, flagged] == codes])
        centres, deviations = matrix.mean(axis=0), values.std(axis=0)
        factors = np.append(1 / np.where(deviations > 1e-9, deviations, np.inf), np.ones(len(codes)))
        reach = _REACH * np.ptp(values, axis=0)
        terms = cls(
            scale=np.array(scale),
            sources=np.append(np.arange(numbers), flagged),
            codes=codes,
            lows=values.min(axis=0) - reach,
            highs=values.max(axis=0) + reach,
            centres=centres,
            factors=factors,
            average=np.zeros(len(centres)),
        )
        matrix -= centres
        return terms, np.multiply(matrix, factors, out=matrix)

    @property
    def arrays(self) -> dict[str, Array]:
        return {name: each.numpy() for name, each in self.state_dict().items()}

    def embed(self, x: Tensor) -> Tensor:
        numbers, parts = len(self.lows), []
        if numbers:
            values = _unsquashed(x[:, :numbers].double(), self._scale)
            parts.append(core.minimum(core.maximum(values, self.lows), self.highs))
        if len(self.codes):
            parts.append((x.index_select(1, self.sources[numbers:]) == self.codes).double())
        return (core.cat(parts, 1) - self.centres) * self.factors


def common_codes(sample: Sample) -> tuple[Array, Array]:
    """The inputs and the values of the commonest gaps and categories."""
    gaps = (sample.x[:, : sample.numbers] == GAP).sum(axis=0)
    found = [(count, place, GAP) for place, count in enumerate(gaps)]
    for place in range(sample.numbers, sample.x.shape[1]):
        counts = np.bincount(sample.x[:, place].astype(np.int64))
        found += [(counts[code], place, code) for code in np.argsort(-counts, kind="stable")[:MOST_FLAGS]]
    kept = sorted((each for each in found if each[0] > 1), reverse=True)[:MOST_FLAGS]
    return np.array([each[1] for each in kept], np.int64), np.array([each[2] for each in kept], np.float32)


def _unsquashed(inputs: Tensor, scale: Scale) -> Tensor:
    """A gap becomes the median."""
    inputs = core.where(inputs > (BOUND + GAP) / 2, 0.0, inputs)
    if scale is Scale.SQUASHED:
        return inputs
    values = inputs / (1 - (inputs / BOUND).square()).clamp(min=1e-7).sqrt()
    if scale is Scale.LINEAR:
        return values
    sizes = (values.abs() + (values.square() + 1).sqrt()).log()  # asinh, which onnxruntime lacks for doubles
    return core.where(values < 0, -sizes, sizes)
