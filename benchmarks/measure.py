"""Times schuss beside its peers on Linux, and prints tables of the ratios in Markdown.

    measure.py                                             every peer on the eight workloads
    measure.py --awkward --peers jax:scan tiny             one workload and its awkward neighbours
    measure.py --peers torch:eager mlp:20,80,4:48:300      any shape: see workloads.py

A peer counts at its best, of one core and of all. schuss gets all the cores. Every library starts once with
an empty compile cache, and is then timed with a warm one. Times drift, so only ratios from one run count.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from workloads import AWKWARD, WORKLOADS, parse

PEERS = "torch:eager,torch:compile,jax:jit,jax:scan,jax:unroll,sklearn:fit"
# scikit-learn has only MLPs. Convolutions are many times slower inside scan than under jit.
UNFIT = {
    "mlp": (),
    "lenet": ("sklearn:fit", "jax:scan", "jax:unroll"),
    "resnet": ("sklearn:fit", "jax:scan", "jax:unroll"),
    "transformer": ("sklearn:fit", "jax:unroll"),
}
# A pinned OpenBLAS kernel slows the peers that are built on NumPy. Without bytecode, an editable schuss
# would parse its source at every import, which an installed library never does.
HANDICAPS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")
CORES = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Result:
    runner: str
    step_us: float
    cold_s: float  # from before the library's import to the end of the first epoch
    warm_s: float
    peak_mb: float


@dataclass(frozen=True)
class Comparison:
    ours: Result
    peers: list[Result]

    def ratio(self, figure: str) -> float:
        return min(getattr(peer, figure) for peer in self.peers) / getattr(self.ours, figure)


def python(*arguments: str, cache: str = "") -> str:
    """The last line that a fresh interpreter prints."""
    env = {name: value for name, value in os.environ.items() if name not in HANDICAPS}
    if cache:
        env |= dict.fromkeys(
            ["SCHUSS_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR"], cache
        )
        env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    return subprocess.check_output([sys.executable, *arguments], env=env, text=True).splitlines()[-1]


def measure(runner: str, name: str, core_counts: set[int]) -> Result:
    trial = [str(Path(__file__).with_name("trial.py")), runner, name]
    with tempfile.TemporaryDirectory() as cache:
        cold = json.loads(python(*trial, str(CORES), "start", cache=cache))
        warm = [json.loads(python(*trial, str(cores), cache=cache)) for cores in core_counts]
    step_us, warm_s, peak_mb = (min(run[key] for run in warm) for key in ("step_us", "first_s", "peak_mb"))
    result = Result(runner, step_us, cold["first_s"], warm_s, peak_mb)
    print(json.dumps({"workload": name, **asdict(result)}), file=sys.stderr)
    return result


def import_milliseconds(*modules: str) -> list[float]:
    """The modules take turns, so that drift affects them alike."""
    script = "import time; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"
    rounds = [[float(python("-c", script.format(module))) for module in modules] for _ in range(9)]
    return [1000 * statistics.median(times) for times in zip(*rounds, strict=True)]


def print_table(title: str, rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(f"\n### {title}\n")
    for row in [rows[0], ["-" * width for width in widths], *rows[1:]]:
        print("|", " | ".join(map(str.ljust, row, widths)), "|")


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def summarise(results: dict[str, Comparison], ours: str) -> None:
    for title, key in [
        ("Microseconds per step", "step_us"),
        ("Seconds from import to the end of the first epoch, empty cache", "cold_s"),
        ("Seconds from import to the end of the first epoch, warm cache", "warm_s"),
        ("Peak memory in MB", "peak_mb"),
    ]:
        runners = list(dict.fromkeys(peer.runner for result in results.values() for peer in result.peers))
        rows = [["Workload", ours, *runners, "Best peer / ours"]]
        for name, result in results.items():
            values = {run.runner: figure(getattr(run, key)) for run in [result.ours, *result.peers]}
            rows.append(
                [name, *(values.get(run, "") for run in [ours, *runners]), f"{result.ratio(key):.2f}x"]
            )
        mean = statistics.geometric_mean(result.ratio(key) for result in results.values())
        print_table(title, [*rows, ["Geometric mean", "", *[""] * len(runners), f"{mean:.2f}x"]])

    leads = {name: result.ratio("step_us") for name, result in results.items()}
    kept = [
        [name, f"{lead:.2f}x", f"{lead / leads[base]:.0%}"]
        for name, lead in leads.items()
        if name in AWKWARD and (base := name.split("/")[0]) in leads
    ]
    if kept:
        print_table("Awkward shapes", [["Workload", "Lead per step", "Of the round shape's lead"], *kept])

    schuss, numpy = import_milliseconds("schuss", "numpy")
    row = [figure(schuss), figure(numpy), f"{schuss / numpy:.2f}"]
    print_table("Milliseconds to import", [["schuss", "NumPy", "schuss / NumPy"], row])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--awkward", action="store_true", help="add each workload's awkward neighbours")
    parser.add_argument("--ours", default="schuss:fit", choices=["schuss:fit", "schuss:step", "schuss:eager"])
    parser.add_argument("--peers", default=PEERS, help="default: %(default)s")
    args = parser.parse_args()

    neighbours = list(AWKWARD) if args.awkward else []
    names = [
        name for base in args.workloads for name in [base, *neighbours] if base in (name, name.split("/")[0])
    ]
    peers = {}
    for name in names:
        try:
            peers[name] = [peer for peer in args.peers.split(",") if peer not in UNFIT[parse(name).kind]]
        except (ValueError, TypeError, KeyError):
            parser.error(
                f"{name} is neither a workload's name nor KIND:DIM,DIM,...:BATCH:FULL_BATCHES[:REST]"
            )
        if not peers[name]:
            parser.error(f"none of these peers suits {name}")
    python("-c", "import schuss; print()")  # writes the bytecode
    results = {
        name: Comparison(
            measure(args.ours, name, {CORES}), [measure(peer, name, {1, CORES}) for peer in peers[name]]
        )
        for name in names
    }
    summarise(results, args.ours)


if __name__ == "__main__":
    main()
