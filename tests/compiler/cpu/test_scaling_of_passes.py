"""The passes that look at a whole program: they stay right and linear as it grows."""

import cProfile
import pstats
from itertools import product

import numpy as np
import pytest

import schuss
from schuss.compiler import Program
from schuss.compiler.cpu import pipeline
from schuss.compiler.cpu.codegen.parallel_compile import CompilingModule
from schuss.compiler.cpu.schedule.min_sum import Candidate, Preference, solve
from schuss.compiler.cpu.target import host
from schuss.compiler.loopir.kernel import Buffer
from schuss.compiler.unit import CompileUnit


@pytest.mark.parametrize("seed", range(20))
def test_min_sum_finds_the_cheapest_labels_along_a_chain(seed):
    rng = np.random.default_rng(seed)
    buffers = [Buffer((), np.dtype("f4")) for _ in range(5)]

    def candidate(number, *touched):
        preferences = [
            Preference(b, rng.choice(3, rng.integers(3), replace=False).tolist(), rng.random())
            for b in touched
        ]
        return Candidate(number, rng.random(), preferences)

    def cost(candidate, labels):
        return candidate.cost + sum(
            w.penalty for w in candidate.preferences if labels.get(w.buffer) not in w.labels
        )

    kernels = [[candidate(n, *buffers[at : at + 2], buffers[at]) for n in range(3)] for at in range(4)]
    everything = (dict(zip(buffers, labels, strict=True)) for labels in product(range(3), repeat=5))
    least = min(
        sum(min(cost(o, labels) for o in candidates) for candidates in kernels) for labels in everything
    )
    choices, labels = solve(kernels)
    assert sum(
        cost(candidates[n], labels) for candidates, n in zip(kernels, choices, strict=True)
    ) == pytest.approx(least)


def recurrence(x):
    """Two layers, so that an array of many parts also has many readers."""
    for _ in range(2):
        states = [x[:, 0]]
        for step in range(1, x.shape[1]):
            states.append((x[:, step] + states[-1] @ x[:, 0]).tanh())
        x = schuss.stack(states, 1)
    return x


def test_ten_times_the_length_takes_at_most_ten_times_the_calls(monkeypatch, traced):
    monkeypatch.setattr(CompilingModule, "_start", lambda *arguments: None)

    def calls(length):
        unit, profile = (
            CompileUnit(traced(recurrence, np.empty((32, length, 32), np.float32))),
            cProfile.Profile(),
        )
        profile.runcall(pipeline.compile_unit, unit, host(), 2)
        return pstats.Stats(profile).total_calls

    assert calls(15) * 10 > calls(150)


@pytest.mark.usefixtures("threads_and_fusion_at_any_size")
def test_the_parts_of_an_array_are_written_without_barriers_between_them(threads, traced):
    threads(2)
    x = np.empty((64, 512), np.float32)
    program = Program(traced(lambda x: schuss.cat([(x[n:] + n).exp() for n in range(8)]), x))
    assert program.explain().count("# superstep") <= 2
