"""Fashion-MNIST, by Zalando Research (MIT licence): 70,000 grey images of ten kinds of clothing."""

import argparse
import gzip
from collections.abc import Callable
from pathlib import Path

import numpy as np

import libraries
from libraries import Learner

MEAN, DEVIATION = 0.286, 0.353  # of the training pixels


def parser(description: str, epochs: int, images: int = 60_000) -> argparse.ArgumentParser:
    result = libraries.parser(description)
    result.add_argument(
        "--data",
        type=folder,
        default="/usr/share/datasets/fashion-mnist",
        help="the folder with the four .gz files",
    )
    result.add_argument("--epochs", type=int, default=epochs, help="passes over the training images")
    result.add_argument("--images", type=int, default=images, help="how many to train on")
    result.add_argument("--test-images", type=int, default=10_000, help="how many to test on")
    return result


def folder(text: str) -> Path:
    if not (Path(text) / "train-images-idx3-ubyte.gz").is_file():
        raise argparse.ArgumentTypeError(
            f"Fashion-MNIST is not in {text}. Install Debian's dataset-fashion-mnist, or download it from "
            "https://github.com/zalandoresearch/fashion-mnist"
        )
    return Path(text)


def load(data: Path, part: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Standardised images of shape (count, 1, 28, 28) and their labels, from the part "train" or "t10k"."""

    def read(name: str, header: int) -> np.ndarray:
        contents = gzip.decompress((data / f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(contents, np.uint8, offset=header)

    pixels = read("images-idx3", 16).reshape(-1, 1, 28, 28)[:count].astype(np.float32)
    return (pixels / 255 - MEAN) / DEVIATION, read("labels-idx1", 8)[:count].astype(np.int64)


def accuracy_on(x: np.ndarray, y: np.ndarray) -> Callable[[Learner], str]:
    return lambda learner: f"test accuracy {np.mean(learner.predict(x).argmax(1) == y):.2%}"
