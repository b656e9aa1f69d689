"""`vmap` and the derivatives that are built on it, against loops and `torch.func`."""

import gc
import weakref

import numpy as np
import pytest
import torch

import schuss
from schuss import nn, tensor, vmap
from schuss.core.jit import pytree
from schuss.ir import loops, primitives
from schuss.ir.batching import rule_for
from schuss.ir.primitives import OpKind, Primitive


def assert_same(ours, theirs):
    (ours, structure), (theirs, expected) = pytree.flatten(ours), pytree.flatten(theirs)
    assert structure == expected
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a.detach(), b.detach(), rtol=1e-9, atol=1e-12, strict=True)


def values(lib, *shapes):
    return [lib.tensor(np.random.default_rng(n).normal(size=shape)) for n, shape in enumerate(shapes)]


def test_every_primitive_with_operands_has_a_batching_rule():
    ops = [op for module in (primitives, loops) for op in vars(module).values() if isinstance(op, Primitive)]
    assert len(ops) > 40 and not [op for op in ops if op.kind is not OpKind.SOURCE and rule_for(op) is None]


def two_results(a, b):
    return (a @ b).sin(), a.exp() * b.sum()


def scalar(a, b):
    return (a @ b).sin().sum()


PROGRAMS = {
    "axes": lambda lib, a, b: lib.vmap(lambda x, y: (x * y.sum(), {"y": y}), (0, -1), (1, {"y": 0}))(
        a.T, b.T
    ),
    "shared": lambda lib, a, b: lib.vmap(
        lambda p, s: (p["x"] @ p["w"] * s, p["w"]), ({"w": None, "x": 0}, None), (0, None)
    )({"w": b, "x": a}, 2),
    "nested": lambda lib, a, b: lib.vmap(lib.vmap(lib.dot, (None, 1)), (0, None))(a, b),
    "chunks": lambda lib, a, b: lib.vmap(lambda x, scale: x.cumsum(0) * scale, chunk_size=2)(
        b, scale=a[0, 0]
    ),
    "grad_and_value": lambda lib, a, b: lib.func.grad_and_value(scalar, 1)(a, b),
    "vjp": lambda lib, a, b: lib.func.vjp(two_results, a, b)[1]((a @ b, a)),
    "jvp": lambda lib, a, b: lib.func.jvp(two_results, (a, b), (a.cos(), b * b)),
    "jacrev": lambda lib, a, b: lib.func.jacrev(two_results, (0, 1), chunk_size=5)(a, b),
    "jacfwd": lambda lib, a, b: lib.func.jacfwd(two_results, (0, 1))(a, b),
    "hessian": lambda lib, a, b: lib.func.hessian(scalar, (0, 1))(a, b),
    "laplacians": lambda lib, a, b: lib.func.grad(
        lambda w: lib.vmap(lib.func.jacfwd(lib.func.grad(scalar)), (0, None))(a, w).square().sum()
    )(b),
    "functional.jacobian": lambda lib, a, b: lib.autograd.functional.jacobian(two_results, (a, b)),
    "functional.hessian": lambda lib, a, b: lib.autograd.functional.hessian(scalar, (a, b)),
    "functional.vjp": lambda lib, a, b: lib.autograd.functional.vjp(scalar, (a, b)),
    "functional.jvp": lambda lib, a, b: lib.autograd.functional.jvp(lambda x: two_results(x, b), a, a * a),
    "functional.hvp": lambda lib, a, b: lib.autograd.functional.hvp(scalar, (a, b), (a.cos(), b)),
}


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("name", PROGRAMS)
def test_transformations_give_what_pytorch_gives(name, interpreted):
    expected = PROGRAMS[name](torch, *values(torch, (2, 3), (3, 4)))
    for wrapper in (lambda f: f, schuss.compile):
        assert_same(
            wrapper(lambda a, b: PROGRAMS[name](schuss, a, b))(*values(schuss, (2, 3), (3, 4))), expected
        )


def convolutional(lib):
    layers = lib.nn
    return layers.Sequential(
        layers.Conv2d(2, 4, 3, 2, 1),
        layers.GroupNorm(2, 4),
        layers.MaxPool2d(2),
        layers.Flatten(),
        layers.Linear(16, 3),
    ).double()


