"""Times schuss.sklearn beside scikit-learn's perceptrons with default settings, and prints a Markdown table.

FOLDER holds CSV files whose last column is the target: `class` (scored by error rate) or `value` (by RMSE
over the target's spread). Numbers are imputed and standardised, and categories are one-hot, all in float64.
Each seed has its own 75/25 split. Only the estimator's `fit` is timed.

"cold" is the first fit of a new process with an empty compile cache. "warm" is the mean over the seeds in
another new process, which finds that cache on disk.
"""

import argparse
import importlib
import os
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn import compose, impute, model_selection, preprocessing
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import make_pipeline

from harness import HANDICAPS

OURS, THEIRS = "schuss.sklearn", "sklearn.neural_network"


class Fit(NamedTuple):
    seconds: float
    epochs: float
    error: float


def fit_once(module: str, path: Path, seed: int) -> Fit:
    x = pd.read_csv(path)
    classifies = x.columns[-1] == "class"
    y = x.pop(x.columns[-1]).to_numpy()
    x_train, x_test, y_train, y_test = model_selection.train_test_split(
        x, y, test_size=0.25, random_state=seed, stratify=y if classifies else None
    )
    numbers = make_pipeline(impute.SimpleImputer(strategy="median"), preprocessing.StandardScaler())
    columns = compose.make_column_transformer(
        (numbers, list(x.select_dtypes("number"))),
        remainder=preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    x_train, x_test = columns.fit_transform(x_train), columns.transform(x_test)
    if not classifies:
        centre, scale = y_train.mean(), y_train.std()
        y_train = (y_train - centre) / scale

    library = importlib.import_module(module)
    model = (library.MLPClassifier if classifies else library.MLPRegressor)(random_state=seed)
    warnings.simplefilter("ignore", ConvergenceWarning)
    start = time.perf_counter()
    model.fit(x_train, y_train)
    seconds = time.perf_counter() - start

    guess = model.predict(x_test)
    if classifies:
        return Fit(seconds, model.n_iter_, np.mean(guess != y_test))
    return Fit(seconds, model.n_iter_, np.sqrt(np.mean((guess * scale + centre - y_test) ** 2)) / y.std())


def in_new_process(module: str, path: Path, seeds: int) -> Fit:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        fits = [pool.submit(fit_once, module, path, seed).result() for seed in range(seeds)]
    return Fit(*np.mean(fits, axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    if not (paths := sorted(args.folder.glob("*.csv"))):
        parser.error(f"{args.folder} holds no CSV files.")
    for name in HANDICAPS:
        os.environ.pop(name, None)

    print("| Table | scikit-learn | Cold | Warm | Faster, cold | Faster, warm | Epochs | Error |")
    print("|---" * 8 + "|")
    ratios = []
    for path in paths:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["SCHUSS_CACHE_DIR"] = cache
            cold, warm = in_new_process(OURS, path, 1), in_new_process(OURS, path, args.seeds)
        peer = in_new_process(THEIRS, path, args.seeds)
        ratios.append((peer.seconds / cold.seconds, peer.seconds / warm.seconds, warm.error / peer.error))
        print(
            f"| {path.stem} | {peer.seconds:.2f} s | {cold.seconds:.2f} s | {warm.seconds:.3f} s "
            f"| {ratios[-1][0]:.1f}x | {ratios[-1][1]:.1f}x | {peer.epochs:.0f}, {warm.epochs:.0f} "
            f"| {peer.error:.4f}, {warm.error:.4f} |",
            flush=True,
        )
    cold_ratio, warm_ratio, errors = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"| Geometric mean | | | | {cold_ratio:.1f}x | {warm_ratio:.1f}x | | ratio {errors:.3f} |")


if __name__ == "__main__":
    main()
