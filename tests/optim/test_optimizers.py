import copy
import pickle

import numpy as np
import pytest
import torch

import schuss
from schuss import nn, optim
from schuss.compiler import Program
from schuss.core import tracing

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((20, 4)), RNG.standard_normal((20, 3))
START = [RNG.standard_normal((4, 3)), RNG.standard_normal(3)]


def leaves(lib):
    return [lib.tensor(array, requires_grad=True) for array in START]


def closure_of(lib, weights, optimizer):
    x, y = lib.tensor(X), lib.tensor(Y)

    def closure():
        optimizer.zero_grad()
        loss = (((x @ weights[0]).tanh() + weights[1] - y) ** 2).mean()
        loss.backward()
        return loss

    return closure


def flat(weights):
    return np.concatenate([weight.detach().numpy().ravel() for weight in weights])


def run(lib, make, steps=100, compiled=False):
    weights = leaves(lib)
    optimizer = make(lib.optim, weights)
    closure = closure_of(lib, weights, optimizer)

    def step():
        return optimizer.step(closure)

    step = schuss.compile(step) if compiled else step
    for _ in range(steps):
        step()
    return flat(weights)


def gradient(w):
    hidden = np.tanh(X @ w[:12].reshape(4, 3))
    error = 2 * (hidden + w[12:] - Y) / Y.size
    return np.concatenate([(X.T @ (error * (1 - hidden**2))).ravel(), error.sum(0)])


IN_PYTORCH = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    ("SGD", {"lr": 0.001, "momentum": 0.8, "dampening": 0.3, "maximize": True}),
    ("RMSprop", {}),
    ("RMSprop", {"lr": 1e-3, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("Adam", {}),
    ("Adam", {"lr": 0.05, "betas": (0.0, 0.5), "eps": 0.1, "weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {"lr": 0.02}),
    ("AdamW", {"lr": 0.02, "fused": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "fused": True}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.5, "weight_decay": 0.1}),
    ("Adadelta", {"rho": 0.8, "weight_decay": 0.1, "foreach": False}),
    ("Adamax", {"lr": 0.02, "weight_decay": 0.1}),
    ("RAdam", {"lr": 0.02, "weight_decay": 0.1, "decoupled_weight_decay": True}),
]


@pytest.mark.parametrize(("name", "options"), IN_PYTORCH)
def test_follows_pytorch(name, options):
    def make(module, weights):
        return getattr(module, name)(weights, **options)

    np.testing.assert_allclose(run(schuss, make), run(torch, make), rtol=1e-9)


def test_nadam_follows_pytorch_but_for_its_float32_scalars():
    def make(module, weights):
        return module.NAdam(weights, 0.02, weight_decay=0.1, momentum_decay=0.05)

    np.testing.assert_allclose(run(schuss, make, compiled=True), run(torch, make), rtol=1e-5)


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_lbfgs_follows_pytorch(search):
    def make(module, weights):
        limits = {"max_iter": 3, "max_eval": 20, "history_size": 5}
        return module.LBFGS(weights, lr=1 if search else 0.1, line_search_fn=search, **limits)

    for steps in (5, 100):
        np.testing.assert_allclose(run(schuss, make, steps), run(torch, make, steps), rtol=1e-6)


def test_lbfgs_solves_rosenbrock_with_a_compiled_closure():
    point = schuss.tensor([-1.2, 1.0], dtype=schuss.float64, requires_grad=True)
    optimizer = optim.LBFGS([point], max_iter=100, line_search_fn="strong_wolfe", tolerance_change=1e-14)

    @schuss.compile
    def closure():
        optimizer.zero_grad()
        loss = (1 - point[0]) ** 2 + 100 * (point[1] - point[0] ** 2) ** 2
        loss.backward()
        return loss

    optimizer.step(closure)
    np.testing.assert_allclose(point.detach().numpy(), 1, atol=1e-5)
    assert optimizer.outcome.converged and optimizer.outcome.loss < 1e-10 < optimizer.outcome.iterations < 100
    with pytest.raises(TypeError, match="Compile the closure"):
        schuss.compile(lambda: optimizer.step(closure))()


def test_lbfgs_starts_afresh_when_a_weight_is_frozen_and_steps_under_no_grad():
    weights = leaves(schuss)
    optimizer = optim.LBFGS(weights, max_iter=3)
    optimizer.step(closure_of(schuss, weights, optimizer))
    weights[1].requires_grad_(False)
    theirs = [torch.tensor(each.detach().numpy(), requires_grad=each.requires_grad) for each in weights]
    for lib, own, each in (
        (schuss, weights, optimizer),
        (torch, theirs, torch.optim.LBFGS(theirs, max_iter=3)),
    ):
        with lib.no_grad():
            each.step(closure_of(lib, own, each))
    np.testing.assert_allclose(weights[0].detach().numpy(), theirs[0].detach().numpy(), rtol=1e-8)


def test_lbfgs_backs_away_from_where_the_loss_is_undefined():
    point = schuss.tensor([0.5], dtype=schuss.float64, requires_grad=True)
    optimizer = optim.LBFGS([point], lr=50, max_iter=50, max_eval=500, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = (10 * point - point.log()).sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    assert point.item() == pytest.approx(0.1, abs=1e-4)


@pytest.mark.parametrize("shape", [(6, 4), (4, 6)])
@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}])
def test_muon_follows_pytorch_to_its_bfloat16_rounding(shape, options):
    gradients, moves = np.random.default_rng(1).standard_normal((100, *shape)), []
    for lib in (schuss, torch):
        weight = lib.zeros(shape, dtype=lib.float64, requires_grad=True)
        optimizer = lib.optim.Muon([weight], lr=0.01, **options)
        for each in gradients:
            weight.grad = lib.tensor(each)
            optimizer.step()
        moves.append(flat([weight]))
    assert np.linalg.norm(moves[0] - moves[1]) < 0.02 * np.linalg.norm(moves[1])


