"""`scan`, eager and traced, against Python loops and closed forms."""

import numpy as np
import pytest

import schuss
from schuss import nn, tensor


@pytest.fixture(params=["eager", "traced"])
def run(request, interpreted):
    return schuss.compile if request.param == "traced" else lambda f: f


def test_carries_and_rows_may_be_structures(run):
    def step(carry, x):
        new = {"seen": carry["seen"] + 1, "sum": carry["sum"] + x[0] * x[1], "nothing": None}
        return new, (new["sum"], None, {"at": carry["seen"]})

    start, xs = {"sum": 0.0, "nothing": None, "seen": 0}, (tensor([1.0, 2.0, 3.0]), np.float32([1, 10, 100]))
    last, (sums, none, rest) = run(lambda xs: schuss.scan(step, start, xs, reverse=True))(xs)
    assert (last["sum"].item(), last["seen"].item(), last["nothing"], none) == (321, 3, None, None)
    assert (sums.tolist(), rest["at"].tolist()) == ([321, 320, 300], [2, 1, 0])


@pytest.mark.parametrize("length", [0, 1, 6])
def test_a_length_stands_in_for_rows(run, length):
    def powers(x):
        last, ys = schuss.scan(lambda c, _: (c * x, c.expand(2)), x, length=length)
        return last, ys

    last, ys = run(powers)(tensor(2.0))
    assert last.item() == 2 ** (length + 1) and ys.shape == (length, 2)
    assert ys[:, 1].tolist() == [2 ** (t + 1) for t in range(length)]
    assert run(schuss.grad(lambda x: powers(x)[0]))(tensor(2.0)).item() == (length + 1) * 2**length


def test_derivatives_of_a_traced_loop_go_to_any_order(interpreted):
    def power(x):
        return schuss.scan(lambda c, _: (c * x, None), x, length=5)[0]

    derivative = power
    for expected in (6 * 2**5, 30 * 2**4, 120 * 2**3, 360 * 2**2):
        derivative = schuss.grad(derivative)
        assert schuss.compile(derivative)(tensor(2.0)).item() == expected


def test_a_parameter_that_no_gradient_reaches_gets_none(run):
    used, late, unused = (schuss.ones(2, requires_grad=True) for _ in range(3))

    def step(carry, x):
        a, b, c = carry
        return (b * used, x * late, c * unused), a

    run(lambda xs: schuss.scan(step, (xs[0],) * 3, xs)[1].sum().backward())(schuss.ones(4, 2))
    assert (used.grad.tolist(), late.grad.tolist(), unused.grad) == ([3, 3], [2, 2], None)


def test_each_step_draws_afresh_and_compiling_changes_no_draw():
    def masks(x):
        ys = schuss.scan(lambda c, _: (c, nn.functional.dropout(c)), x, length=4, reverse=True)[1]
        return ys, schuss.rand(3), schuss.autograd.grad(ys.sum(), x)[0]

    results, x = [], schuss.ones(64, requires_grad=True)
    for function in (masks, schuss.compile(masks)):
        schuss.manual_seed(0)
        results.append([each.tolist() for each in (*function(x), *function(x))])
    assert results[0] == results[1] and len({*map(tuple, results[0][0] + results[0][3])}) == 8
    assert results[0][2] == np.sum(results[0][0], 0).tolist()


def test_a_step_may_write_to_other_tensors_and_to_its_own(run):
    table, norm = schuss.zeros(4, 2), nn.BatchNorm1d(2, momentum=0.5)

    def step(t, x):
        table[t] = norm(x)[0].detach() + table[t - 1]
        x *= 0
        t += 1
        return t, table.sum()

    def function(xs):
        start = tensor(0)
        return start, *schuss.scan(step, start, xs), table.add_(1).sum()

    xs = tensor([[[2.0, 2.0], [0.0, 0.0]]] * 3)
    start, last, sums, after = run(function)(xs)
    assert (start.item(), last.item(), xs.sum().item()) == (0, 3, 12)
    np.testing.assert_allclose([*sums, after, *table[:, 0]], [2, 6, 12, 20, 2, 3, 4, 1], rtol=1e-4)
    assert norm.running_mean.tolist() == [0.875] * 2


