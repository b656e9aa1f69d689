"""Python loops, rolled up, against the same graphs left flat. `FUZZ_SEEDS=2000` draws more of them."""

import os
import random
from itertools import chain

import numpy as np
import pytest
from interpreter import interpret

import schuss
from schuss import nn
from schuss.compiler.passes import reroll
from schuss.compiler.passes.reroll.periods import repetitions
from schuss.compiler.passes.simplify import simplify
from schuss.compiler.unit import CompileUnit
from schuss.core.tracing import Trace
from schuss.nn import functional as F

ROWS, WIDTH = 3, 4


def random_loop(seed):
    """A loss whose every iteration draws the same statements, and the tensors that it depends on."""
    rng = random.Random(seed)
    steps, count = rng.choice([5, 8, 13]), rng.choice([2, 4, 7])
    schuss.manual_seed(seed)
    x, ids = schuss.randn(ROWS, 3 * steps + 2, WIDTH).double(), schuss.randint(WIDTH, (steps, ROWS))
    leaves = [each.double().requires_grad_() for each in (x, *schuss.randn(3, WIDTH, WIDTH).div(2))]
    x, *weights = leaves
    norm, noise = nn.BatchNorm1d(WIDTH).double(), [rng.random() for _ in range(steps)]

    def written(h, t, buffer):
        buffer[:, t] = h
        return h

    statements = [
        lambda h, t, s: (h @ weights[0]).tanh(),
        lambda h, t, s: h @ weights[t % 2],
        lambda h, t, s: h + x[:, t],
        lambda h, t, s: h * x[:, -1 - 2 * t].sigmoid(),
        lambda h, t, s: h + x[:, t : t + 3].mean(1),
        lambda h, t, s: h + x[:, t : t + 5 : 2].mean(1),
        lambda h, t, s: h + x[:, : t + 1].mean(1),
        lambda h, t, s: h + x[:, t * t % steps],
        lambda h, t, s: h + s.columns[t],
        lambda h, t, s: h + weights[2][ids[t]],
        lambda h, t, s: h * (t / steps),
        lambda h, t, s: h + noise[t],
        lambda h, t, s: schuss.where(ids[0, :, None] < t, h, h.sin()),
        lambda h, t, s: h + h[:, t % WIDTH, None],
        lambda h, t, s: h + schuss.cat([h] * steps, 1)[:, t : t + WIDTH],
        lambda h, t, s: h - s.history[-2] * 0.5,
        lambda h, t, s: h - s.history[max(-6, -len(s.history))].flip(1),
        lambda h, t, s: h + s.history[t // 2],
        lambda h, t, s: h + s.history[1 + t].cos(),
        lambda h, t, s: h.detach() if t % 4 == 3 else h,
        lambda h, t, s: h.relu() if t == steps // 2 else h,
        lambda h, t, s: F.dropout(h, 0.3),
        lambda h, t, s: norm(h),
        lambda h, t, s: h.softmax(1),
        lambda h, t, s: written(h, t, s.buffer),
    ]
    loops = [rng.choices(statements, k=count) for _ in range(rng.choice([1, 1, 2]))]
    every, joining = rng.choice([1, 1, 3]), rng.choice([schuss.stack, schuss.cat])

    class State:
        def __init__(self, history):
            self.history, self.columns, self.buffer = (
                history,
                x.unbind(1),
                schuss.zeros(ROWS, steps, WIDTH).double(),
            )

    def loss():
        total, history = 0, [x[:, 0], schuss.zeros(ROWS, WIDTH).double()]
        for body in loops:
            state = State(history)
            for t in range(steps):
                h = history[-1]
                for statement in body:
                    h = statement(h, t, state)
                history.append(h.tanh())
                total = total + F.cross_entropy(h, ids[t])
            total = total + state.buffer.square().mean()
        return total, joining(history[:: every * (-1) ** seed], seed % 2)

    return loss, leaves


def traced(loss, leaves):
    with Trace() as trace:
        total, joined = loss()
        whole = total + joined.square().sum() + leaves[0].mean()  # a loop may detach all that it makes
        gradients = schuss.autograd.grad(whole, leaves, allow_unused=True)
        graph = trace.finish([total, joined, *(each for each in gradients if each is not None)])
    unit = CompileUnit(graph)
    return simplify(unit.generalised()), [*(storage.array for storage in graph.states), unit.constants]


@pytest.mark.parametrize("seed", {78, *range(int(os.environ.get("FUZZ_SEEDS", "20")))})
def test_rolling_changes_no_value(seed, monkeypatch):
    monkeypatch.setattr(reroll, "_LEAST_OPERATIONS", 0)
    monkeypatch.setattr(reroll, "_LEAST_STEPS", 3)
    graph, inputs = traced(*random_loop(seed))
    rolled, flat = (chain(*interpret(each, inputs)) for each in (reroll.reroll(graph), graph))
    for ours, theirs in zip(rolled, flat, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12, atol=1e-12, strict=True)


def recurrence(steps):
    schuss.manual_seed(0)
    cell, head = nn.Linear(2 * WIDTH, WIDTH), nn.Linear(WIDTH, 1)
    x = schuss.randn(ROWS, steps, WIDTH)

    def loss():
        h, outputs = schuss.zeros(ROWS, WIDTH), []
        for t in range(steps):
            h = cell(schuss.cat([x[:, t] * (1 + t / 7), h], 1)).tanh()
            outputs.append(head(h))
        return h.sum(), schuss.cat(outputs, 1)

    return loss, [*cell.parameters(), *head.parameters()]


def test_the_rolled_graph_does_not_grow_with_the_loop():
    short, long = (len(reroll.reroll(traced(*recurrence(steps))[0]).live()) for steps in (50, 150))
    assert short == long


def test_a_compiled_python_loop_gives_the_eager_gradients():
    loss, leaves = recurrence(50)

    def gradients():
        return schuss.autograd.grad(sum(each.square().sum() for each in loss()), leaves)

    for ours, theirs in zip(schuss.compile(gradients)(), gradients(), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("start", [schuss.bool, schuss.int32, schuss.float64])
def test_a_value_may_start_in_another_type_than_the_steps_give(start):
    def counted(x):
        h, counts = x[0], x[0].to(start)
        for row in x:
            h = (h * row).tanh() + counts.float()
            counts = (h * 3).long() % 5
        return h

    x = schuss.randn(100, WIDTH, generator=schuss.Generator(0))
    np.testing.assert_allclose(schuss.compile(counted)(x).numpy(), counted(x).numpy(), atol=1e-4)


def test_layers_with_weights_of_their_own_are_no_loop():
    model, x = nn.Sequential(*[nn.Linear(WIDTH, WIDTH) for _ in range(120)]), schuss.randn(ROWS, WIDTH)
    graph, _ = traced(lambda: (model(x).sum(), x), list(model.parameters()))
    assert not reroll.reroll(graph).ends


def test_the_period_that_says_most_wins():
    assert repetitions("x" + "aab" * 4 + "y" + "cc" * 3, 3, 10) == [(1, 13, 3), (14, 20, 1)]