def test_muon_gives_vectors_the_step_of_adamw():
    def bias_only(kind, **options):
        return run(schuss, lambda module, weights: kind(weights[1:], lr=0.01, **options), steps=10)

    np.testing.assert_array_equal(bias_only(optim.Muon), bias_only(optim.AdamW, weight_decay=0.1, eps=1e-7))


def test_momentum_and_normwise_methods_follow_their_formulas():
    def by_formula(direction):
        w, v, s = np.concatenate([array.ravel() for array in START]), 0, 0
        for k in range(1, 31):
            g = gradient(w)
            v, s = 0.8 * v + 0.2 * g, 0.95 * s + 0.05 * g @ g
            w = w - 0.05 * direction(g, v, s, k)
        return w

    def groups(weights):  # the one scalar spans them all
        return [{"params": [weight]} for weight in weights]

    cases = {
        lambda _, w: optim.Momentum(w, 0.05, 0.8): lambda g, v, s, k: v,
        lambda _, w: optim.RMSprop(groups(w), 0.05, 0.95, 0.01, normwise=True): (
            lambda g, v, s, k: g / np.sqrt(s + 0.01)
        ),
        lambda _, w: optim.Adam(groups(w), 0.05, (0.8, 0.95), 0.01, normwise=True): (
            lambda g, v, s, k: v / (1 - 0.8**k) / np.sqrt(s / (1 - 0.95**k) + 0.01)
        ),
    }
    for make, direction in cases.items():
        np.testing.assert_allclose(run(schuss, make, 30), by_formula(direction), rtol=1e-10)


def test_heavy_ball_keeps_its_displacement_when_the_rate_changes():
    weights = leaves(schuss)
    optimizer = optim.HeavyBall(weights, 1.0)
    w = before = flat(weights)
    for rate, beta in [(0.1, 0.9), (0.5, 0.2), (0.01, 0.7)]:
        optimizer.param_groups[0].update(lr=rate, beta=beta)
        optimizer.step(closure_of(schuss, weights, optimizer))
        w, before = w - rate * gradient(w) + beta * (w - before), w
    np.testing.assert_allclose(flat(weights), w, rtol=1e-12)


