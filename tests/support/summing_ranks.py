"""What each of three ranks runs for `test_sums_over_ranks.py`. It prints each case that passes."""

import dataclasses
import math

import numpy as np
import pytest
from cpu_targets import SEEDS
from interpreter import interpret
from mpi4py import MPI
from random_graphs import RandomGraph

import schuss
from schuss import nn
from schuss.compiler import Program
from schuss.compiler.cpu.cost_model import CpuCostModel
from schuss.compiler.cpu.runtime import settings
from schuss.compiler.cpu.target import host
from schuss.core.distributed.collectives import Ranks
from schuss.core.tracing import Trace
from schuss.ir import collectives
from schuss.ir import primitives as p
from schuss.ir.storage import Storage
from schuss.nn import functional as F

RANK = MPI.COMM_WORLD.rank
ranks = Ranks.of(MPI.COMM_WORLD)
OP_COSTS = CpuCostModel(min_thread_work=1)
TARGET = dataclasses.replace(host(), vector_bytes=[32, 16, 64][RANK], l2_bytes=4096, costs=OP_COSTS)


class GraphWithSums(RandomGraph):
    def make_sum(self, x):
        parts = [x, *(self.pick(self.nodes) for _ in range(self.pick([0, 1, 3])))]
        if any(0 in part.shape for part in parts):
            return None
        handles = self.graph.state(Storage(collectives.handles(MPI.COMM_WORLD)))
        total = self.apply(collectives.ALL_REDUCE, handles, *parts)
        last = p.Region((total.shape[0] - math.prod(parts[-1].shape),), (1,))
        piece = self.apply(p.SLICE, total, region=last, shape=(math.prod(parts[-1].shape),))
        return self.tamed(self.pick([total, self.apply(p.RESHAPE, piece, shape=parts[-1].shape)]))

    make_another_sum = make_a_third_sum = make_sum


def random_graphs_agree_with_numpy():
    for seed in range(SEEDS // 12):
        case = GraphWithSums(seed, operations=12, dtypes=["f4", "f8", "i8"])
        outputs, state = interpret(case.graph, case.contents())
        results = Program(case.graph)(*case.arguments)
        for ours, theirs in zip(results + case.contents(), outputs + state, strict=True):
            np.testing.assert_array_equal(ours, theirs, f"seed {seed}", strict=True)


def training_matches_one_process():
    """With a sum in the forward pass, and ranks that differ in rows, vector width and threads."""
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((40, 2, 6, 6)), rng.integers(3, size=40)

    def trained(rows, summed, compiled):
        schuss.manual_seed(0)
        first, last = nn.Conv2d(2, 5, 3).double(), nn.Linear(80, 3).double()
        weights = [*first.parameters(), *last.parameters()]
        optimizer = schuss.optim.SGD(weights, 0.1, momentum=0.9)

        def step(x, y):
            optimizer.zero_grad()
            hidden = first(x).tanh().flatten(1)
            (total,) = summed([hidden.sum(0)])
            (F.cross_entropy(last(hidden - total / 40), y, reduction="sum") / 40).backward()
            for weight, gradient in zip(weights, summed([w.grad for w in weights]), strict=True):
                weight.grad = gradient
            optimizer.step()

        step = compiled(step)
        for _ in range(4):
            step(schuss.tensor(x[rows], schuss.float64), schuss.tensor(y[rows]))
        return np.concatenate([weight.detach().numpy() for weight in weights], axis=None)

    expected = trained(slice(None), list, lambda step: step)
    rows = [slice(37), slice(37, 40), slice(0)][RANK]
    for eager_rank in (None, 1):
        ours = trained(rows, ranks.sum, (lambda step: step) if eager_rank == RANK else schuss.compile)
        np.testing.assert_allclose(ours, expected, rtol=1e-9, atol=1e-12)


def unread_and_equal_sums_keep_their_turn():
    def sums(x):
        slow = x
        for _ in range(3 * RANK):
            slow = slow.max().expand(3)
        first, _ = ranks.sum([slow]), ranks.sum([x * 10])
        second = ranks.sum([x.long(), x[:0], x.double()[0], x.long() * 2])
        again = ranks.sum([slow if RANK else x + 0])
        return first, second, again

    first, second, again = schuss.compile(sums)(schuss.ones(3) * (RANK + 1))
    assert [x.tolist() for x in first + second + again] == [[6] * 3, [6] * 3, [], 6, [12] * 3, [6] * 3]


def second_derivatives_cross_ranks():
    def cubed(x):
        return (ranks.sum([x])[0] ** 3).sum()

    # The ranks' three cubes of s = 6 add up to 3 s**3, and their three slopes to 27 s**2.
    for wrap in (lambda f: f, schuss.compile):
        assert wrap(schuss.grad(cubed))(schuss.ones(1) * (RANK + 1)).item() == 9 * 6**2
        assert (
            wrap(schuss.grad(lambda x: schuss.grad(cubed)(x).sum()))(schuss.ones(1) * (RANK + 1)).item()
            == 324
        )


def a_failed_check_stops_every_rank_at_one_step():
    table, steps, total = schuss.ones(3 if RANK == 1 else 100), schuss.tensor(0), schuss.zeros(())
    with Trace() as trace:
        (count,) = ranks.sum([schuss.ones(())])
        total += ranks.sum([count])[0]
        looked_up = table[steps[None]] if RANK < 2 else count  # no sum depends on it
        steps += 1
        program = Program(trace.finish([looked_up]))
    with pytest.raises(IndexError, match=r"\b3\b" if RANK == 1 else "another rank"):
        program(repeat=50)
    assert (steps.item(), total.item()) == (3, 27)
    steps.zero_()
    program(repeat=2)
    assert total.item() == 45


def a_communicator_keeps_and_frees_its_ranks():
    assert Ranks.of(MPI.COMM_WORLD) is ranks
    for _ in range(3):
        pair = MPI.COMM_WORLD.Split(RANK // 2)
        own = Ranks.of(pair)
        assert schuss.compile(own.sum)([schuss.ones(())])[0].item() == pair.size
        pair.Free()
        assert own._comm == MPI.COMM_NULL


schuss.set_num_threads([3, 2, 1][RANK])
for case in (
    random_graphs_agree_with_numpy,
    training_matches_one_process,
    unread_and_equal_sums_keep_their_turn,
    second_derivatives_cross_ranks,
    a_failed_check_stops_every_rank_at_one_step,
    a_communicator_keeps_and_frees_its_ranks,
):
    with settings.compiling_for(TARGET):
        case()
    MPI.COMM_WORLD.Barrier()
    if RANK == 0:
        print(case.__name__, flush=True)
