"""Times `fit` on a GPU beside PyTorch and JAX, all in true float32, and prints a Markdown table.

    gpu.py                                       every runner on the eight workloads
    gpu.py --awkward tiny                        one workload and its awkward neighbours
    gpu.py --runners schuss,torch:graph mlp:20,80,4:48:300

The runners of a few workloads compile at once, in processes of their own, and are then timed one at a time.
One that fails is reported, and the rest go on. The column for bfloat16 counts in no lead.
"""

import argparse
import sys
import time
from contextlib import ExitStack, closing

from harness import Trial, Worker, prepare_together, race
from report import Figures, announce, print_leads
from workloads import WORKLOADS, parse, with_neighbours

OURS = "schuss:fit"
EAGER = ["torch:eager", "torch:eager-nchw"]
CAPTURED = ["torch:graph", "torch:graph-nchw", "jax:scan", "jax:unroll"]
CAPTURED += ["jax:scan-graph", "jax:unroll-graph", "jax:flat-graph"]
RUNNERS = [OURS, f"{OURS}:bfloat16", *EAGER, *CAPTURED]
LOADS_CUDNN = "lenet:16,2,2:2:1"
WORKLOADS_AT_ONCE = 3  # each has four processes. They take turns on the GPU, which slows XLA's autotuning


def variables(runner: str, device: str) -> dict[str, str]:
    """The environment of a runner's process."""
    shared = {"NVIDIA_TF32_OVERRIDE": "0", "OPENBLAS_NUM_THREADS": "1"}
    if not runner.startswith("jax"):
        return shared
    flags = "--xla_gpu_enable_command_buffer=+WHILE,+CONVOLUTION" if runner.endswith("graph") else ""
    return shared | {"JAX_PLATFORMS": device, "XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_FLAGS": flags}


def measure(names: list[str], runners: list[str], args: argparse.Namespace) -> dict[str, Figures]:
    with ExitStack() as stack:
        trials, workers, options = [], {}, {"device": args.device}
        for name in names:
            for runner in runners:
                if runner.endswith("nchw") and len(parse(name).design.row) != 3:
                    continue
                environment = variables(runner, args.device)
                key = (name, runner.split(":")[0], *environment.values())
                if key not in workers:
                    workers[key] = stack.enter_context(closing(Worker(patience=args.seconds, **environment)))
                trials.append(Trial(runner, name, workers[key], options))

        # PyTorch gets the device to itself: cuDNN times its kernels, and eager steps crawl on a shared one.
        alone = [trial for trial in trials if trial.runner.startswith("torch")]
        warm_ups = [Trial("torch:eager", LOADS_CUDNN, w, options) for w in {trial.worker for trial in alone}]
        start = time.perf_counter()
        prepare_together(warm_ups + [trial for trial in trials if trial not in alone], args.seconds)
        for trial in alone:
            trial.prepare()
        print(f"Compiled in {time.perf_counter() - start:.0f} s.", file=sys.stderr)

        results = {}
        for name in names:
            results[name] = race([trial for trial in trials if trial.workload == name], args.rounds)
            announce("gpu", name, results[name])
        return results


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--awkward", action="store_true", help="add each workload's awkward neighbours")
    parser.add_argument("--runners", default="", help=f"names or their beginnings: {', '.join(RUNNERS)}")
    parser.add_argument("--rounds", type=int, default=3, help="samples of each runner (%(default)s)")
    parser.add_argument("--seconds", type=float, default=75, help="the limit on compiling (%(default)s)")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu rehearses the run")
    args = parser.parse_args()
    if not (runners := [runner for runner in RUNNERS if runner.startswith(tuple(args.runners.split(",")))]):
        parser.error(f"no runner begins with {args.runners}")

    names = with_neighbours(args.workloads) if args.awkward else args.workloads
    results = {}
    for start in range(0, len(names), WORKLOADS_AT_ONCE):
        results |= measure(names[start : start + WORKLOADS_AT_ONCE], runners, args)
    rivals = {"Lead over PyTorch eager": EAGER, "Over the best graph or scan": CAPTURED}
    print_leads(f"Microseconds per step on {args.device}", results, OURS, rivals)
    if OURS in runners and (failed := [name for name in names if OURS not in results[name]]):
        sys.exit(f"schuss failed on {', '.join(failed)}.")


if __name__ == "__main__":
    main()
