"""Training on two MPI ranks, and on a mapped file larger than memory: `scaling.py [ranks|mapped|sums]`.

Linux only. Every figure comes from fresh processes, and the contestants take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

TRIAL = Path(__file__).with_name("scaling_trial.py")
LAUNCHER = Path(sys.executable).with_name("mpiexec.gforker")  # it does not listen on the network
CAP_BYTES = 256 << 20
WIDTH = 784


def trial(*arguments: object, ranks: int = 1) -> dict[str, float]:
    launch = [LAUNCHER, "-n", ranks] if ranks > 1 else []
    command = map(str, [*launch, sys.executable, TRIAL, *arguments])
    threads = {"OMP_NUM_THREADS": "1"} if arguments[0] not in ("mapped", "loaded") else {}
    job = subprocess.run(list(command), env=os.environ | threads, stdout=subprocess.PIPE, check=True)
    return json.loads(job.stdout)


def medians(rounds: int, contestants: dict[str, tuple[int, list[object]]]) -> dict[str, float]:
    """Milliseconds for a step."""
    samples = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, (ranks, arguments) in contestants.items():
            samples[name].append(trial(*arguments, ranks=ranks)["step_ms"])
    return {name: statistics.median(each) for name, each in samples.items()}


def ranks(options: argparse.Namespace) -> None:
    print(
        "| Workload | One rank, ms | Two ranks, ms | Gain | PyTorch DDP, ms | Lead |\n|---|---|---|---|---|---|"
    )
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            contestants = {"one": (1, ["schuss", name]), "two": (2, ["schuss", name])}
            contestants["ddp"] = 2, ["ddp", name, folder]
            one, two, ddp = medians(options.rounds, contestants).values()
        print(f"| `{name}` | {one:.2f} | {two:.2f} | {one / two:.2f}x | {ddp:.1f} | {ddp / two:.2f}x |")


def mapped(options: argparse.Namespace) -> None:
    print("| File | Cap, MiB | In memory, ms | Mapped, ms | Speed |\n|---|---|---|---|---|")
    for dtype in options.types:
        with tempfile.TemporaryDirectory() as folder:
            write_rows(Path(folder), np.dtype(dtype))
            contestants = {"loaded": (1, ["loaded", folder]), "mapped": (1, ["mapped", folder, CAP_BYTES])}
            loaded, on_disk = medians(options.rounds, contestants).values()
        size = f"{4 * CAP_BYTES >> 20} MiB of {dtype}"
        print(f"| {size} | {CAP_BYTES >> 20} | {loaded:.3f} | {on_disk:.3f} | {loaded / on_disk:.0%} |")


def write_rows(folder: Path, dtype: np.dtype) -> None:
    """Four times the cap, as copies of one random block."""
    random, rows = np.random.default_rng(0), -(-4 * CAP_BYTES // (WIDTH * dtype.itemsize))
    block = random.standard_normal((4096, WIDTH), dtype=np.float32)
    labels, block = (block @ random.standard_normal((WIDTH, 10))).argmax(1), block.astype(dtype)
    x = np.lib.format.open_memmap(folder / "x.npy", "w+", dtype, (rows, WIDTH))
    for start in range(0, rows, len(block)):
        x[start : start + len(block)] = block[: rows - start]
    x.flush()
    np.save(folder / "y.npy", np.resize(labels, rows))


def sums(options: argparse.Namespace) -> None:
    print("| Message | Two ranks on one host, µs |\n|---|---|")
    for size, microseconds in trial("sums", ranks=2).items():
        print(f"| {int(size):,} bytes | {microseconds:,.1f} |")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (ranks, mapped, sums)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    parser.add_argument("--workloads", nargs="+", default=["wide", "resnet"])
    parser.add_argument("--types", nargs="+", default=["float32", "float16"])
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    for name in [given.part] if given.part else parts:
        parts[name](given)
