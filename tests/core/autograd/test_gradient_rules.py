"""Every primitive's rule, against finite differences and PyTorch, to second order."""

import numpy as np
import pytest
import torch

import schuss
from schuss.core import autograd
from schuss.core.autograd import rules
from schuss.core.tracing import Trace
from schuss.ir import primitives as p
from schuss.ir.primitives import Primitive, Window

WINDOWS = [Window(1, 2, step=2)]


def unfolded(lib, a, b):
    return schuss.unfold(a, WINDOWS) if lib is schuss else a.unfold(1, 2, 2)


def folded(lib, a, b):
    taps = a.reshape(3, 2, 2)
    if lib is schuss:
        return schuss.fold(taps, [Window(1, 2)], (3, 3))
    return torch.stack([taps[:, 0, 0], taps[:, 0, 1] + taps[:, 1, 0], taps[:, 1, 1]], 1)


def assigned(lib, a, b):
    result = a.clone()
    result[[2, 0]] = b[:2]
    return result


CASES = {
    p.NEG: lambda lib, a, b: -a,
    p.ABS: lambda lib, a, b: abs(a),
    p.FLOOR: lambda lib, a, b: a.floor() * b,
    p.ROUND: lambda lib, a, b: a.round() * b,
    p.SQRT: lambda lib, a, b: b.sqrt(),
    p.EXP: lambda lib, a, b: a.exp(),
    p.EXPM1: lambda lib, a, b: a.expm1(),
    p.LOG: lambda lib, a, b: b.log(),
    p.LOG1P: lambda lib, a, b: b.log1p(),
    p.TANH: lambda lib, a, b: a.tanh(),
    p.ERF: lambda lib, a, b: a.erf(),
    p.SIN: lambda lib, a, b: a.sin(),
    p.COS: lambda lib, a, b: a.cos(),
    p.ADD: lambda lib, a, b: a + b[0],
    p.SUB: lambda lib, a, b: a[:, :1] - b,
    p.MUL: lambda lib, a, b: a * b,
    p.DIV: lambda lib, a, b: a / b,
    p.FMOD: lambda lib, a, b: (3 * b) % (b.flip(0) + 0.1),
    p.POW: lambda lib, a, b: b**a,
    p.MAXIMUM: lambda lib, a, b: lib.maximum(a, b - 1),
    p.MINIMUM: lambda lib, a, b: lib.minimum(a, b - 1),
    p.WHERE: lambda lib, a, b: lib.where(a > 0, a, b),
    p.RESHAPE: lambda lib, a, b: a.reshape(2, 6),
    p.BROADCAST: lambda lib, a, b: a[:, :1].expand(2, 3, 5),
    p.PERMUTE: lambda lib, a, b: a.reshape(3, 2, 2).permute(1, 2, 0),
    p.SLICE: lambda lib, a, b: a[1:, ::2],
    p.UNFOLD: unfolded,
    p.SUM: lambda lib, a, b: a.sum(0),
    p.PROD: lambda lib, a, b: a.prod(1),
    p.MAX: lambda lib, a, b: a.amax(1),
    p.MIN: lambda lib, a, b: a.amin(0),
    p.CONTRACT: lambda lib, a, b: a @ b.T,
    p.PLACE: lambda lib, a, b: lib.cat([a, b], 1),
    p.COL2IM: folded,
    p.GATHER: lambda lib, a, b: a[[2, 2, 0]],
    p.SCATTER: assigned,
    p.SCATTER_ONTO: lambda lib, a, b: a.scatter_reduce(
        0, lib.tensor([[2], [0], [2]]).expand(3, 4), b, "prod"
    ),
}
CUSTOM = ["relu", "sigmoid", "square", "norm", "std"]
INTEGER_OR_BOOLEAN = {p.FLOOR_DIV, p.LESS, p.LESS_EQUAL, p.EQUAL, p.AND, p.OR, p.XOR, p.SHIFT_RIGHT, p.CHECK}


def point():
    rng = np.random.default_rng(0)
    return rng.normal(size=(3, 4)), rng.uniform(0.5, 2, (3, 4))


def two_orders(lib, function):
    grad = autograd.grad if lib is schuss else torch.autograd.grad
    a, b = (lib.tensor(array, requires_grad=True) for array in point())
    first = grad(function(lib, a, b).sin().sum() + (a * b).sum(), (a, b), create_graph=True)
    second = grad(sum(g.sin().sum() for g in first), (a, b))
    return [g.detach().numpy() for g in (*first, *second)]


def test_every_differentiable_primitive_has_a_rule_and_a_case():
    primitives = {
        op for op in vars(p).values() if isinstance(op, Primitive) and op.kind is not p.OpKind.SOURCE
    }
    differentiable = primitives - INTEGER_OR_BOOLEAN
    assert differentiable <= rules.RULES.keys()
    assert differentiable - {p.CAST} == CASES.keys()


@pytest.mark.parametrize("op", CASES, ids=str)
def test_primitive(op):
    output = CASES[op](schuss, *(schuss.tensor(array, requires_grad=True) for array in point()))
    assert op in [record.op for record in autograd.tape_of([output])]
    assert schuss.check_grads(lambda a, b: CASES[op](schuss, a, b).sin(), point(), order=2)
    np.testing.assert_allclose(two_orders(schuss, CASES[op]), two_orders(torch, CASES[op]), atol=1e-10)


def test_cast():
    def narrowed(lib, a, b):
        return a.float().double() * b

    np.testing.assert_allclose(two_orders(schuss, narrowed), two_orders(torch, narrowed), atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        *(getattr(schuss, name) for name in CUSTOM),
        lambda a: a.softmax(0),
        lambda a: a.log_softmax(1),
        lambda a: a.logsumexp(1),
        lambda a: a.clamp(-0.5, 0.5),
        lambda a: a.max(1).values,
    ],
)
def test_custom_rules_to_third_order(function):
    assert schuss.check_grads(lambda a: function(a).sin(), point()[:1], order=3)


def test_product_with_zeros_and_repeated_writes():
    assert schuss.check_grads(lambda x: x.prod(1), np.array([[0.0, 2, 3], [0, 0, 3]]))
    assert schuss.check_grads(
        lambda x: schuss.zeros(2).double().scatter(0, schuss.tensor([1, 1]), x), np.ones(2)
    )


@pytest.mark.parametrize(
    ("rule", "order"),
    [(lambda g, y, x: g * x.cos() * 1.001, 1), (lambda g, y, x: g * x.cos().detach(), 2)],
)
def test_the_checker_rejects_a_slightly_wrong_rule(rule, order):
    with pytest.raises(AssertionError, match=f"order {order}"):
        schuss.check_grads(schuss.custom_gradient(rule)(schuss.sin), point()[0])


def traced_backward(function, *shapes):
    """The names of the primitives in the gradient with respect to the last operand."""
    with Trace() as trace:
        operands = [trace.argument(shape, schuss.float32) for shape in shapes]
        y = function(*operands[:-1], operands[-1].requires_grad_())
        trace.finish(autograd.grad(y, operands[-1], trace.argument(y.shape, y.dtype)))
    return [node.op.name for node in trace.graph.nodes]


def test_graphs_are_lean():
    assert traced_backward(schuss.matmul, (2, 3, 4), (4, 5)) == [
        "input",
        "input",
        "contract",
        "input",
        "contract",
    ]
    assert traced_backward(lambda x: sum(x.unbind()), (3, 4)).count("place") == 1
