"""Prediction by onnxruntime, on PyTorch's export of the model.

The mode is `whole`, or a number of rows to run at a time: pieces that fit the cache can be faster.
"""

import io
import os
import warnings

import numpy as np
import onnxruntime
import torch

import networks
from workloads import Trainer, Workload, predictor


def prepare(workload: Workload, mode: str) -> Trainer:
    design, exported = workload.design, io.BytesIO()
    example = torch.zeros(2, *design.row, dtype=torch.int64 if design.vocabulary else torch.float32)
    with warnings.catch_warnings(action="ignore"):  # the newer exporter needs another package
        model = networks.network(torch, workload).eval()
        torch.onnx.export(model, example, exported, input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(exported.getvalue(), options, ["CPUExecutionProvider"])
    outputs = [session.get_outputs()[0].name]

    def whole(x: np.ndarray) -> np.ndarray:
        return session.run(outputs, {"x": x})[0]

    def in_pieces(x: np.ndarray) -> np.ndarray:
        return np.concatenate([whole(x[start : start + int(mode)]) for start in range(0, len(x), int(mode))])

    return predictor(workload, whole if mode == "whole" else in_pieces)
