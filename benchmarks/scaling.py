"""Training on two MPI ranks, and on a mapped file larger than memory: `scaling.py [PART]`.

Linux only. Every figure comes from fresh processes, and the contestants take turns.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import networks
import schuss
from workloads import parse

TRIAL = Path(__file__).with_name("scaling_trial.py")
LAUNCHER = Path(sys.executable).with_name("mpiexec.gforker")  # it does not listen on the network
CAP_BYTES = 256 << 20
WIDTH = 784
# Assumed, not measured: seconds for a message to arrive, and bytes a second.
NETWORKS = {"100 Gb/s, 2 µs": (2e-6, 12.5e9), "10 Gb/s, 30 µs": (30e-6, 1.25e9)}


def trial(*arguments: object, ranks: int = 1) -> dict[str, float]:
    launch = [LAUNCHER, "-n", ranks] if ranks > 1 else []
    command = map(str, [*launch, sys.executable, TRIAL, *arguments])
    threads = {"OMP_NUM_THREADS": "1"} if arguments[0] not in ("mapped", "loaded") else {}
    job = subprocess.run(list(command), env=os.environ | threads, stdout=subprocess.PIPE, check=True)
    return json.loads(job.stdout)


def medians(rounds: int, contestants: dict[object, tuple[int, list[object]]]) -> dict[object, float]:
    """Milliseconds for a step."""
    samples = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, (ranks, arguments) in contestants.items():
            samples[name].append(trial(*arguments, ranks=ranks)["step_ms"])
    return {name: statistics.median(each) for name, each in samples.items()}


def ranks(options: argparse.Namespace) -> None:
    print("| Workload | One rank, ms | Two ranks, ms | Gain | PyTorch DDP, ms | Lead |")
    print("|---" * 6 + "|")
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


def projection(options: argparse.Namespace) -> None:
    """Rows a second against one node's, from a step measured here and a model of the network."""
    print("| Workload | Nodes | Global batch | Step, ms (measured) | " + " | ".join(NETWORKS) + " |")
    print("|---" * (4 + len(NETWORKS)) + "|")
    for name in options.workloads:
        workload = parse(name)
        model = networks.network(schuss, workload)
        size = sum(4 * weight.numel() for weight in model.parameters())
        # The gradients, the loss's denominator, and two for each batch norm.
        messages = 2 + 2 * sum(isinstance(each, schuss.nn.BatchNorm2d) for each in model.modules())
        splits = [(nodes, workload.batch // nodes) for nodes in (8, 64) if workload.batch >= 2 * nodes]
        shape = f"{workload.kind}:{','.join(map(str, workload.dims))}"
        sizes = {workload.batch, *(rows for _, rows in splits)}
        step = medians(options.rounds, {rows: (1, ["schuss", f"{shape}:{rows}:10"]) for rows in sizes})
        for nodes, rows in *splits, (64, workload.batch):
            waits = [1e3 * seconds_summing(nodes, size, messages, *each) for each in NETWORKS.values()]
            gains = [nodes * rows / workload.batch * step[workload.batch] / (step[rows] + ms) for ms in waits]
            cells = [
                f"`{name}`",
                nodes,
                f"{nodes * rows:,}",
                f"{step[rows]:.3g}",
                *map("{:.2g}x".format, gains),
            ]
            print("| " + " | ".join(map(str, cells)) + " |")


def seconds_summing(nodes: int, size: int, messages: int, latency: float, bandwidth: float) -> float:
    """Reduce-scatter and then gather, each in log₂(nodes) rounds. Small messages take the rounds once."""
    return (messages + 1) * math.log2(nodes) * latency + 2 * size * (1 - 1 / nodes) / bandwidth


if __name__ == "__main__":
    parts = {part.__name__: part for part in (ranks, mapped, sums, projection)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    parser.add_argument("--workloads", nargs="+", default=["wide", "resnet"])
    parser.add_argument("--types", nargs="+", default=["float32", "float16"])
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    for name in [given.part] if given.part else parts:
        parts[name](given)
