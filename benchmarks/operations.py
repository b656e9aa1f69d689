"""Times every public operation and layer, compiled, beside PyTorch's, and lists the worst first.

    python benchmarks/operations.py [PATTERN] [--sizes 64 1024] [--threads 1] [--record FILE]

A step computes one expression of operations_cases.py, and its gradients for all operands and weights. Both
libraries must agree on the results, and must write them to memory: PyTorch's views are copied. A time is the
least of several. On one thread it is the processor's time, which other processes disturb less.

"Growth" is the factor by which the step grew from the first size to the last, over the factor by which its
arithmetic did. Leaving the caches accounts for up to about 3.
"""

import argparse
import ast
import gc
import json
import math
import os
import re
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import schuss
from operations_cases import CASES, CONSTANT, operands, sizes

SAMPLE_SECONDS, SAMPLES = 0.002, 4
Clock = Callable[[], float]


class Timing(NamedTuple):
    """In seconds."""

    theirs: float = math.nan
    ours: float = math.nan
    compiling: float = math.nan
    fault: str = ""

    @property
    def lead(self) -> float:
        return 0 if self.fault else self.theirs / self.ours


def leaves(result: Any) -> list[Any]:
    return (
        [leaf for part in result for leaf in leaves(part)] if isinstance(result, tuple | list) else [result]
    )


class Step:
    """A case in one library. A layer at the head of the expression is built once."""

    def __init__(self, lib: Any, case: str, n: int) -> None:
        scope = {"L": lib, "nn": lib.nn, "F": lib.nn.functional, "D": lib.distributions, **sizes(n)}
        tree, makers = ast.parse(case, mode="eval").body, operands(n)
        self.lib, self.layer = lib, lib.nn.Identity()
        if case.startswith("nn."):
            self.layer = scope["layer"] = eval(ast.unparse(tree.func), scope)
            tree.func = ast.Name("layer")
        names = sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} & makers.keys())
        self.forward = eval(f"lambda {', '.join(names)}: {ast.unparse(tree)}", scope)
        self.operands = [lib.tensor(makers[name]()) for name in names]
        self.varies = [
            x.is_floating_point() and name not in CONSTANT
            for name, x in zip(names, self.operands, strict=True)
        ]

    def __call__(self, operands: list[Any], cotangents: list[Any]) -> list[Any]:
        operands = [
            x.detach().requires_grad_() if v else x for x, v in zip(operands, self.varies, strict=True)
        ]
        results = leaves(self.forward(*operands))
        if not cotangents:
            return results
        sources = [x for x in (*operands, *self.layer.parameters()) if x.requires_grad]
        roots = [x for x in results if x.requires_grad]
        gradients = self.lib.autograd.grad(roots, sources, cotangents, allow_unused=True)
        return [x.detach() for x in (*results, *gradients) if x is not None]


def prepare(case: str, n: int) -> tuple[Callable[[], list[Any]], Callable[[], list[Any]]]:
    """PyTorch's step, and schuss's with the same numbers."""
    theirs, ours = Step(torch, case, n), Step(schuss, case, n)
    ours.layer.load_state_dict(
        {key: schuss.tensor(x.numpy()) for key, x in theirs.layer.state_dict().items()}
    )
    cotangents = [torch.rand(x.shape, dtype=x.dtype) for x in theirs(theirs.operands, []) if x.requires_grad]
    our_cotangents, compiled = [schuss.tensor(x.numpy()) for x in cotangents], schuss.compile(ours.__call__)
    given = {x.untyped_storage().data_ptr() for x in theirs.operands + cotangents}
    views = [
        x.untyped_storage().data_ptr() in given or 0 in x.stride()
        for x in theirs(theirs.operands, cotangents)
    ]

    def their_step() -> list[Any]:
        results = zip(theirs(theirs.operands, cotangents), views, strict=True)
        return [x.clone(memory_format=torch.contiguous_format) if view else x for x, view in results]

    return their_step, lambda: compiled(ours.operands, our_cotangents)


