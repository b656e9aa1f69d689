"""Times schuss beside its peers on Linux, and prints tables in Markdown.

    measure.py                                          fit, beside every peer, on the eight workloads
    measure.py --suite all                              every way of using schuss
    measure.py --suite random --seed 5                  another 30 architectures
    measure.py --awkward --peers jax:scan tiny          one workload and its awkward neighbours
    measure.py --peers torch:eager mlp:20,80,4:48:300   any shape: see workloads.py

A peer counts at its best, of one core and of all. schuss gets all the cores. Times drift, so only ratios from
one run count. Each workload's figures also go to standard error, as a line of JSON.
"""

import argparse
from contextlib import ExitStack, closing
from dataclasses import replace

from harness import CORES, HOPELESS, Trial, Worker, prepare_together, race
from report import Figures, announce, print_leads
from schuss.compiler.cpu.target import host
from suites import Suite, suites, suits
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


def compare(name: str, suite: Suite, workers: Workers, rounds: int) -> Figures:
    peers = [peer for group in suite.rivals.values() for peer in group if suits(peer, name)]
    slow_to_build = [peer for peer in peers if peer.startswith("torch:compile")]
    trials = [
        workers.trial(runner, name, cores, suite)
        for runner in [suite.ours, *peers]
        for cores in {len(CORES) if runner.startswith("schuss") else 1, len(CORES)}
        if runner not in slow_to_build
    ]
    prepare_together(trials)
    # torch.compile takes half a minute, so it runs only where eager PyTorch is not already hopeless.
    first = race(trials, rounds=1)
    best = min((first[peer] for peer in peers if peer in first), default=0)
    for peer in slow_to_build:
        if first.get(peer.replace("compile", "eager"), 0) <= HOPELESS * best:
            trials.append(workers.trial(peer, name, len(CORES), suite))
            trials[-1].prepare()
    figures = race(trials, rounds)
    for worker in {trial.worker for trial in trials if trial.first_seconds}:
        worker.call("forget")
    return figures


def measure(label: str, suite: Suite, workers: Workers, rounds: int) -> None:
    results = {}
    for name in suite.workloads:
        results[name] = compare(name, suite, workers, rounds)
        announce(label, name, results[name])
    print_leads(f"{suite.title}: microseconds per step or call", results, suite.ours, suite.rivals)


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
            measure(label, suite, workers, args.rounds)


if __name__ == "__main__":
    main()
