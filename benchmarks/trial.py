"""One library on one workload, in a process of its own: `trial.py LIBRARY:MODE WORKLOAD CORES [start]`.

Prints its figures as JSON. With `start`, it stops after the first epoch.
"""

import importlib
import json
import math
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

SAMPLE_SECONDS = 0.25


def epoch_seconds(train: Callable[[int], float], epochs: int) -> float:
    start = time.perf_counter()
    loss = train(epochs)
    seconds = time.perf_counter() - start
    if not math.isfinite(loss):
        raise SystemExit(f"The loss is {loss}.")
    return seconds / epochs


def trial(runner: str, name: str, cores: int, start_only: bool) -> dict[str, float]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    from workloads import parse  # after the affinity is set: BLAS sizes its pool on import

    workload, (library, mode) = parse(name), runner.split(":")
    start = time.perf_counter()
    train = importlib.import_module(f"with_{library}").prepare(workload, mode)
    train(1)
    figures = {"first_s": time.perf_counter() - start}
    if not start_only:
        epochs = math.ceil(SAMPLE_SECONDS / epoch_seconds(train, 1))
        samples = [epoch_seconds(train, epochs) for _ in range(5 if epochs > 1 else 3)]
        figures["step_us"] = statistics.median(samples) / workload.steps * 1e6
        figures["peak_mb"] = (
            int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
        )
    return figures


if __name__ == "__main__":
    print(json.dumps(trial(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4:] == ["start"])))
