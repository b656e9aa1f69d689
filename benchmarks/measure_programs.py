"""Times the programs of programs.py as a compiled step in one's own loop, each library in its own process.

    python benchmarks/measure_programs.py [--peers torch,torch-compile,jax] [NAME[:SIZE,...] ...]

Each run prints a line of JSON: `step_ms` is a median, `first_s` the first pass over the batches with an empty
compile cache, and `peak_mb` the process's peak. A peer counts at its better of one core and all. The last
line gives, for each program: `lead`, the best peer's step time over ours; `start`, our `first_s` over that of
JAX or eager PyTorch, whichever is slower; and `memory`, our peak over PyTorch's.
"""

import argparse
import importlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import environment

LOOPS = ("lstm", "gru", "ode", "ode_scan")  # JAX has only these, and torch.compile takes minutes on them
ONLY_EAGER = ("packed", "ratings", "graph_csr")  # torch.compile takes no packed or sparse tensors


def prepare(runner: str, name: str, sizes: list[int]) -> tuple[Callable[[], float], int]:
    if runner == "jax":
        return importlib.import_module("programs_jax").prepare(name, sizes)
    lib = importlib.import_module(runner.removesuffix("-compile"))
    model, arrays, loss, sgd = importlib.import_module("programs").PROGRAMS[name](lib, *sizes)
    batches = [tuple(map(lib.from_numpy, batch)) for batch in arrays]
    if runner != "schuss" and arrays[0][0].ndim == 4:
        model.to(memory_format=lib.channels_last)
        batches = [(x.contiguous(memory_format=lib.channels_last), *rest) for x, *rest in batches]
    fused = {} if runner == "schuss" else {"fused": True}
    optimizer = (
        lib.optim.SGD(model.parameters(), 1e-3) if sgd else lib.optim.Adam(model.parameters(), 1e-3, **fused)
    )
    if runner == "torch-compile":
        loss = lib.compile(loss)

    def step(*batch: Any) -> Any:
        optimizer.zero_grad()
        value = loss(*batch)
        value.backward()
        optimizer.step()
        return value

    run = lib.compile(step) if runner == "schuss" else step
    return lambda: [run(*batch) for batch in batches][-1].item(), len(batches)


def child(runner: str, spec: str, cores: int) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    name, _, sizes = spec.partition(":")
    epoch, steps = prepare(runner, name, [int(n) for n in sizes.split(",") if n])

    def timed(epochs: int) -> float:
        start = time.perf_counter()
        if not all(math.isfinite(epoch()) for _ in range(epochs)):
            raise SystemExit(f"{runner} on {spec}: the loss is not finite")
        return (time.perf_counter() - start) / epochs

    first = timed(1)
    epochs = math.ceil(0.3 / timed(1))
    seconds = statistics.median(timed(epochs) for _ in range(5))
    peak_kb = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    print(
        json.dumps(
            {
                "program": spec,
                "with": runner,
                "cores": cores,
                "step_ms": round(seconds / steps * 1e3, 4),
                "first_s": round(first, 2),
                "peak_mb": peak_kb // 1024,
            }
        )
    )


def run(runner: str, spec: str, cores: int, limit: float) -> dict[str, Any]:
    command = [sys.executable, __file__, "--child", runner, spec, str(cores)]
    with tempfile.TemporaryDirectory() as cache:
        try:
            out = subprocess.run(
                command,
                env=environment(SCHUSS_CACHE_DIR=cache),
                check=True,
                timeout=limit,
                stdout=subprocess.PIPE,
                text=True,
            ).stdout
            result = json.loads(out.splitlines()[-1])
        except subprocess.SubprocessError as error:
            result = {
                "program": spec,
                "with": runner,
                "failed": type(error).__name__,
                "step_ms": math.inf,
                "first_s": math.inf,
                "peak_mb": math.inf,
            }
    print(json.dumps(result), flush=True)
    return result


def compare(spec: str, peers: list[str], limit: float) -> dict[str, float]:
    cores, name = len(os.sched_getaffinity(0)), spec.partition(":")[0]
    unfit = (
        ("torch-compile",) if name in LOOPS else ("jax", "torch-compile") if name in ONLY_EAGER else ("jax",)
    )
    theirs = [
        run(p, spec, n, limit)
        for p in peers
        if p not in unfit
        for n in sorted({cores if "compile" in p else 1, cores})
    ]
    ours = run("schuss", spec, cores, limit)
    start = max((r["first_s"] for r in theirs if r["with"] != "torch-compile"), default=float("nan"))
    return {
        "lead": round(min(r["step_ms"] for r in theirs) / ours["step_ms"], 2),
        "start": round(ours["first_s"] / start, 1),
        "memory": round(ours["peak_mb"] / theirs[0]["peak_mb"], 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("programs", nargs="*", default=list(importlib.import_module("programs").PROGRAMS))
    parser.add_argument("--peers", default="torch,torch-compile,jax")
    parser.add_argument("--limit", type=float, default=150, help="seconds for each run")
    args = parser.parse_args()
    print(json.dumps({spec: compare(spec, args.peers.split(","), args.limit) for spec in args.programs}))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        child(sys.argv[2], sys.argv[3], int(sys.argv[4]))
    else:
        main()
