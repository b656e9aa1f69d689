"""An MLP in bare NumPy. Its one mode is `predict`."""

from itertools import pairwise

import numpy as np

from workloads import Trainer, Workload, predictor


def prepare(workload: Workload, mode: str) -> Trainer:
    random = np.random.default_rng(0)
    *hidden, (last_weight, last_bias) = [
        (random.standard_normal((inputs, width), np.float32) / inputs**0.5, np.zeros((1, width), np.float32))
        for inputs, width in pairwise(workload.dims)
    ]
    zero = np.zeros((), np.float32)  # a Python number would be converted at every call

    def predict(x: np.ndarray) -> np.ndarray:
        for weight, bias in hidden:
            x = np.maximum(x.dot(weight) + bias, zero)
        return x.dot(last_weight) + last_bias

    return predictor(workload, predict)
