import numpy as np
import pytest
from interpreter import interpret

from schuss.ir import primitives as p
from schuss.ir.graph import Graph
from schuss.ir.loops import CARRY, FINAL, STACK
from schuss.ir.nesting import Loop, nested

FLOAT = np.dtype(np.float32)


def running_sum(graph, xs, reverse=False, count=None, within=None):
    step = graph.loop(count, xs.shape[0], reverse, within)
    total = graph.apply(CARRY, step, graph.broadcast(graph.constant(0, FLOAT), xs.shape[1:]))
    new = graph.apply(p.ADD, total, graph.apply(p.GATHER, xs, step))
    end = graph.close(step, {total: new})
    return graph.apply(FINAL, end, total), graph.apply(STACK, end, new)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_loop_stops_at_its_count(reverse):
    graph, xs = Graph(), np.arange(10, dtype=FLOAT).reshape(5, 2)
    graph.outputs = list(
        running_sum(graph, graph.argument((5, 2), FLOAT), reverse, graph.argument((), p.INT64))
    )
    (last, sums), _ = interpret(graph, [xs, np.array(3)])
    assert last.tolist() == [6, 9]
    assert sums[:3].tolist() == ([[6, 9], [6, 8], [4, 5]] if reverse else [[0, 1], [2, 4], [6, 9]])


def test_loops_nest():
    graph, xs = Graph(), np.arange(12, dtype=FLOAT).reshape(3, 4)
    rows, step = graph.argument((3, 4), FLOAT), graph.loop(None, 3)
    _, sums = running_sum(graph, graph.apply(p.GATHER, rows, step), within=step)
    graph.outputs = [graph.apply(STACK, graph.close(step, {}), sums)]
    assert sums.step is step and graph.outputs[0].step is None
    np.testing.assert_array_equal(interpret(graph, [xs])[0][0], xs.cumsum(1))


def test_what_does_not_vary_runs_before_the_loop_however_late_it_was_added():
    graph = Graph()
    xs = graph.argument((4,), FLOAT)
    last, sums = running_sum(graph, xs)
    doubled, scale = graph.apply(p.ADD, last, last), graph.apply(p.MAX, xs, axes=(0,))
    graph.outputs = [doubled, graph.apply(STACK, sums.args[0], graph.apply(p.MUL, sums.args[1], scale))]
    order = [Loop if isinstance(item, Loop) else item for item in nested(graph.live())]
    assert order.index(scale) < order.index(Loop) < order.index(doubled)
    assert interpret(graph, [np.arange(4, dtype=FLOAT)])[0][1].tolist() == [0, 3, 9, 18]


def test_a_check_keeps_its_loop_alive():
    graph = Graph()
    ids, step = graph.argument((3,), p.INT64), graph.loop(None, 3)
    graph.apply(p.CHECK, graph.apply(p.GATHER, ids, step), low=0, high=5, message="{}")
    graph.close(step, {})
    with pytest.raises(IndexError, match="7"):
        interpret(graph, [np.array([1, 7, 2])])