def test_whole_training_steps_may_be_scanned(run):
    w = schuss.zeros((), requires_grad=True)
    optimizer = schuss.optim.SGD([w], 0.25)

    def step(_, target):
        loss = (w - target) ** 2
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return None, loss.detach()

    assert run(lambda xs: schuss.scan(step, None, xs)[1])(schuss.full((3,), 8.0)).tolist() == [64, 16, 4]
    assert w.item() == 7


def test_a_step_may_differentiate_by_its_carry(run):
    def step(state, _):
        q, p = (x.requires_grad_() for x in state)
        by_q, by_p = schuss.autograd.grad(q * q * k + p * p, (q, p), create_graph=True)
        return (q + by_p, p - by_q), None

    k = tensor(1.0, requires_grad=True)
    run(lambda q: schuss.scan(step, (q, q * 0), length=2)[0][0].backward())(tensor(1.0))
    assert k.grad.item() == -4


def test_an_index_is_checked_at_every_step_even_if_nothing_reads_it():
    look_up = schuss.compile(
        lambda rows: schuss.scan(lambda c, i: ((schuss.ones(3)[i], c)[1], None), 0, rows)[0]
    )
    assert look_up(tensor([0, 2])).item() == 0
    with pytest.raises(IndexError, match="Index 3 is out of range"):
        look_up(tensor([0, 3]))


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (lambda c, x: (c + x, None), {}, r"turns float32\[\] into float32\[2\]"),
        (lambda c, x: (c.double(), None), {}, r"turns float32\[\] into float64\[\]"),
        (lambda c, x: ((c, c), None), {}, "must keep its structure"),
        (lambda c, x: c, {}, "must return a pair"),
        (lambda c, x: (c, x), {"length": 4}, r"have \[3, 4\]"),
    ],
)
def test_mistakes_are_named(run, step, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(lambda xs: schuss.scan(step, 0.0, xs, **options))(schuss.ones(3, 2))


@pytest.mark.parametrize("values", [[1.0, 2.0, 3.0], np.eye(3, 1, dtype="f"), list(schuss.eye(3, 1))])
def test_python_that_changes_from_step_to_step_is_refused(values, interpreted):
    def total(x, take):
        return schuss.scan(lambda c, _: (c + take(), None), x, length=3)[0]

    given = iter(values)
    with pytest.raises(schuss.TraceError, match="does something else each time"):
        schuss.compile(total)(schuss.zeros(1), lambda: next(given))
    assert schuss.compile(total)(schuss.zeros(1), lambda: tensor([2.0])).item() == 6


def test_a_step_that_counts_in_python_is_refused_before_the_count_tells(interpreted):
    solver = schuss.nn.Module()
    solver.evaluations = 0

    def tallied(carry, _):
        solver.evaluations += 1
        return carry, None

    def warmed_up(x):
        done = 0

        def step(carry, _):
            nonlocal done
            done += 1
            return carry + (done > 5), None

        return schuss.scan(step, x, length=9)

    for function in warmed_up, lambda x: schuss.scan(tallied, x, length=9):
        with pytest.raises(schuss.TraceError, match="Put counters in the carry"):
            schuss.compile(function)(schuss.zeros(1))


def test_what_leaves_a_traced_step_by_a_side_effect_is_refused(interpreted):
    w = schuss.ones(2, requires_grad=True)

    def appends(xs):
        seen = []
        schuss.scan(lambda c, x: (seen.append(w * 2), None), None, xs)
        return seen[0]

    def writes_history(xs):
        total = schuss.zeros(2)
        schuss.scan(lambda c, x: (None, total.add_(w)), None, xs)
        total.sum().backward()

    def leaves_gradients(xs):
        schuss.scan(lambda c, x: ((w * x).sum().backward(), None), None, xs)

    for function, message in {
        appends: "side effect",
        writes_history: "side effect",
        leaves_gradients: "grad",
    }.items():
        with pytest.raises(RuntimeError, match=message):
            schuss.compile(function)(schuss.ones(3, 2))


def test_a_carry_that_no_step_reads_ends_as_the_last_step_left_it():
    weight = schuss.arange(3.0)

    @schuss.compile
    def step():
        first = 2 * weight + 1
        last, _ = schuss.scan(lambda _, x: (weight * x, None), first, schuss.arange(2.0) + 4)
        weight.copy_(first + 1)  # which must wait for the loop, and shares a kernel with `first`
        return last

    assert step().tolist() == [0, 5, 10] and weight.tolist() == [2, 4, 6]
