"""The networks for a table, side by side in one module: twins for each fold of a cross-validation.

Axes are named f for folds, t for twins and r for rows. Twins share their embeddings.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self

import numpy as np

from schuss import core, nn
from schuss.core import Tensor
from schuss.ir.primitives import Array
from schuss.nn import functional as F
from schuss.tabular.features import BOUND, GAP
from schuss.tabular.stored import require

TWINS = 2
SCORE_UNIT = 5.0  # a score of 1 adds so much to an output, so that scores fit the range of numbers


@dataclass(frozen=True)
class Design:
    folds: int
    numbers: int
    categories: list[int]  # how many codes each has
    outputs: int
    embedding: int  # the width that each input gets
    pieces: int
    steps: int
    hidden: list[int]
    dropout: float
    scores: int = 0  # the last of the numbers: for each scored column, one for each output

    @property
    def inputs(self) -> int:
        return self.numbers + len(self.categories)

    @property
    def width(self) -> int:
        """Of a row's embeddings and steps."""
        return self.inputs * self.embedding + self.steps * bool(self.numbers)

    @property
    def networks(self) -> int:
        return self.folds * TWINS

    @property
    def starts(self) -> list[int]:
        """Where the embeddings of each fold and column start in their table, and then where it ends."""
        return list(accumulate(self.categories * self.folds, initial=0))

    @property
    def least_weights(self) -> int:
        """The entries of the networks' large tensors."""
        widths = [self.width, *self.hidden, self.outputs]
        layers = TWINS * sum(inputs * outputs for inputs, outputs in pairwise(widths))
        embeddings = (self.numbers * self.pieces + sum(self.categories)) * self.embedding
        return self.folds * (layers + embeddings + self.numbers * self.steps)


class Curves(nn.Module):
    """A piecewise-linear embedding of each number, which starts as a straight line. A gap has its own."""

    middles: Tensor
    slopes: Tensor

    def __init__(self, design: Design) -> None:
        super().__init__()
        each = design.folds, 1, design.numbers
        self.register_buffer("middles", core.zeros(*each, design.pieces))
        self.register_buffer("slopes", core.zeros(*each, design.pieces))
        self.line = nn.Parameter(core.randn(*each, design.embedding) * math.sqrt(2 / design.embedding))
        self.gap = nn.Parameter(core.zeros(*each, design.embedding))
        self.bends = nn.Parameter(core.zeros(design.folds, design.numbers, design.pieces, design.embedding))

    def place(self, fold: int, number: int, knots: Array) -> None:
        """The pieces run between the knots. Any that are left over stay flat."""
        pieces = fold, 0, number, slice(len(knots) - 1)
        self.middles.numpy()[pieces] = (knots[1:] + knots[:-1]) / 2
        self.slopes.numpy()[pieces] = 1 / np.diff(knots)

    def forward(self, numbers: Tensor) -> Tensor:
        gaps = numbers.unsqueeze(-1) > (BOUND + GAP) / 2
        values = core.where(gaps, 0.0, numbers.unsqueeze(-1))
        ramps = ((values - self.middles) * self.slopes).clamp(-0.5, 0.5)
        return (
            core.einsum("frnp,fnpe->frne", ramps, self.bends) + values * self.line + gaps.float() * self.gap
        )


class Steps(nn.Module):
    """Whether some of the numbers are above their thresholds."""

    choice: Tensor
    thresholds: Tensor

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.register_buffer("choice", core.zeros(design.folds, design.numbers, design.steps))
        self.register_buffer("thresholds", core.zeros(design.folds, 1, design.steps))
        self.gate = nn.Parameter(core.zeros(design.folds, 1, design.steps))

    def place(self, fold: int, step: int, number: int, threshold: float, height: float) -> None:
        self.choice.numpy()[fold, number, step] = 1
        self.thresholds.numpy()[fold, 0, step] = threshold
        self.gate.detach().numpy()[fold, 0, step] = height

    def forward(self, numbers: Tensor) -> Tensor:
        # Not a product, which bfloat16 would round: a number near its threshold must stay on its side.
        chosen = core.where(self.choice.unsqueeze(1) > 0, numbers.unsqueeze(-1), 0.0).sum(2)
        return ((chosen > self.thresholds).float() - 0.5) * self.gate


class Categories(nn.Module):
    """One table of embeddings for all the categorical columns of all the folds."""

    starts: Tensor

    def __init__(self, design: Design) -> None:
        super().__init__()
        *starts, size = design.starts
        self.register_buffer("starts", core.tensor(starts).reshape(design.folds, 1, -1))
        self.table = nn.Parameter(core.randn(size, design.embedding) * 0.1)

    def forward(self, codes: Tensor) -> Tensor:
        return F.embedding(codes.long() + self.starts, self.table)

    def forget(self, fold: int, column: int, codes: Array) -> None:
        """The fold takes these codes for unknown values."""
        table, start = self.table.detach().numpy(), self.starts.numpy()[fold, 0, column]
        table[start + codes] = table[start]

    def knows(self, column: int, codes: Tensor) -> Tensor:
        """For each row and fold, whether the code is to the fold any more than an unknown value."""
        starts, firsts = self.starts[:, 0, column], self.table[:, :1]
        own = F.embedding(codes.long().unsqueeze(1) + starts, firsts)
        return (own != F.embedding(starts, firsts)).squeeze(-1)


