"""What schuss costs besides its steps, each measured in a new process on Linux.

start    seconds to the end of the first epoch and peak memory, beside the peers
growth   how time, memory and compiling grow with ten times the rows, the depth or the sequence length
"""

import argparse
import math
import statistics
import subprocess
import sys
import tempfile
from contextlib import closing
from itertools import pairwise

from harness import Trial, Worker, environment, race
from report import announce, figure, print_leads, print_table
from suites import suits
from workloads import WORKLOADS, Workload, parse

OURS = "schuss:fit"
QUICK_TO_START = ["torch:eager", "jax:jit", "sklearn:fit"]
TENFOLD = {
    "Rows of an MLP": ("mlp:54,256,256,7:256:60", "mlp:54,256,256,7:256:600"),
    "Depth of an MLP": (f"mlp:{'128,' * 5}7:128:20", f"mlp:{'128,' * 41}7:128:20"),
    "Depth of a transformer": ("transformer:65,64,64,4,2:16:4", "transformer:65,64,64,4,20:16:4"),
    "Length of a sequence": ("transformer:65,64,64,4,2:16:4", "transformer:65,640,64,4,2:16:4"),
}


def caching_in(folder: str) -> closing[Worker]:
    folders = dict.fromkeys(["SCHUSS_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR"], folder)
    return closing(Worker(**folders, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0"))


def first_epoch(runner: str, name: str, cache: str) -> tuple[float, float]:
    """Seconds from before the library's import, and the process's peak megabytes."""
    with caching_in(cache) as worker:
        (trial := Trial(runner, name, worker)).prepare()
        return trial.first_seconds, worker.call("peak_megabytes")


def import_milliseconds(*modules: str) -> list[float]:
    """The modules take turns, so that drift affects them alike."""

    def seconds(module: str) -> float:
        script = (
            f"import time; start = time.perf_counter(); import {module}; print(time.perf_counter() - start)"
        )
        return float(subprocess.check_output([sys.executable, "-c", script], env=environment()))

    rounds = [list(map(seconds, modules)) for _ in range(9)]
    return [1000 * statistics.median(times) for times in zip(*rounds, strict=True)]


def start() -> None:
    schuss, numpy = import_milliseconds("schuss", "numpy")
    print_table("Milliseconds to import", [["schuss", "NumPy"], [figure(schuss), figure(numpy)]])
    cold, warm, memory = ({name: {} for name in WORKLOADS} for _ in range(3))
    for name in WORKLOADS:
        for runner in filter(lambda runner: suits(runner, name), [OURS, *QUICK_TO_START]):
            with tempfile.TemporaryDirectory() as cache:
                first = first_epoch(runner, name, cache)
                second = first_epoch(runner, name, cache) if runner.startswith(("schuss", "jax")) else first
            cold[name][runner], warm[name][runner], memory[name][runner] = first[0], *second
    for title, results in [
        ("Seconds to the end of the first epoch, empty cache", cold),
        ("Seconds to the end of the first epoch, warm cache", warm),
        ("Peak memory in MB", memory),
    ]:
        print_leads(title, results, OURS, {"Lead": QUICK_TO_START})


def multiplications(workload: Workload) -> float:
    """In the matrix products of an epoch's forward passes."""
    if workload.kind == "mlp":
        per_row = sum(map(math.prod, pairwise(workload.dims)))
    else:
        vocabulary, length, width, _, depth = workload.dims
        per_row = length * width * (depth * (12 * width + 2 * length) + vocabulary)
    return per_row * workload.batch * workload.steps


def footprint(name: str) -> dict[str, float]:
    """What the workload takes beyond a trivial one, which pays for the imports."""
    with tempfile.TemporaryDirectory() as cache, caching_in(cache) as worker:
        Trial(OURS, "mlp:2,2:2:2", worker).prepare()
        floor = worker.call("peak_megabytes")
        (trial := Trial(OURS, name, worker)).prepare()
        epoch = race([trial], rounds=3)[OURS] * parse(name).steps / 1e6
        return {
            "Arithmetic": multiplications(parse(name)) / 1e9,
            "Epoch, s": epoch,
            "Memory, MB": worker.call("peak_megabytes") - floor,
            "Compiling, s": trial.first_seconds - epoch,
        }


def growth() -> None:
    rows = []
    for change, names in TENFOLD.items():
        small, large = map(footprint, names)
        announce("growth", change, {key: large[key] / small[key] for key in small})
        cells = [
            f"{figure(small[key])} to {figure(large[key])}: {large[key] / small[key]:.1f}x" for key in small
        ]
        rows.append([change, *cells])
    print_table("Growth", [["Ten times the", *small], *rows])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["start", "growth"])
    {"start": start, "growth": growth}[parser.parse_args().what]()
