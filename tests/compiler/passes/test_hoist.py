"""What leaves a loop, and what stays. tests/core/loops holds the values against Python's loops."""

import numpy as np
import pytest
from interpreter import interpret

import schuss
from schuss import nn
from schuss.compiler.passes.hoist import hoist
from schuss.core.tracing import Trace
from schuss.ir import primitives as p
from schuss.ir.graph import step_of
from schuss.ir.loops import CARRY, FINAL, STACK, STEP


def hoisted(function, *shapes):
    with Trace() as trace:
        graph = trace.finish(function(*(trace.argument(shape, schuss.float32) for shape in shapes)))
    return hoist(graph).live()


def count(nodes, op, inside):
    return sum(node.op is op and (node.step is not None) == inside for node in nodes)


@pytest.mark.parametrize(("inputs", "products_inside"), [(32, 3), (3, 4)])
def test_a_recurrent_network_keeps_only_the_products_of_its_recurrence_and_short_ones(
    inputs, products_inside
):
    cell, head = nn.LSTMCell(inputs, 8), nn.Linear(8, 5)

    def step(state, x):
        state = cell(x, state)
        return state, head(state[0])

    def gradients(xs):
        loss = schuss.scan(step, (schuss.zeros(4, 8),) * 2, xs)[1].sin().sum()
        return schuss.autograd.grad(loss, [*cell.parameters(), *head.parameters()])

    nodes = hoisted(gradients, (20, 4, inputs))
    assert count(nodes, p.CONTRACT, inside=True) == products_inside  # the head's backward one is short too
    assert (count(nodes, p.SUM, inside=True), count(nodes, CARRY, inside=True)) == (0, 4)


def test_a_backward_pass_stacks_only_the_slice_that_it_reads():
    def gradient(xs):
        return [
            schuss.grad(
                lambda xs: schuss.scan(lambda c, x: (c * (x + c[0])[:2], None), xs[0, :2], xs)[0].sum()
            )(xs)
        ]

    forward = [
        node for node in hoisted(gradient, (9, 50)) if node.op is STACK and not step_of(node).attrs["reverse"]
    ]
    assert [node.shape for node in forward] == [(9, 2)] * 2


def test_a_loop_that_only_counts_and_sums_vanishes():
    def total(xs, w):
        def step(carry, x):
            t, total, unread = carry
            return (t + 1, total + nn.functional.dropout(x @ w).sum() * t, unread.sin()), x.exp()

        (_, total, _), ys = schuss.scan(step, (0, 0.0, 1.0), xs)
        return total, ys

    assert not count(hoisted(total, (9, 4), (4, 3)), STEP, inside=True)


def test_a_loop_that_saves_memory_stays():
    def by_blocks(blocks, keys):
        return schuss.scan(
            lambda total, block: (total + (block @ keys).exp().sum(1), None), blocks[0, :, 0], blocks
        )[:1]

    nodes = hoisted(by_blocks, (500, 100, 32), (32, 1000))
    assert max(np.prod(node.shape) for node in nodes) == 500 * 100 * 32


def test_rows_past_the_count_reach_no_sum_and_fail_no_check():
    with Trace() as trace:
        graph = trace.graph
        count, ids, table = (
            graph.argument((), p.INT64),
            graph.argument((4,), p.INT64),
            graph.argument((3, 30), np.dtype(float)),
        )
        step = graph.loop(count, 4)
        row = graph.apply(
            p.GATHER, table, graph.apply(p.CHECK, graph.apply(p.GATHER, ids, step), low=0, high=3, message="")
        )
        total = graph.apply(CARRY, step, graph.constant(0, table.dtype))
        square = graph.apply(p.CONTRACT, row, row, left=(0,), right=(0,), out=())
        graph.outputs = [
            graph.apply(FINAL, graph.close(step, {total: graph.apply(p.ADD, total, square)}), total)
        ]
    table = np.repeat([[np.nan], [1.0], [2.0]], 30, 1)
    assert not hoist(graph).ends
    assert interpret(hoist(graph), [np.array(2), np.array([1, 2, 0, 7]), table])[0] == [150]
