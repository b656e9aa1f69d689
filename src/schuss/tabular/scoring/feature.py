"""What the columns that get scores have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from schuss.ir.primitives import Array
from schuss.tabular.scoring.ridge import Matrix
from schuss.tabular.table import Column, Kind


class ScoredFeature(ABC):
    column: str
    kind: Kind
    width: int  # once trained, the networks' outputs

    held_apart: ClassVar[tuple[str, ...]]  # the fields that are no JSON

    @property
    @abstractmethod
    def is_sound(self) -> bool: ...

    @abstractmethod
    def as_matrix(self, column: Column, rows: Array, outputs: int) -> tuple[Self, Matrix]:
        """What the linear model is fitted to, in rows of about unit length, and the feature that reads so."""

    @abstractmethod
    def weighing(self, weights: Array, offsets: Array) -> Self:
        """Trained, with a linear model of that matrix."""

    @abstractmethod
    def scores(self, column: Column, rows: Array, notes: list[str]) -> Array: ...

    def plain_fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self.held_apart}

    @abstractmethod
    def arrays(self) -> dict[str, Array]:
        """What a file holds among the weights."""

    @abstractmethod
    def holding(self, arrays: Mapping[str, Array]) -> Self:
        """Whole again."""
