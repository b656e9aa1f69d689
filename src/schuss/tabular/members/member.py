"""What all members share: the rows that they are fitted to, and how they predict."""

import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from schuss import core, nn
from schuss.core import Tensor
from schuss.ir.primitives import Array
from schuss.tabular.members.families import Family


class Member(nn.Module):
    """It maps (rows, inputs) to scores (rows, width), by way of entries that reasons explain."""

    sources: Tensor  # the input that each entry comes from
    average: Tensor  # of each entry, over the training rows

    def __init__(self, **arrays: Array) -> None:
        super().__init__()
        for name, array in arrays.items():
            self.register_buffer(name, core.from_numpy(np.array(array, order="C")))

    @property
    def width(self) -> int:
        raise NotImplementedError

    def embed(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def respond(self, entries: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self.respond(self.embed(x))


class Fitted(NamedTuple):
    member: Member
    held_scores: Array  # (width, held rows), each from a fold that did not train on the row


@dataclass(frozen=True)
class Sample:
    """A member is fitted once for each fold, to learn how good it is, and a last time on all the rows."""

    x: Array  # (rows, inputs), encoded
    numbers: int  # so many inputs come before the categories' codes
    goals: Array  # (width, rows)
    family: Family
    shares: Array  # (folds + 1, rows): the row's weight in that fit, or zero
    held_folds: Array  # these three are alike in length
    held_rows: Array
    held_weights: Array
    effort: float  # 1 by default
    deadline: float  # on `time.monotonic`

    @property
    def means(self) -> Array:
        """Of the goals, for each fit: (folds + 1, width, 1)."""
        return np.asarray(self.shares @ self.goals.T / self.shares.sum(axis=1, keepdims=True))[..., None]

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self.deadline

    def held(self, scores: Array) -> Array:
        """From the scores of each fit for all the rows."""
        return np.asarray(scores[self.held_folds, :, self.held_rows].T)

    def loss(self, held_scores: Array) -> float:
        losses = self.family.losses(held_scores, self.goals[:, self.held_rows])
        return float(losses.sum(axis=0) @ self.held_weights)
