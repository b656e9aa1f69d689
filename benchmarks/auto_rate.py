"""Hold lr="auto" against a grid of seven fixed rates, on problems of many kinds.

Each line gives the grid's best final validation loss, the automatic run's as a multiple of that, and its time
as a multiple of one fixed run's. Compiling is left out of both times.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
from sklearn import datasets

import schuss
from schuss import nn, optim
from schuss.nn import functional as F

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import fashion


class Problem(NamedTuple):
    name: str
    data: tuple[np.ndarray, np.ndarray]
    model: Callable[[], nn.Module]
    epochs: int
    batch_size: int | None
    middles: dict[str, float]  # of the grid, for each optimiser


OPTIMIZERS = {
    "SGD": optim.SGD,
    "HeavyBall": optim.HeavyBall,
    "Adam": optim.Adam,
}


def mlp(*widths: int) -> nn.Module:
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def convolutional() -> nn.Module:
    stages = [(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in pairwise((1, 8, 16))]
    return nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Linear(784, 10))


def characters() -> nn.Module:
    return nn.Sequential(nn.Embedding(128, 8), nn.Flatten(), mlp(64, 96, 128))


def problems(images: Path) -> Iterator[Problem]:
    pixels, digits = datasets.load_digits(return_X_y=True)
    clothes = fashion.load(images, "t10k", 10_000)
    flat = clothes[0].reshape(-1, 784), clothes[1]
    text = np.frombuffer(" ".join(topics.values()).encode("ascii", "ignore"), np.uint8)[:40_000]
    windows = np.lib.stride_tricks.sliding_window_view(text, 9)
    smooth = datasets.make_friedman1(6000, noise=1, random_state=0)
    huge = datasets.make_friedman2(4000, noise=50, random_state=0)
    blobs = datasets.make_classification(5000, 16, n_informative=10, n_classes=3, flip_y=0.05, random_state=0)
    moons = datasets.make_moons(1000, noise=0.25, random_state=0)
    cancer, diabetes = datasets.load_breast_cancer(return_X_y=True), datasets.load_diabetes(return_X_y=True)

    def usual(sgd: float, adam: float = 1e-2) -> dict[str, float]:
        return {"SGD": sgd, "HeavyBall": sgd / 10, "Adam": adam}

    yield Problem("table: Friedman 1", smooth, partial(mlp, 10, 64, 64, 1), 40, 32, usual(1e-3, 3e-3))
    yield Problem("table: on-line", blobs, partial(mlp, 16, 32, 3), 10, 1, usual(1e-3, 1e-3))
    yield Problem("table: full batch", moons, partial(mlp, 2, 32, 32, 2), 400, None, usual(0.1))
    yield Problem("unscaled: cancer", cancer, partial(mlp, 30, 32, 2), 200, 32, usual(1e-4, 1e-3))
    yield Problem("unscaled: diabetes", diabetes, partial(mlp, 10, 32, 1), 200, 32, usual(1e-4))
    yield Problem("unscaled: Friedman 2", huge, partial(mlp, 4, 64, 64, 1), 40, 32, usual(1e-8, 3e-3))
    yield Problem("images: digits", (pixels / 16, digits), partial(mlp, 64, 64, 10), 40, 32, usual(0.1, 3e-3))
    yield Problem("images: clothes", flat, partial(mlp, 784, 32, 10), 8, 64, usual(0.03, 1e-3))
    yield Problem("images: convolution", clothes, convolutional, 2, 32, usual(0.03, 3e-3))
    yield Problem("text: characters", (windows[:, :8], windows[:, 8]), characters, 4, 64, usual(0.3))


def train(problem: Problem, optimizer: str, rate: float | str, seed: int) -> tuple[float, float]:
    """The final validation loss, and the processor's time."""
    schuss.manual_seed(seed)
    model, (x, y), start = problem.model(), problem.data, time.process_time()
    try:
        history = schuss.fit(
            model,
            x,
            y,
            loss=F.mse_loss if y.dtype.kind == "f" else F.cross_entropy,
            optimizer=OPTIMIZERS[optimizer](model.parameters(), rate),
            epochs=problem.epochs,
            batch_size=problem.batch_size,
            validation=0.2,
            seed=seed,
            progress=False,
        )
    except schuss.DivergenceError:
        return math.inf, math.nan
    return history.val_loss[-1], time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=fashion.folder, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    schuss.set_num_threads(1)
    print(
        f"{'problem':22} {'optimiser':10} {'best rate':>9} {'its loss':>9} {'auto loss':>9} {'auto time':>9}"
    )
    for problem in problems(arguments.data):
        for optimizer, middle in problem.middles.items():
            run = partial(train, problem, optimizer, seed=arguments.seed)
            grid = {rate: run(rate) for rate in (middle * 10 ** (k / 2) for k in range(-3, 4))}
            rate = min(grid, key=lambda rate: np.nan_to_num(grid[rate][0], nan=math.inf))
            usual = statistics.median(seconds for _, seconds in grid.values() if not math.isnan(seconds))
            loss, seconds = [run("auto") for _ in range(2)][-1]
            figures = f"{rate:9.1g} {grid[rate][0]:9.4g} {loss / grid[rate][0]:8.2f}x {seconds / usual:8.2f}x"
            print(f"{problem.name:22} {optimizer:10} {figures}", flush=True)


if __name__ == "__main__":
    main()
