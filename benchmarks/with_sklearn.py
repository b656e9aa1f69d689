"""The MLP workloads in scikit-learn. Its one mode is `fit`."""

import numpy as np
from sklearn.neural_network import MLPClassifier

from workloads import MOMENTUM, RATE, Trainer, Workload


def prepare(workload: Workload, mode: str) -> Trainer:
    x, y = workload.data()
    model = MLPClassifier(
        workload.dims[1:-1],
        solver=workload.optimizer.lower(),
        batch_size=workload.batch,
        learning_rate_init=RATE,
        momentum=MOMENTUM,
        nesterovs_momentum=False,
    )

    def train(epochs: int) -> float:
        for _ in range(epochs):
            model.partial_fit(x, y, classes=np.arange(workload.dims[-1]))
        return model.loss_

    return train
