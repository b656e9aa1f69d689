"""A grid search whose independent fits run on a Dask cluster, by way of joblib.

Without an address, it starts a cluster on this machine. Every worker needs schuss installed. A worker
compiles a layer layout once, and its other fits reuse the code.
"""

import argparse
from contextlib import ExitStack

import joblib
from distributed import Client, LocalCluster
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV

from schuss.sklearn import MLPClassifier


def local_cluster(workers: int) -> LocalCluster:
    """Whoever can reach a Dask cluster can run code on it, so this one listens only on loopback."""
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    )


def search() -> GridSearchCV:
    x, y = load_digits(return_X_y=True)
    grid = {"learning_rate_init": [1e-3, 3e-3, 1e-2], "alpha": [1e-4, 1e-1]}
    model = MLPClassifier((64,), max_iter=500, random_state=0)
    return GridSearchCV(model, grid, cv=3, n_jobs=-1).fit(x / 16, y)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", nargs="?", help="of a running scheduler")
    parser.add_argument("--workers", type=int, default=2, help="in the local cluster")
    args = parser.parse_args()
    with ExitStack() as stack:
        client = stack.enter_context(Client(args.address or stack.enter_context(local_cluster(args.workers))))
        with joblib.parallel_config("dask"):
            found = search()
        tasks = client.run(lambda dask_worker: dask_worker.state.executed_count)
    print(f"{len(tasks)} workers ran {sum(tasks.values())} tasks.")
    print(f"The best accuracy is {found.best_score_:.2%}, with {found.best_params_}.")