def agree(expected: list[Any], found: list[Any]) -> bool:
    """On the whole, since a tie or a rounding may send single elements elsewhere."""
    pairs = [
        [np.nan_to_num(x.numpy().astype(float), posinf=0, neginf=0) for x in pair]
        for pair in zip(expected, found, strict=True)
    ]
    return all(
        a.shape == b.shape and abs(a - b).sum() <= 0.01 * abs(a).sum() + 1e-5 * a.size for a, b in pairs
    )


def seconds(step: Callable[[], Any], clock: Clock, calls: int = 1) -> float:
    start = clock()
    for _ in range(calls):
        step()
    return (clock() - start) / calls


def least_seconds(step: Callable[[], Any], clock: Clock) -> float:
    first = seconds(step, clock)
    calls, samples = math.ceil(SAMPLE_SECONDS / first), SAMPLES if first < 0.03 else 1
    return min(first, *(seconds(step, clock, calls) for _ in range(samples)))


def measure(case: str, n: int, clock: Clock) -> Timing:
    theirs, ours = prepare(case, n)
    state, first = torch.get_rng_state(), seconds(ours, clock)
    expected = theirs()
    if torch.equal(state, torch.get_rng_state()) and not agree(expected, ours()):
        return Timing(fault="The results differ")
    our_seconds = least_seconds(ours, clock)
    return Timing(least_seconds(theirs, clock), our_seconds, first - our_seconds)


def report(timings: dict[str, dict[int, Timing]], most: int) -> None:
    ns = list(next(iter(timings.values())))
    small, large = ns[0], ns[-1]
    columns = [f"Lead at {n}" for n in ns] + [
        f"At {large}, ms",
        "Growth",
        f"Compiling at {small}, s",
        f"At {large}, s",
    ]
    print(f"| | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for case, row in sorted(timings.items(), key=lambda item: min(each.lead for each in item[1].values()))[
        :most
    ]:
        growth = row[large].ours / row[small].ours / (large / small) ** CASES[case]
        cells = [each.fault or f"{each.lead:.2f}x" for each in row.values()]
        cells += [
            f"{x:.3g}" for x in (row[large].ours * 1e3, growth, row[small].compiling, row[large].compiling)
        ]
        print(f"| `{case}` | {' | '.join(cells)} |")
    for n in ns:
        leads = [row[n].lead for row in timings.values() if row[n].lead]
        mean, behind = statistics.geometric_mean(leads), sum(lead < 0.8 for lead in leads)
        print(f"\nAt {n}: a geometric mean of {mean:.2f}x. {behind} of {len(leads)} cases are below 0.8x.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that selects cases")
    parser.add_argument("--sizes", type=int, nargs="+", default=[64, 1024], help="multiples of 64")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--worst", type=int, default=len(CASES), help="how many cases to list")
    parser.add_argument(
        "--record", type=Path, help="keeps the timings, so that another run can go on from them"
    )
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    for lib in (torch, schuss):
        lib.set_num_threads(args.threads)
    clock = time.process_time if args.threads == 1 else time.perf_counter
    known = json.loads(args.record.read_text()) if args.record and args.record.exists() else {}

    def timing(case: str, n: int) -> Timing:
        if (key := f"{case} at {n} on {args.threads}") not in known:
            try:
                known[key] = measure(case, n, clock)
            except Exception as error:
                known[key] = Timing(fault=repr(error)[:120])
            gc.collect()  # programs are few objects, but hold much memory
            if args.record:
                args.record.write_text(json.dumps(known))
        return Timing(*known[key])

    gc.freeze()
    with tempfile.TemporaryDirectory() as os.environ["SCHUSS_CACHE_DIR"]:
        cases = [case for case in CASES if re.search(args.pattern, case)]
        report({case: {n: timing(case, n) for n in args.sizes} for case in cases}, args.worst)


if __name__ == "__main__":
    main()
