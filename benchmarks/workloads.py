"""The training jobs on which speed is compared: float32, shuffled rows, fresh batches."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Trainer = Callable[[int], float]  # trains for a number of epochs, and returns a recent loss

RATE, MOMENTUM = 1e-3, 0.9


@dataclass(frozen=True)
class Workload:
    """`dims` depends on `kind`.

    mlp          layer widths; ReLU between layers
    lenet        (side, c1, c2): two stages of 5x5 convolution, ReLU and 2x2 max pooling, then 120-84-10
    resnet       (side, c): 3x3 stem, block(c), 3x3 stride-2 convolution to 2c, block(2c), mean, 10
    transformer  (vocabulary, length, width, heads, layers): pre-norm, causal, learned positions

    The loss is cross-entropy. The optimiser is Adam, or at batch size 1 descent with momentum.
    """

    kind: str
    dims: tuple[int, ...]
    batch: int
    full_batches: int  # in an epoch
    rest: int = 0  # the rows of a short last batch

    @property
    def steps(self) -> int:
        return self.full_batches + bool(self.rest)

    @property
    def online(self) -> bool:
        return self.batch == 1

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        random, rows = np.random.default_rng(0), self.batch * self.full_batches + self.rest
        if self.kind == "transformer":
            tokens = random.integers(self.dims[0], size=(rows, self.dims[1] + 1))
            return tokens[:, :-1].copy(), tokens[:, 1:].copy()
        size = self.dims[0]
        shape = {"mlp": (size,), "lenet": (1, size, size), "resnet": (3, size, size)}[self.kind]
        x = random.standard_normal((rows, *shape), dtype=np.float32)
        classes = self.dims[-1] if self.kind == "mlp" else 10
        return x, (x.reshape(rows, -1) @ random.standard_normal((x[0].size, classes))).argmax(1)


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
    """A name from above, or `KIND:DIM,DIM,...:BATCH:FULL_BATCHES[:REST]`."""
    if named := WORKLOADS.get(text) or AWKWARD.get(text):
        return named
    kind, dims, *sizes = text.split(":")
    return Workload(kind, tuple(map(int, dims.split(","))), *map(int, sizes))
