"""Updates and writes cost the rows that they change. `test_random_graphs.py` holds their results too."""

import numpy as np
import pytest

import schuss
from schuss import nn, optim
from schuss.compiler.lowering.pipeline import to_kernels
from schuss.compiler.passes.simplify import simplify
from schuss.compiler.unit import CompileUnit

ROWS, WIDTH = 20_000, 8
IDS = np.array([[3, 3, 0], [19_999, 3, 7]])


def largest_kernel(graph):
    kernels = to_kernels(CompileUnit(graph), [None] * len(graph.inputs), simplify, lambda *_: None).kernels
    return max(kernel.points for kernel in kernels)


def stepping(kind, clip=False, **options):
    def make(table):
        optimizer = kind([table.weight], 0.1, **options)

        def update():
            if clip:
                nn.utils.clip_grad_norm_(table.weight, 0.5)
            optimizer.step()

        return update

    return make


def by_hand(table):
    return lambda: table.weight.data.sub_(0.1 * table.weight.grad.sign())


def adagrad_by_rows(table):
    sums = schuss.zeros(ROWS)

    def update():
        gradient = table.weight.grad
        table.weight.data -= gradient / (sums.add_(gradient.pow(2).mean(1)).sqrt() + 1e-8)[:, None]

    return update


def on_chosen_rows(table):
    def update():
        rows = schuss.arange(4) * 3
        table.weight.data[rows] -= 0.1 * table.weight.grad[rows] + 1

    return update


def training(make, **options):
    schuss.manual_seed(0)
    table = nn.Embedding(ROWS, WIDTH, padding_idx=0, **options)
    update = make(table)

    def step(ids):
        table.zero_grad()
        (table(ids).sin() * table(ids[0] // 2) + table.weight[ids[1]]).sum().backward()
        update()

    return table, step


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (stepping(optim.SGD), {}),
        (stepping(optim.SGD, clip=True, maximize=True), {"max_norm": 2.0}),
        (stepping(optim.Adagrad), {"sparse": True}),
        (stepping(optim.SparseAdam), {}),
        (by_hand, {}),
        (on_chosen_rows, {}),
        (adagrad_by_rows, {}),
    ],
)
def test_a_step_touches_only_its_rows_and_gives_the_eager_result(make, options, traced):
    assert largest_kernel(traced(training(make, **options)[1], IDS)) < 50 * WIDTH
    (ours, step), (eager, eager_step) = training(make, **options), training(make, **options)
    step = schuss.compile(step)
    for ids in (IDS, IDS // 3, IDS):
        step(ids)
        eager_step(schuss.tensor(ids))
    np.testing.assert_allclose(ours.weight.numpy(), eager.weight.numpy(), atol=1e-5)


@pytest.mark.parametrize("make", [stepping(optim.Adam), stepping(optim.SGD, weight_decay=0.1)])
def test_an_update_that_moves_every_row_still_does(make, traced):
    assert largest_kernel(traced(training(make)[1], IDS)) == ROWS * WIDTH


def test_a_failed_check_changes_no_row():
    table, step = training(stepping(optim.Adagrad), max_norm=2.0)
    step = schuss.compile(lambda ids, label, step=step: (step(ids), schuss.arange(5)[label]))
    step(IDS, np.array([1]))
    before = table.weight.numpy().copy()
    for ids, label in ((IDS + 1, 1), (IDS // 2, 5)):
        with pytest.raises(IndexError):
            step(ids, np.array([label]))
        np.testing.assert_array_equal(table.weight.numpy(), before)


def test_zero_over_zero_stays_nan_where_the_compiler_can_see_it():
    means = schuss.zeros(ROWS, WIDTH)

    @schuss.compile
    def step(ids):
        ones = schuss.ones(6, WIDTH)
        means.add_(
            schuss.zeros(ROWS, WIDTH).index_add(0, ids, ones)
            / schuss.zeros(ROWS, 1).index_add(0, ids, ones[:, :1])
        )

    step(IDS.ravel())
    assert means.isnan().sum() == (ROWS - 4) * WIDTH


@pytest.mark.parametrize("place", [lambda t: t, lambda t: t[0], lambda t: slice(5, 7)])
def test_a_cache_is_written_in_place(place, traced):
    cache = schuss.zeros(2, 4, 1000, WIDTH)

    def step(t):
        cache[:, :, place(t)] = t[0].float()
        return cache[:, :, :8].sum()

    assert largest_kernel(traced(step, np.array([5, 6]))) <= 2 * 4 * 8 * WIDTH
    assert schuss.compile(step)(np.array([5, 6])) == cache.sum() > 0


@pytest.mark.parametrize("start", [lambda x: schuss.zeros(4, 30, WIDTH), lambda x: x.exp()])
def test_filling_an_array_row_by_row_takes_a_few_passes_over_it(start, traced):
    w = schuss.ones(WIDTH, requires_grad=True)

    def gradient(x):
        out = start(x)
        for t in range(1, 30):
            out[:, t] = (out[:, t - 1].clone() * w + x[:, t]).tanh()
        return schuss.autograd.grad(out.square().sum(), w)[0]

    x = schuss.randn(4, 30, WIDTH)
    graph = traced(gradient, x.numpy())
    kernels = to_kernels(CompileUnit(graph), [None] * len(graph.inputs), simplify, lambda *_: None).kernels
    assert sum(kernel.points * kernel.repeats for kernel in kernels) < 12 * x.numel()
    np.testing.assert_allclose(schuss.compile(gradient)(x).numpy(), gradient(x).numpy(), rtol=1e-4)
