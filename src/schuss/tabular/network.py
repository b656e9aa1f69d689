"""The network for tables. A row of its input holds the numbers, and then the codes of the categories."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from schuss import core, nn
from schuss.core import Tensor
from schuss.ir.primitives import Array
from schuss.nn import functional as F
from schuss.tabular.features import BOUND, GAP


@dataclass(frozen=True)
class Design:
    numbers: int
    categories: list[int]  # how many codes each has
    outputs: int
    embedding: int  # the width that each input gets
    pieces: int
    steps: int
    hidden: list[int]
    dropout: float

    @property
    def inputs(self) -> int:
        return self.numbers + len(self.categories)


class Curves(nn.Module):
    """A piecewise-linear embedding of each number, which starts as a straight line. A gap has its own."""

    def __init__(self, numbers: int, pieces: int, width: int) -> None:
        super().__init__()
        self.register_buffer("middles", core.zeros(numbers, pieces))
        self.register_buffer("slopes", core.zeros(numbers, pieces))
        self.line = nn.Parameter(core.randn(numbers, width) * math.sqrt(2 / width))
        self.bends = nn.Parameter(core.zeros(numbers, pieces, width))
        self.gap = nn.Parameter(core.zeros(numbers, width))

    def place(self, number: int, knots: Array) -> None:
        """The pieces run between the knots. Any that are left over stay flat."""
        pieces = slice(len(knots) - 1)
        self.middles.numpy()[number, pieces] = (knots[1:] + knots[:-1]) / 2
        self.slopes.numpy()[number, pieces] = 1 / np.diff(knots)

    def forward(self, values: Tensor, gaps: Tensor) -> Tensor:
        values, gaps = values.unsqueeze(-1), gaps.unsqueeze(-1)
        ramps = ((values - self.middles) * self.slopes).clamp(-0.5, 0.5)  # (rows, numbers, pieces)
        return core.einsum("rnp,npw->rnw", ramps, self.bends) + values * self.line + gaps.float() * self.gap


class Steps(nn.Module):
    """Whether some of the numbers are above their thresholds."""

    def __init__(self, numbers: int, steps: int) -> None:
        super().__init__()
        self.register_buffer("choice", core.zeros(numbers, steps))
        self.register_buffer("thresholds", core.zeros(steps))
        self.gate = nn.Parameter(core.zeros(steps))

    def place(self, step: int, number: int, threshold: float, height: float) -> None:
        self.choice.numpy()[number, step] = 1
        self.thresholds.numpy()[step] = threshold
        self.gate.detach().numpy()[step] = height

    def forward(self, numbers: Tensor) -> Tensor:
        return ((numbers @ self.choice > self.thresholds).float() - 0.5) * self.gate


class Categories(nn.Module):
    """One table of embeddings for all the categorical columns."""

    def __init__(self, sizes: list[int], width: int) -> None:
        super().__init__()
        self.register_buffer("starts", core.tensor([0, *accumulate(sizes[:-1])]))
        self.table = nn.Parameter(core.randn(sum(sizes), width) * 0.1)

    def forward(self, codes: Tensor) -> Tensor:
        return F.embedding(codes.long() + self.starts, self.table)


class Network(nn.Module):
    """Embeds each input, scales it by a learned gate, and feeds a perceptron with these and the steps."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.design = design
        width = design.inputs * design.embedding
        if design.numbers:
            self.curves = Curves(design.numbers, design.pieces, design.embedding)
            self.steps = Steps(design.numbers, design.steps)
            width += design.steps
        if design.categories:
            self.categories = Categories(design.categories, design.embedding)
        self.gate = nn.Parameter(core.ones(design.inputs, 1))
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise([width, *design.hidden]))
        self.head = nn.Linear(design.hidden[-1], design.outputs)
        nn.init.normal_(self.layers[0].weight, std=0.7 / math.sqrt(design.inputs + 4))
        self.head.weight.data.mul_(0.1)

    def forward(self, x: Tensor) -> Tensor:
        design, embedded, steps = self.design, [], []
        if design.numbers:
            numbers = x[:, : design.numbers]
            gaps = numbers > (BOUND + GAP) / 2
            embedded.append(self.curves(core.where(gaps, 0.0, numbers), gaps))
            steps.append(self.steps(numbers))
        if design.categories:
            embedded.append(self.categories(x[:, design.numbers :]))
        hidden = core.cat([(core.cat(embedded, 1) * self.gate).flatten(1), *steps], 1)
        for layer in self.layers:
            hidden = F.dropout(F.relu(layer(hidden)), design.dropout, self.training)
        return self.head(hidden)
