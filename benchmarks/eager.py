"""Times training loops as they are written for PyTorch: unchanged, and with only `model = compile(model)`.

    python benchmarks/eager.py [NAME ...]

A name is one of workloads.py, or of programs.py with its sizes. Both libraries run the same code, with Adam's
defaults and channels first, each in a process of its own. PyTorch counts at its better of one core and all.
A time is the median of five samples, after a warm-up in which schuss compiles what has become hot.
"""

import argparse
import importlib
import itertools
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import networks
from harness import CORES, environment
from programs import PROGRAMS
from workloads import parse

WARM_UP_STEPS, WARM_UP_SECONDS, SAMPLE_SECONDS = 40, 1.0, 0.3


def prepare(library: str, name: str, compiled: bool) -> Callable[[], Any]:
    """One step. A program has no one model, so there it is the loss that is compiled."""
    lib = importlib.import_module(library)
    wrap = lib.compile if compiled else lambda function: function
    kind, _, sizes = name.partition(":")
    if kind in PROGRAMS:
        model, arrays, loss_of, _ = PROGRAMS[kind](lib, *map(int, filter(None, sizes.split(","))))
        loss_of = wrap(loss_of)
    else:
        workload = parse(name)
        model, criterion = wrap(networks.network(lib, workload)), networks.loss(lib, workload)
        (x, y), size = workload.data(), workload.batch
        arrays = [(x[start : start + size], y[start : start + size]) for start in range(0, len(x), size)]

        def loss_of(x: Any, y: Any) -> Any:
            return criterion(model(x), y)

    optimizer, batches = lib.optim.Adam(model.parameters()), itertools.cycle(arrays)

    def step() -> Any:
        optimizer.zero_grad()
        loss = loss_of(*map(lib.from_numpy, next(batches)))
        loss.backward()
        optimizer.step()
        return loss

    return step


def seconds_a_step(step: Callable[[], Any], seconds: float, steps: int = 1) -> float:
    start = time.perf_counter()
    for done in itertools.count(1):
        if not math.isfinite(step().item()):
            raise SystemExit("The loss is not finite.")
        if done >= steps and time.perf_counter() - start >= seconds:
            break
    return (time.perf_counter() - start) / done


def child(library: str, name: str, mode: str, cores: str) -> None:
    os.sched_setaffinity(0, CORES[: int(cores)])
    step = prepare(library, name, mode == "compiled")
    seconds_a_step(step, 0, WARM_UP_STEPS)
    seconds_a_step(step, WARM_UP_SECONDS)
    print(statistics.median(seconds_a_step(step, SAMPLE_SECONDS) for _ in range(5)) * 1e3)


def milliseconds(library: str, name: str, mode: str = "eager", cores: int = len(CORES)) -> float:
    command = [sys.executable, __file__, "--child", library, name, mode, str(cores)]
    return float(subprocess.run(command, env=environment(), check=True, stdout=subprocess.PIPE).stdout)


def compare(names: list[str]) -> None:
    print("| | PyTorch, ms | Unchanged, ms | Lead | `compile(model)`, ms | Lead |\n|---|--:|--:|--:|--:|--:|")
    leads = []
    for name in names:
        theirs = min(milliseconds("torch", name, cores=cores) for cores in {1, len(CORES)})
        ours = [milliseconds("schuss", name, mode) for mode in ("eager", "compiled")]
        leads.append([theirs / each for each in ours])
        cells = " | ".join(f"{each:.3g} | {theirs / each:.2f}x" for each in ours)
        print(f"| `{name}` | {theirs:.3g} | {cells} |", flush=True)
    means = [statistics.geometric_mean(column) for column in zip(*leads, strict=True)]
    print("| Geometric mean | | | {:.2f}x | | {:.2f}x |".format(*means))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=["tiny", "lenet", "resnet", "transformer", "lstm"])
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    child(*args.child) if args.child else compare(args.names)


if __name__ == "__main__":
    main()
