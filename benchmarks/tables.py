"""Scores default models on a folder of tables, with three fixed 75/25 splits each, and prints JSON lines.

A table is a CSV file whose last column is the target: `class` (scored by error rate) or `value` (by RMSE over
the target's spread). `fit_s` is the mean processor time of `fit`, so set OMP_NUM_THREADS=1. The peers get the
preprocessing that their manuals ask for. CatBoost and RealMLP need the packages catboost and pytabkit.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import compose, ensemble, impute, model_selection
from sklearn.pipeline import make_pipeline

from schuss import tabular

SPLITS = 3


def build(model: str, kind: str, x: pd.DataFrame, seed: int) -> Any:
    numbers = list(x.select_dtypes("number"))
    words = [name for name in x if name not in numbers]

    def after(for_numbers: Any, estimator: Any) -> Any:
        fill = impute.SimpleImputer(strategy="constant", fill_value="missing")
        parts = [("numbers", for_numbers, numbers), ("words", fill, words)]
        columns = compose.ColumnTransformer(parts, verbose_feature_names_out=False)
        return make_pipeline(columns.set_output(transform="pandas"), estimator)

    if model == "schuss":
        return getattr(tabular, f"Tabular{kind}")(random_state=seed)
    if model == "boosting":
        trees = getattr(ensemble, f"HistGradientBoosting{kind}")
        return trees(categorical_features=words or None, random_state=seed)
    if model == "catboost":
        import catboost

        settings = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
        trees = getattr(catboost, f"CatBoost{kind}")
        return after("passthrough", trees(cat_features=words, random_seed=seed, **settings))
    import pytabkit

    network = getattr(pytabkit, f"RealMLP_TD_{kind}")(random_state=seed, device="cpu", n_threads=1)
    return after(impute.SimpleImputer(strategy="median"), network)


def score(path: Path, model: str) -> dict[str, Any]:
    x = pd.read_csv(path)
    classifies = x.columns[-1] == "class"
    y = x.pop(x.columns[-1]).to_numpy()
    errors, seconds = [], []
    for seed in range(SPLITS):
        x_train, x_test, y_train, y_test = model_selection.train_test_split(
            x, y, test_size=0.25, random_state=seed, stratify=y if classifies else None
        )
        estimator = build(model, "Classifier" if classifies else "Regressor", x, seed)
        start = time.process_time()
        estimator.fit(x_train, y_train)
        seconds.append(time.process_time() - start)
        guess = np.ravel(estimator.predict(x_test))
        errors.append(
            np.mean(guess != y_test) if classifies else np.sqrt(np.mean((guess - y_test) ** 2)) / y.std()
        )
    return {
        "table": path.stem,
        "model": model,
        "error": round(np.mean(errors), 5),
        "fit_s": round(np.mean(seconds), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model", choices=["schuss", "boosting", "catboost", "realmlp"])
    parser.add_argument(
        "--against", type=Path, help="earlier lines, for the geometric mean of the error ratios"
    )
    arguments = parser.parse_args()
    errors = {}
    for path in sorted(arguments.folder.glob("*.csv")):
        row = score(path, arguments.model)
        errors[row["table"]] = row["error"]
        print(json.dumps(row), flush=True)
    if arguments.against:
        theirs = pd.read_json(arguments.against, lines=True).pivot(
            index="table", columns="model", values="error"
        )
        print(np.exp(np.log(theirs.rdiv(pd.Series(errors), axis=0)).mean()).round(3).to_json())


if __name__ == "__main__":
    main()