def test_decoupled_decay_stays_out_of_the_momentum():
    weight = schuss.ones(1, dtype=schuss.float64, requires_grad=True)
    optimizer = optim.SGD([weight], 0.1, 0.9, weight_decay=0.5, decoupled_weight_decay=True)
    for _ in range(5):
        weight.grad = schuss.zeros_like(weight)
        optimizer.step()
    assert weight.item() == pytest.approx(0.95**5)


@pytest.mark.parametrize(
    "make",
    [
        lambda _, w: optim.SGD(w, 0.1, 0.9, 0.1),
        lambda _, w: optim.RMSprop(w, momentum=0.5, centered=True),
        lambda _, w: optim.AdamW(w, 0.01, normwise=True),
        lambda _, w: optim.Muon(w, 0.01),
    ],
)
def test_compiled_equals_eager(make):
    np.testing.assert_allclose(run(schuss, make, 20, compiled=True), run(schuss, make, 20), rtol=1e-9)


def test_a_parameter_that_joins_late_counts_its_own_steps():
    ends = []
    for lib in (schuss, torch):
        weights = leaves(lib)
        optimizer = lib.optim.AdamW(weights, 0.05)
        for step in range(10):
            weights[0].requires_grad_(step >= 5)
            optimizer.step(closure_of(lib, weights, optimizer))
            assert step >= 5 or np.array_equal(flat(weights[:1]), START[0].ravel())
        ends.append(flat(weights))
    np.testing.assert_allclose(*ends, rtol=1e-10)


def test_new_settings_reach_a_compiled_step_as_data():
    ends = []
    for wrap in (schuss.compile, lambda function: function):
        weights = leaves(schuss)
        optimizer = optim.AdamW([{"params": weights[0]}, {"params": weights[1], "lr": 0.1}])
        closure = closure_of(schuss, weights, optimizer)
        step, traces = wrap(lambda optimizer=optimizer, closure=closure: optimizer.step(closure)), []
        for k in range(1, 9):
            optimizer.param_groups[0].update(lr=0.01 * k, betas=(0.1 * k, 0.9), weight_decay=0.1 / k)
            step()
            traces.append(getattr(step, "traces", 0))
        assert traces[2] == traces[-1]
        assert [group["lr"] for group in optimizer.param_groups] == [0.08, 0.1]
        ends.append(flat(weights))
    np.testing.assert_allclose(*ends, rtol=1e-10)


def test_adam_spends_one_root_and_one_division_on_a_weight():
    weight = schuss.zeros(7, 5, requires_grad=True)
    optimizer = optim.AdamW([weight])
    with tracing.Trace() as trace:
        weight.grad = trace.argument((7, 5), schuss.float32)
        optimizer.step()
        graph = trace.finish()
    per_weight = [node for node in graph.live() if node.shape == (7, 5)]
    costly = [node.op.name for node in per_weight if node.op.name in ("sqrt", "div", "pow", "cast")]
    assert costly == ["sqrt", "div"]
    Program(graph)(np.ones((7, 5), np.float32))
    np.testing.assert_allclose(weight.detach().numpy(), -1e-3, rtol=1e-5)


@pytest.mark.parametrize("kind", [optim.Adam, optim.RMSprop, optim.Muon, optim.LBFGS])
def test_a_saved_state_carries_on(kind):
    weights = leaves(schuss)
    optimizer = kind(weights, lr=0.01)
    for _ in range(3):
        optimizer.step(closure_of(schuss, weights, optimizer))
    twins, saved = copy.deepcopy(weights), pickle.dumps(optimizer.state_dict())
    twin = kind(twins, lr=0.5)
    twin.load_state_dict(pickle.loads(saved))
    for each, own in [(optimizer, weights), (twin, twins)]:
        each.step(closure_of(schuss, own, each))
    np.testing.assert_array_equal(flat(weights), flat(twins))