class Dense(nn.Module):
    """A linear layer for each twin. Their input may be shared."""

    def __init__(self, folds: int, inputs: int, outputs: int, deviation: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(core.randn(folds, TWINS, inputs, outputs) * deviation)
        self.bias = nn.Parameter(core.zeros(folds, TWINS, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return core.einsum("fri,ftio->ftro" if x.ndim == 3 else "ftri,ftio->ftro", x, self.weight) + self.bias


class Ensemble(nn.Module):
    """Embeds each input, scales it by a learned gate, and feeds perceptrons with these and the steps.

    It maps (rows, folds, inputs) to (rows, folds, twins, outputs). Numbers come before codes.
    """

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.design = design
        folds, last = design.folds, design.hidden[-1]
        if design.numbers:
            self.curves, self.steps = Curves(design), Steps(design)
        if design.categories:
            self.categories = Categories(design)
        self.gate = nn.Parameter(core.ones(folds, 1, design.inputs, 1))
        if design.scores:
            self.score_gate = nn.Parameter(core.full((folds, 1, 1), SCORE_UNIT))
        first = Dense(folds, design.width, design.hidden[0], 0.7 / math.sqrt(design.inputs + 4))
        others = (Dense(folds, *pair, 1 / math.sqrt(pair[0])) for pair in pairwise(design.hidden))
        self.layers = nn.ModuleList([first, *others])
        self.head = Dense(folds, last, design.outputs, 0.1 / math.sqrt(last))

    @classmethod
    def holding(cls, design: Design, weights: Mapping[str, Tensor]) -> Self:
        with core.random.using(core.Generator(0)):  # leaves the user's own random numbers alone
            ensemble = cls(design)
        ensemble.load_state_dict(weights)
        return ensemble

    @classmethod
    def restored(cls, design: Design, weights: Mapping[str, Tensor]) -> Self:
        """As `holding`, for a file. It takes only the memory that the weights justify."""
        sizes = design.folds, design.outputs, design.embedding, design.pieces, design.steps, *design.hidden
        require(min(sizes) > 0 and 0 <= design.dropout < 1, "a size is impossible")
        stored = sum(each.numel() for each in weights.values())
        require(design.least_weights <= stored and len(design.hidden) < len(weights), "weights are missing")
        for name, weight in weights.items():  # without a checksum, only this shows a file that ends in zeros
            values = weight.numpy().ravel()
            cut_off = name.endswith("weight") and not values[-8:].any()
            require(np.isfinite(values).all() and not cut_off, f"{name} is lost")
        ensemble = cls.holding(design, weights)
        if design.categories:
            require(
                ensemble.categories.starts.flatten().tolist() == design.starts[:-1], "codes are misplaced"
            )
        return ensemble

    def forward(self, x: Tensor) -> Tensor:
        return self.respond(self.embed(x))

    def embed(self, x: Tensor) -> Tensor:
        """(folds, rows, entries): what the perceptrons get, and then the scores, which pass them by."""
        design, embedded, steps = self.design, [], []
        x = x.transpose(0, 1)
        if design.numbers:
            embedded.append(self.curves(x[..., : design.numbers]))
            steps.append(self.steps(x[..., : design.numbers]))
        if design.categories:
            embedded.append(self.categories(x[..., design.numbers :]))
        scores = (
            [x[..., design.numbers - design.scores : design.numbers] * self.score_gate]
            if design.scores
            else []
        )
        return core.cat([(core.cat(embedded, 2) * self.gate).flatten(2), *steps, *scores], 2)

    def respond(self, embedded: Tensor) -> Tensor:
        design = self.design
        hidden = embedded[..., : design.width] if design.scores else embedded
        for layer in self.layers:
            hidden = F.dropout(F.silu(layer(hidden)), design.dropout, self.training)
        outputs: Tensor = self.head(hidden)
        if design.scores:
            outputs = outputs + embedded[..., design.width :].unflatten(2, (-1, design.outputs)).sum(
                2
            ).unsqueeze(1)
        return outputs.permute(2, 0, 1, 3)

    def by_input(self, parts: Tensor) -> Tensor:
        """Sums a number for each entry of `embed` into one for each row and input."""
        design = self.design
        width = design.inputs * design.embedding
        sums = parts[..., :width].reshape(design.folds, -1, design.inputs, design.embedding).sum((0, 3))
        if not design.numbers:
            return sums
        steps = core.einsum("frs,fns->rn", parts[..., width : width + design.steps], self.steps.choice)
        if design.scores:
            steps = steps + F.pad(parts[..., design.width :].sum(0), (design.numbers - design.scores, 0))
        return sums + F.pad(steps, (0, len(design.categories)))
