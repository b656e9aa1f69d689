"""Gathers a column's cells as they are read, in a few bytes each."""

import re
from array import array
from collections import defaultdict
from collections.abc import Sequence
from itertools import count

import numpy as np

from schuss.ir.primitives import Array
from schuss.tabular.spellings import DecimalMark, plain_numbers
from schuss.tabular.table import factorize

_MANY_TEXTS = 1000
_NO_QUANTITY = re.compile(
    r"\s*(0\d|\d{16})"
)  # postal codes and long ids, which a number would not spell again


class Cells:
    """Each different text is kept once. Where there are many, and all are plain, only their numbers are."""

    def __init__(self, decimal: DecimalMark | None, is_text: bool) -> None:
        self._decimal = decimal
        self._index: dict[str, int] = defaultdict(count().__next__)
        self._codes = array("i")
        self._numbers: array[float] | None = None
        self._is_text = is_text  # for good
        self.is_spoiled = False  # text came after the spellings were given up

    def add(self, texts: Sequence[str]) -> None:
        if len(self._index) > _MANY_TEXTS and not self._is_text:
            self._try_numbers()
        if self._numbers is not None:
            numbers = None if self.is_spoiled else plain_numbers(texts, self._decimal)
            if numbers is None or ((numbers >= 2**53).any() and any(map(_NO_QUANTITY.match, texts))):
                self._numbers, self.is_spoiled = array("d"), True
            else:
                self._numbers.frombytes(numbers.tobytes())
            return
        self._codes.extend(map(self._index.__getitem__, texts))

    def _try_numbers(self) -> None:
        texts = list(self._index)
        numbers = None if any(map(_NO_QUANTITY.match, texts)) else plain_numbers(texts, self._decimal)
        if numbers is None:
            self._is_text = True
        else:
            self._numbers = array("d", numbers[np.asarray(self._codes)].tobytes())
            self._index, self._codes = {}, array("i")

    def finish(self) -> tuple[Array, Array | None]:
        """A `Column`'s values and codes."""
        if self._numbers is not None:
            return np.asarray(self._numbers), None
        texts, codes = list(self._index), np.asarray(self._codes)
        self._index = {}
        if any(text != text.strip() for text in texts):
            texts, merged = factorize(map(str.strip, texts))
            codes = merged[codes]
        return np.array(texts, np.dtypes.StringDType()), codes.astype(np.min_scalar_type(len(texts)))


def gathered(texts: Sequence[str]) -> tuple[Array, Array | None]:
    cells = Cells(None, is_text=True)
    cells.add(texts)
    return cells.finish()
