"""The process in which one library is timed. It answers each line of JSON on its input with another."""

import gc
import importlib
import json
import math
import os
import re
import sys
import time
import traceback
from pathlib import Path

from workloads import Trainer, parse

SAMPLE_SECONDS = 0.25


class Trials:
    def __init__(self) -> None:
        self.trainers: dict[int, Trainer] = {}
        self.epochs: dict[int, int] = {}

    def prepare(self, key: int, workload: str, library: str, mode: str, options: dict[str, str]) -> float:
        """Seconds from before the library's import to the end of the first epoch."""
        start = time.perf_counter()
        train = importlib.import_module(f"with_{library}").prepare(parse(workload), mode, **options)
        train(1)
        self.trainers[key], self.epochs[key] = train, 1
        return time.perf_counter() - start

    def sample(self, key: int, wanted: float = SAMPLE_SECONDS) -> float:
        """Seconds for an epoch, from one call of about `wanted` seconds."""
        while True:
            start = time.perf_counter()
            loss = self.trainers[key](self.epochs[key])
            seconds = time.perf_counter() - start
            if not math.isfinite(loss):
                raise ArithmeticError(f"The loss is {loss}.")
            if seconds > 0.6 * wanted:
                return seconds / self.epochs[key]
            self.epochs[key] = math.ceil(self.epochs[key] * wanted / seconds)

    def forget(self) -> None:
        self.trainers.clear()
        gc.collect()

    def peak_megabytes(self) -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main() -> None:
    answers, trials = os.fdopen(os.dup(1), "w"), Trials()
    os.dup2(2, 1)  # whatever a library prints must not pass for an answer
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            answer = {"value": getattr(trials, method)(*arguments)}
        except Exception as error:
            traceback.print_exc(limit=-6)
            answer = {"error": repr(error)[:300]}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
