"""Times schuss beside its peers on Linux, and prints tables in Markdown.

    measure.py                                          fit, beside every peer, on the eight workloads
    measure.py --suite all                              every way of using schuss
    measure.py --suite random --seed 5                  another 30 architectures
    measure.py --awkward --peers jax:scan tiny          one workload and its awkward neighbours
    measure.py --cores 8,16                             a table for each number of cores
    measure.py --peers torch:eager mlp:20,80,4:48:300   any shape: see workloads.py

schuss gets all the cores of a table. A peer counts at its best of that many, of those of the earlier tables,
and of 1, 4, 16 and so on. Times drift, so only ratios from one run count. Each workload's figures also go to
standard error, as a line of JSON.
"""

import argparse
from contextlib import ExitStack, closing
from dataclasses import replace

from harness import CORES, HOPELESS, Trial, Worker, prepare_together, race
from report import Figures, announce, print_leads
from schuss.compiler.cpu.target import host
from suites import Suite, suites, suits
from worker import SAMPLE_SECONDS
from workloads import parse, with_neighbours


class Workers(ExitStack):
    """One process for each library and number of cores, so that each is imported only once."""

    def __init__(self) -> None:
        super().__init__()
        self.started: dict[tuple, Worker] = {}

    def trial(self, runner: str, name: str, cores: int, suite: Suite) -> Trial:
        key = (runner.split(":")[0], cores, *suite.variables)
        if key not in self.started:
            self.started[key] = self.enter_context(closing(Worker(cores, **suite.variables)))
        return Trial(runner, name, self.started[key], suite.options if runner == suite.ours else {})


def compare(name: str, suite: Suite, workers: Workers, args: argparse.Namespace) -> dict[int, Figures]:
    """One workload's figures, by the number of cores."""
    peers = [peer for group in suite.rivals.values() for peer in group if suits(peer, name)]
    slow_to_build = [peer for peer in peers if peer.startswith("torch:compile")]
    fewer = {4**n for n in range(5) if 4**n < max(args.cores)}
    trials = [
        workers.trial(runner, name, cores, suite)
        for runner in [suite.ours, *peers]
        for cores in sorted({*args.cores, *(() if runner.startswith("schuss") else fewer)})
        if runner not in slow_to_build
    ]
    prepare_together(trials)

    def race_on(cores: int, rounds: int) -> Figures:
        entries = [t for t in trials if t.worker.cores == cores or (t.worker.cores < cores and not t.ours)]
        return race(entries, rounds, args.seconds)

    figures = {}
    for cores in args.cores:
        # torch.compile takes half a minute, so it runs only where eager PyTorch is not already hopeless.
        first = race_on(cores, rounds=1)
        best = min((first[peer] for peer in peers if peer in first), default=0)
        for peer in slow_to_build:
            if first.get(peer.replace("compile", "eager"), 0) <= HOPELESS * best:
                trials.append(workers.trial(peer, name, cores, suite))
                trials[-1].prepare()
        figures[cores] = race_on(cores, args.rounds)
    for worker in {trial.worker for trial in trials if trial.first_seconds}:
        worker.call("forget")
    return figures


def measure(label: str, suite: Suite, workers: Workers, args: argparse.Namespace) -> None:
    tables: dict[int, dict[str, Figures]] = {cores: {} for cores in args.cores}
    for name in suite.workloads:
        for cores, figures in compare(name, suite, workers, args).items():
            tables[cores][name] = figures
            announce(f"{label} on {cores}", name, figures)
    for cores, table in tables.items():
        title = f"{suite.title}, on {cores} of {len(CORES)} cores: microseconds per step or call"
        print_leads(title, table, suite.ours, suite.rivals)


def numbers_of_cores(text: str) -> list[int]:
    counts = sorted(set(map(int, text.split(","))))
    if not 1 <= counts[0] <= counts[-1] <= len(CORES):
        raise argparse.ArgumentTypeError(f"there are from 1 to {len(CORES)} cores")
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", help="in place of the suite's own")
    parser.add_argument("--suite", default="fit", help=f"all, or some of {','.join(suites(0))}")
    parser.add_argument("--seed", type=int, default=0, help="of the random architectures")
    parser.add_argument("--awkward", action="store_true", help="add each workload's awkward neighbours")
    parser.add_argument("--peers", help="in place of the suite's own, such as torch:eager,jax:scan")
    parser.add_argument("--rounds", type=int, default=5, help="samples of each runner (%(default)s)")
    parser.add_argument("--seconds", type=float, default=SAMPLE_SECONDS, help="for a sample (%(default)s)")
    parser.add_argument("--cores", type=numbers_of_cores, default=[len(CORES)], help="such as 8,16")
    args = parser.parse_args()

    known = suites(args.seed)
    labels = list(known) if args.suite == "all" else args.suite.split(",")
    if unknown := set(labels) - set(known):
        parser.error(f"there is no suite named {', '.join(unknown)}")
    for name in args.workloads:
        try:
            _ = parse(name).design
        except (ValueError, TypeError, KeyError):
            parser.error(
                f"{name} is neither a workload's name nor KIND:DIM,DIM,...:BATCH:FULL_BATCHES[:REST]"
            )

    with Workers() as workers:
        for label in labels:
            if label == "avx2" and host().vector_bytes <= 32:
                print("\nThis processor has nothing wider than AVX2, so the suite avx2 would repeat fit.")
                continue
            if label == "bfloat16" and not host().fast_bfloat16:
                print(
                    "\nThis processor has no fast bfloat16 instructions, so bfloat16 can gain nothing here."
                )
            suite, names = known[label], args.workloads or known[label].workloads
            rivals = {"Lead": args.peers.split(",")} if args.peers else suite.rivals
            suite = replace(suite, workloads=with_neighbours(names) if args.awkward else names, rivals=rivals)
            measure(label, suite, workers, args)


if __name__ == "__main__":
    main()