def test_gradients_for_each_sample_of_a_module():
    def per_sample(lib, model):
        def loss(parameters, x, y):
            return lib.nn.functional.cross_entropy(
                lib.func.functional_call(model, parameters, x[None]), y[None]
            )

        return lib.vmap(lib.func.grad(loss), (None, 0, 0))

    def arguments(lib, model):
        return dict(model.state_dict()), *values(lib, (5, 2, 8, 8)), lib.tensor([0, 2, 1, 1, 0])

    ours, theirs = convolutional(schuss), convolutional(torch)
    ours.load_state_dict({key: x.numpy() for key, x in theirs.state_dict().items()})
    expected, compiled = (
        per_sample(torch, theirs)(*arguments(torch, theirs)),
        schuss.compile(per_sample(schuss, ours)),
    )
    for function in (per_sample(schuss, ours), compiled, compiled):
        assert_same(function(*arguments(schuss, ours)), expected)
    assert compiled.traces == 1


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(x).tanh()) + self.first.bias.sum()


def test_an_ensemble_trains_as_its_members_do(interpreted):
    models, x = [Tied() for _ in range(3)], schuss.randn(4, 2)
    parameters, _ = schuss.func.stack_module_state(models)
    step = schuss.compile(
        lambda x: (
            vmap(lambda p: schuss.func.functional_call(models[0], p, x))(parameters).square().sum().backward()
        )
    )
    for _ in range(3):
        schuss.autograd.zero_grad(parameters.values())
        step(x)
    assert step.traces == 1
    for number, model in enumerate(models):
        model(x).square().sum().backward()
        for key, parameter in model.named_parameters():
            np.testing.assert_allclose(parameters[key].grad[number], parameter.grad, rtol=1e-4, atol=1e-5)


def test_randomness_must_be_chosen():
    def draws(randomness):
        def noise(x):
            return schuss.scan(lambda c, _: (c, schuss.rand(2)), x, length=2)[1]

        return lambda x: vmap(vmap(noise, randomness=randomness), randomness=randomness)(x)

    with pytest.raises(RuntimeError, match='randomness="different"'):
        draws("error")(schuss.ones(3, 3))
    for randomness, distinct in {"same": 4, "different": 36}.items():
        seen = []
        for function in (draws(randomness), schuss.compile(draws(randomness))):
            schuss.manual_seed(0)
            seen.append(np.array([function(schuss.ones(3, 3)) for _ in range(2)]))
        assert np.array_equal(*seen) and len(np.unique(seen[0])) == 2 * distinct


def test_an_eager_map_notices_later_writes_and_frees_its_values():
    w, x = schuss.ones(2, requires_grad=True), schuss.ones(3, 2)
    traces = weakref.WeakSet()
    y = vmap(lambda row: traces.add(schuss.tracing.active()) or (row * w).exp())(x)
    x += 1
    with pytest.raises(RuntimeError, match="changed in place"):
        y.sum().backward(retain_graph=True)
    gc.collect()
    assert len(traces) == 1
    gc.disable()
    try:
        del y
        assert not traces
    finally:
        gc.enable()


def test_a_map_is_drawn_as_one_operation():
    w = schuss.ones(2, requires_grad=True)
    assert "vmap" in schuss.to_dot(vmap(w.dot)(schuss.ones(3, 2)).sum())


def test_a_jacobian_takes_a_rule_that_looks_at_values():
    doubled = schuss.custom_gradient(lambda g, y, x: tensor(2 * g.numpy()))(lambda x: x + x)
    assert schuss.jacobian(doubled, schuss.ones(2)).tolist() == [[2, 0], [0, 2]]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (vmap(lambda a, b: a), r"have \[2, 3\]"),
        (vmap(lambda a, b: a, (0,)), "does not match the arguments"),
        (vmap(lambda a, b: a, (2, None)), r"axis 2 of an argument of shape \(2, 3\)"),
        (vmap(lambda a, b: a, (1, 0), None), "differs from sample to sample"),
        (vmap(lambda a, b: b.copy_(a), (0, None)), "cannot write each sample's value"),
        (vmap(lambda a, b: b.item(), (1, 0)), "cannot be vectorised"),
        (vmap(lambda a, b: (a[b.long() + 1], a)[1], (1, 0)), "Index 2 is out of range"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises((ValueError, RuntimeError, IndexError), match=message):
        function(schuss.ones(2, 3), schuss.ones(3))


def test_a_compiled_layer_has_its_own_weights_again_after_a_functional_call():
    layer, x = schuss.nn.Linear(2, 1, bias=False), schuss.ones(2)
    model = schuss.nn.Sequential(schuss.compile(layer))
    with schuss.no_grad():
        for value in 1.0, 2.0, 3.0:
            given = {"0.weight": schuss.full((1, 2), value)}
            assert schuss.func.functional_call(model, given, x).item() == 2 * value
            assert model(x).item() == pytest.approx(layer(x).item(), abs=1e-6)
