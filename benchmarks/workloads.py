"""The jobs on which speed is compared: a network, its data and its batch size."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

import architectures
import designs

Trainer = Callable[[int], float]  # runs for a number of epochs, and returns a recent loss or output

RATE, MOMENTUM = 1e-3, 0.9

KINDS: dict[str, Callable[..., designs.Design]] = {
    "mlp": designs.mlp,
    "lenet": designs.lenet,
    "resnet": designs.resnet,
    "transformer": designs.transformer,
    "poisson": designs.poisson,
    "random": lambda seed, number: architectures.draw(seed, number)[0],
}


@dataclass(frozen=True)
class Workload:
    kind: str
    dims: tuple[int, ...]  # the arguments of `KINDS[kind]`
    batch: int
    full_batches: int  # in an epoch
    rest: int = 0  # the rows of a short last batch

    @cached_property
    def design(self) -> designs.Design:
        return KINDS[self.kind](*self.dims)

    @property
    def steps(self) -> int:
        return self.full_batches + bool(self.rest)

    @property
    def optimizer(self) -> str:
        return self.design.optimizer or ("SGD" if self.batch == 1 else "Adam")

    @property
    def convolutional(self) -> bool:
        return len(self.design.row) > 1

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        design, random = self.design, np.random.default_rng(0)
        rows = self.batch * self.full_batches + self.rest
        if design.per_token:
            tokens = random.integers(design.vocabulary, size=(rows, design.row[0] + 1))
            return tokens[:, :-1].copy(), tokens[:, 1:].copy()
        if design.vocabulary:
            x = random.integers(design.vocabulary, size=(rows, *design.row))
            features = random.standard_normal(design.vocabulary, dtype=design.dtype)[x]
        else:
            x = random.standard_normal((rows, *design.row), dtype=design.dtype)
            features = x.reshape(rows, -1)
        scores = features @ random.standard_normal((x[0].size, design.outputs), dtype=design.dtype)
        if design.loss == "cross_entropy":
            return x, scores.argmax(1)
        if design.loss == "binary_cross_entropy_with_logits":
            return x, (scores > 0).astype(design.dtype)
        return x, scores / x[0].size ** 0.5


WORKLOADS = {
    "online": Workload("mlp", (16, 32, 3), 1, 5000),
    "tiny": Workload("mlp", (16, 64, 64, 3), 32, 500),
    "table": Workload("mlp", (54, 256, 256, 256, 7), 256, 60),
    "digits": Workload("mlp", (784, 256, 128, 10), 128, 100),
    "wide": Workload("mlp", (1024, 1024, 1024, 10), 512, 10),
    "lenet": Workload("lenet", (28, 6, 16), 64, 40),
    "resnet": Workload("resnet", (32, 16), 32, 8),
    "transformer": Workload("transformer", (65, 64, 64, 4, 2), 16, 20),
}

# Neighbours of each workload. `odd` has sizes that are prime or just past a whole vector. `ragged` has
# the round decimal sizes that people choose, and a short last batch where there are batches.
AWKWARD = {
    "online/odd": Workload("mlp", (13, 37, 5), 1, 5000),
    "online/ragged": Workload("mlp", (20, 30, 2), 1, 5000),
    "tiny/odd": Workload("mlp", (17, 67, 59, 5), 33, 500),
    "tiny/ragged": Workload("mlp", (20, 70, 50, 4), 30, 500, 11),
    "table/odd": Workload("mlp", (53, 257, 251, 263, 7), 257, 60),
    "table/ragged": Workload("mlp", (60, 300, 250, 200, 9), 250, 60, 97),
    "digits/odd": Workload("mlp", (787, 251, 131, 11), 127, 100),
    "digits/ragged": Workload("mlp", (900, 300, 100, 10), 100, 100, 43),
    "wide/odd": Workload("mlp", (1021, 1031, 1019, 11), 509, 10),
    "wide/ragged": Workload("mlp", (1000, 1200, 800, 10), 500, 10, 213),
    "lenet/odd": Workload("lenet", (31, 7, 17), 61, 40),
    "lenet/ragged": Workload("lenet", (30, 10, 20), 50, 40, 23),
    "resnet/odd": Workload("resnet", (29, 17), 31, 8),
    "resnet/ragged": Workload("resnet", (30, 20), 30, 8, 13),
    "transformer/odd": Workload("transformer", (83, 61, 69, 3, 2), 17, 20),
    "transformer/ragged": Workload("transformer", (100, 50, 80, 4, 2), 20, 20, 7),
}


def parse(text: str) -> Workload:
    """A name from above, `random/SEED/NUMBER`, or `KIND:DIM,DIM,...:BATCH:FULL_BATCHES[:REST]`."""
    if named := WORKLOADS.get(text) or AWKWARD.get(text):
        return named
    if text == "physics":
        return Workload("poisson", (2, 32, 32, 32), 128, 32)
    if text.startswith("random/"):
        seed, number = map(int, text.split("/")[1:])
        return Workload("random", (seed, number), *architectures.draw(seed, number)[1:])
    kind, dims, *sizes = text.split(":")
    return Workload(kind, tuple(map(int, dims.split(","))), *map(int, sizes))


def with_neighbours(names: list[str]) -> list[str]:
    """Each name, followed by its awkward neighbours."""
    return [name for base in names for name in [base, *AWKWARD] if base in (name, name.split("/")[0])]


def predictor(workload: Workload, predict: Callable[[np.ndarray], np.ndarray]) -> Trainer:
    """Calls `predict` on each of the workload's batches."""
    batches = np.array_split(workload.data()[0], workload.steps)

    def run(epochs: int) -> float:
        for _ in range(epochs):
            for batch in batches:
                output = predict(batch)
        return float(output.flat[-1])

    return run