def test_a_state_from_another_model_is_refused():
    weights = leaves(schuss)
    optimizer = optim.Adam(weights)
    optimizer.step(closure_of(schuss, weights, optimizer))
    with pytest.raises(ValueError, match="another model"):
        optim.Adam(nn.Linear(2, 2).parameters()).load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match=r"\[2\] parameters"):
        optim.Adam(weights[:1]).load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda w: optim.SGD(w, -0.1), "lr must be"),
        (lambda w: optim.SGD(w, float("nan")), "lr must be"),
        (lambda w: optim.SGD(w, "fast"), "lr must be"),
        (lambda w: optim.SGD(w, momentum=1), "momentum must be"),
        (lambda w: optim.SGD(w, nesterov=True), "nesterov"),
        (lambda w: optim.HeavyBall(w, 0.1, beta=1.0), "beta must be"),
        (lambda w: optim.Adam(w, betas=(0.9, 1)), "beta2 must be"),
        (lambda w: optim.Adam(w, betas=0.9), "pair"),
        (lambda w: optim.AdamW([{"params": w, "weight_decay": -1}]), "weight_decay must be"),
        (lambda w: optim.RMSprop(w, centered=True, normwise=True), "excludes"),
        (lambda w: optim.LBFGS(w, line_search_fn="armijo"), "strong_wolfe"),
        (lambda w: optim.Adam([]), "no parameters"),
        (lambda w: optim.Adam(w + w), "twice"),
        (lambda w: optim.SGD(w, "auto").step(), "chosen by schuss.fit"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make(leaves(schuss))


@pytest.mark.parametrize("decay", [0.7, 1])
def test_the_weight_average_is_a_weighted_mean(decay):
    weight, values = schuss.zeros(1, dtype=schuss.float64, requires_grad=True), [3.0, -1.0, 4.0, 2.0]
    average = optim.WeightAverage([weight], decay)
    for value in values:
        weight.data.fill_(value)
        average.update()
    with average.applied():
        assert weight.item() == pytest.approx(np.average(values, weights=decay ** np.arange(4)[::-1]))
    assert weight.item() == 2


@pytest.mark.parametrize("wrap", [lambda f: f, schuss.compile], ids=["eager", "compiled"])
def test_adam_starts_afresh_once_its_state_is_cleared(wrap):
    weight = schuss.zeros(1, requires_grad=True)
    optimizer = optim.Adam([weight], lr=1.0)

    @wrap
    def step():
        optimizer.zero_grad()
        with schuss.no_grad():  # the closure still gets its gradients
            optimizer.step(lambda: weight.sum().backward())

    for _ in range(3):
        step()
        optimizer.state.clear()
    assert weight.item() == pytest.approx(-3)


def test_a_fused_step_follows_new_rates_and_missing_gradients():
    def trained(fused):
        weights = leaves(schuss)
        optimizer = optim.Adam(weights, 0.1, fused=fused)
        for step in range(12):
            closure_of(schuss, weights, optimizer)()
            optimizer.param_groups[0]["lr"] *= 0.9
            if step % 3 == 2:
                weights[1].grad = None
            optimizer.step()
        return flat([*weights, weights[0].grad]), optimizer

    (got, optimizer), (expected, _) = trained(True), trained(False)
    np.testing.assert_allclose(got, expected, rtol=1e-9)
    assert optimizer.cache.entries[optim.Optimizer].traces <= 3


def test_a_computed_tensor_is_refused():
    with pytest.raises(ValueError, match="leaf"):
        optim.SGD([schuss.ones(2, requires_grad=True) * 2])


def test_a_parameter_slipped_into_a_group_is_refused():
    first, second = (schuss.ones(2, requires_grad=True) for _ in range(2))
    optimizer = optim.Adam([first])
    optimizer.param_groups[0]["params"].append(second)
    second.sum().backward()
    with pytest.raises(ValueError, match="add_param_group"):
        optimizer.step()


def test_an_average_from_another_model_is_refused():
    wide, narrow = (optim.WeightAverage(nn.Linear(4, width).parameters()) for width in (2, 1))
    with pytest.raises(ValueError, match="Nothing was loaded"):
        wide.load_state_dict(narrow.state_dict())


@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSprop"])
def test_a_gradient_that_is_set_by_hand_is_followed(name):
    def stepped(lib):
        weight = lib.ones(3)
        weight.grad = lib.tensor([1.0, -2.0, 3.0])
        getattr(lib.optim, name)([weight], lr=0.1).step()
        return weight.numpy()

    np.testing.assert_allclose(stepped(schuss), stepped(torch), atol=1e-6)
