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

LANES = max(1, len(CORES) // 2)  # so many workloads are compiled at once


class Workers(ExitStack):
    """One process for each library, number of cores and lane, so that each is imported only once there."""

    def __init__(self) -> None:
        super().__init__()
        self.started: dict[tuple, Worker] = {}

    def trial(self, runner: str, name: str, cores: int, lane: int, suite: Suite) -> Trial:
        key = (runner.split(":")[0], cores, lane, *suite.variables)
        if key not in self.started:
            self.started[key] = self.enter_context(closing(Worker(cores, lane, **suite.variables)))
        return Trial(runner, name, self.started[key], suite.options if runner == suite.ours else {})


class Contest:
    """One workload's trials, on each number of cores."""

    def __init__(
        self, name: str, lane: int, suite: Suite, workers: Workers, args: argparse.Namespace
    ) -> None:
        self.name, self.args = name, args
        self.trial = lambda runner, cores: workers.trial(runner, name, cores, lane, suite)
        peers = [peer for group in suite.rivals.values() for peer in group if suits(peer, name)]
        self.slow_to_build = [peer for peer in peers if peer.startswith("torch:compile")]
        fewer = {4**n for n in range(5) if 4**n < max(args.cores)}
        self.trials = [
            self.trial(runner, cores)
            for runner in [suite.ours, *peers]
            for cores in sorted({*args.cores, *(() if runner.startswith("schuss") else fewer)})
            if runner not in self.slow_to_build
        ]

    def race(self, cores: int, rounds: int) -> Figures:
        fit = [t for t in self.trials if t.worker.cores == cores or (t.worker.cores < cores and not t.ours)]
        return race(fit, rounds, self.args.seconds)

    def late_entries(self) -> list[Trial]:
        """torch.compile takes half a minute, so it runs only where eager PyTorch is not already hopeless."""
        late = []
        for cores in self.args.cores:
            first = self.race(cores, rounds=1)
            best = min((time for runner, time in first.items() if not runner.startswith("schuss")), default=0)
            for peer in self.slow_to_build:
                if first.get(peer.replace("compile", "eager"), 0) <= HOPELESS * best:
                    late.append(self.trial(peer, cores))
        self.trials += late
        return late


def measure(label: str, suite: Suite, workers: Workers, args: argparse.Namespace) -> None:
    results: dict[int, dict[str, Figures]] = {cores: {} for cores in args.cores}
    for start in range(0, len(suite.workloads), LANES):
        names = suite.workloads[start : start + LANES]
        contests = [Contest(name, lane, suite, workers, args) for lane, name in enumerate(names)]
        prepare_together(trial for contest in contests for trial in contest.trials)
        prepare_together([trial for contest in contests for trial in contest.late_entries()])
        for contest in contests:
            for cores, own in results.items():
                own[contest.name] = contest.race(cores, args.rounds)
                announce(f"{label} on {cores}", contest.name, own[contest.name])
            for worker in {trial.worker for trial in contest.trials if trial.first_seconds}:
                worker.call("forget")
    for cores, own in results.items():
        title = f"{suite.title}, on {cores} of {len(CORES)} cores: microseconds per step or call"
        print_leads(title, own, suite.ours, suite.rivals)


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
