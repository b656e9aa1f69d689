"""The methods against their closed forms."""

import math
import pickle
from functools import partial

import numpy as np
import pytest
import torch

import schuss
from schuss import nn, optim
from schuss.nn import functional as F

EIGENVALUES = np.array([1.0, 3.0, 20.0, 100.0])
MU, L = EIGENVALUES[[0, -1]]


class Quadratic:
    """A linear model whose squared error is `½ Σ λᵢ wᵢ²`, trained one full-batch step an epoch."""

    def __init__(self, eigenvalues=EIGENVALUES):
        self.model = nn.Linear(4, 1, bias=False).double()
        self.model.weight.data.fill_(1)
        self.data = np.diag(np.sqrt(2 * eigenvalues)), np.zeros(4)
        self.path = [self.point()]

    def point(self):
        return self.model.weight.detach().numpy()[0].copy()

    def fit(self, kind, *settings, **options):
        self.optimizer = kind(self.model.parameters(), *settings)
        options.setdefault("callbacks", lambda history: self.path.append(self.point()))
        return schuss.fit(
            self.model, *self.data, loss=F.mse_loss, optimizer=self.optimizer, progress=False, **options
        )


def test_the_delta_recursion_equals_autograd():
    rng = np.random.default_rng(0)
    layers = [nn.Linear(a, b).double() for a, b in [(3, 5), (5, 4), (4, 2)]]
    x, y = rng.standard_normal((6, 3)), rng.standard_normal((6, 2))
    z = [schuss.tensor(x)]
    for layer in layers:
        z.append(layer(z[-1]).sigmoid())
    ((z[-1] - y) ** 2 / 2).sum().backward()

    z = [each.detach().numpy() for each in z]
    delta = (z[-1] - y) * z[-1] * (1 - z[-1])
    for layer, below in zip(layers[::-1], z[-2::-1], strict=True):
        np.testing.assert_allclose(layer.weight.grad.numpy(), delta.T @ below)
        np.testing.assert_allclose(layer.bias.grad.numpy(), delta.sum(0))
        delta = delta @ layer.weight.detach().numpy() * below * (1 - below)


def test_descent_converges_below_two_over_l_with_the_promised_decrease():
    bowl, rate = Quadratic(), 1.99 / L
    loss = np.array(bowl.fit(optim.SGD, rate, epochs=1000).loss)
    square_norms = np.square(EIGENVALUES * np.array(bowl.path[:-2])).sum(1)
    assert (loss[1:] <= (loss[:-1] - rate * (1 - rate * L / 2) * square_norms) * (1 + 1e-12)).all()
    assert loss[-1] < 1e-6
    assert Quadratic().fit(optim.SGD, 2.01 / L, epochs=1000).loss[-1] > 1e9


def test_the_heavy_ball_is_a_weighted_sum_of_past_gradients():
    bowl, rate, beta = Quadratic(), 0.01, 0.8
    bowl.fit(optim.HeavyBall, rate, beta, epochs=40)
    path = np.array(bowl.path)
    for k in range(40):
        past = beta ** np.arange(k + 1) @ (EIGENVALUES * path[k::-1])
        np.testing.assert_allclose(path[k + 1], path[k] - rate * past, atol=1e-12)


def test_the_heavy_ball_reaches_its_square_root_rate_and_its_limit():
    contraction = (math.sqrt(L) - math.sqrt(MU)) / (math.sqrt(L) + math.sqrt(MU))
    bowl = Quadratic()
    bowl.fit(optim.HeavyBall, 4 / (math.sqrt(L) + math.sqrt(MU)) ** 2, contraction**2, epochs=400)
    distances = np.linalg.norm(bowl.path, axis=1)
    assert (distances[400] / distances[200]) ** (1 / 200) == pytest.approx(contraction, rel=0.005)
    ends = [
        Quadratic().fit(optim.HeavyBall, edge * 1.5 / L, 0.5, epochs=600).loss[-1] for edge in (1.99, 2.01)
    ]
    assert ends[0] < 1e-3 < 1e3 < ends[1]


@pytest.mark.parametrize("batch_size", [None, 3])
def test_tol_stops_at_a_stationary_point(batch_size):
    bowl = Quadratic()
    history = bowl.fit(optim.HeavyBall, 0.004, 0.5, epochs=9000, tol=1e-4, batch_size=batch_size)
    assert history.stop_reason == "tol" and history.grad_norm[-1] < 1e-4 <= history.grad_norm[-2]
    np.testing.assert_allclose(history.grad_norm, np.linalg.norm(EIGENVALUES * bowl.path[1:], axis=1))


@pytest.mark.parametrize("kind", [partial(optim.LBFGS, tolerance_change=0), partial(optim.SGD, lr="auto")])
def test_weight_decay_reaches_the_ridge_solution(kind, fit):
    rng, model = np.random.default_rng(0), Quadratic().model
    x, y = rng.standard_normal((50, 4)), rng.standard_normal(50)
    optimizer = kind(model.parameters(), weight_decay=0.3)
    history = fit(model, x, y, loss=F.mse_loss, optimizer=optimizer, epochs=300, batch_size=None, tol=1e-5)
    assert history.stop_reason == "tol"
    expected = np.linalg.solve(2 * x.T @ x / 50 + 0.3 * np.eye(4), 2 * x.T @ y / 50)
    np.testing.assert_allclose(model.weight.detach().numpy()[0], expected, atol=1e-4)


def test_lbfgs_minimises_over_all_rows_whatever_the_batch(mlp, data, fit):
    def losses(batch_size):
        model = mlp().double()
        optimizer = optim.LBFGS(model.parameters(), max_iter=5)
        return fit(model, *data, optimizer=optimizer, epochs=4, batch_size=batch_size).loss

    whole = losses(None)
    assert whole == sorted(whole, reverse=True) and whole[-1] < 0.05
    assert losses(32) == pytest.approx(whole, rel=1e-6)


def test_lbfgs_refuses_weights_that_the_loss_does_not_depend_on(mlp, data, fit):
    frozen = mlp().requires_grad_(False)
    for model, owner in (mlp(), mlp()), (frozen, frozen):
        with pytest.raises(ValueError, match="nothing would be trained"):
            fit(model, *data, optimizer=optim.LBFGS(owner.parameters()))


def test_lbfgs_reports_a_gradient_that_is_not_finite(mlp, data, fit):
    model = mlp()
    optimizer = optim.LBFGS(model.parameters())
    with pytest.raises(schuss.DivergenceError, match="root"):
        fit(model, *data, loss=lambda output, y: (output * 0).square().sqrt(), optimizer=optimizer)
    assert not optimizer.outcome.converged


# Curvature


def test_curvature_is_the_top_eigenvalue_of_a_quadratic():
    bowl = Quadratic()
    assert schuss.curvature(bowl.model, *bowl.data, loss=F.mse_loss) == pytest.approx(L)


@pytest.mark.parametrize("scale", [1e-12, -1])
def test_curvature_matches_the_dense_hessian_of_a_network(scale, mlp, data, weights):
    model, (x, y) = mlp(), data

    def loss(w):
        first, bias, second, last = w.split([32, 8, 24, 3])
        hidden = torch.tanh(torch.tensor(x) @ first.reshape(8, 4).T + bias)
        return torch.nn.functional.cross_entropy(hidden @ second.reshape(3, 8).T + last, torch.tensor(y))

    hessian = torch.autograd.functional.hessian(loss, torch.tensor(weights(model))).numpy()
    found = schuss.curvature(model, x, y, loss=lambda out, y: scale * F.cross_entropy(out, y), batch_size=50)
    assert found / abs(scale) == pytest.approx(np.abs(np.linalg.eigvalsh(hessian)).max(), rel=1e-3)
    np.testing.assert_array_equal(weights(model), weights(mlp()))


def test_curvature_weighs_classes_over_all_rows(data):
    model, (x, y), by_class = nn.Linear(4, 3, bias=False), data, [1.0, 20.0, 3.0]

    def loss(w):
        logits = torch.tensor(x) @ w.reshape(3, 4).T
        return torch.nn.functional.cross_entropy(logits, torch.tensor(y), torch.tensor(by_class))

    hessian = torch.autograd.functional.hessian(loss, torch.tensor(model.weight.detach().numpy()).flatten())
    found = schuss.curvature(model, x, y, loss=nn.CrossEntropyLoss(schuss.tensor(by_class)), batch_size=1)
    assert found == pytest.approx(np.linalg.eigvalsh(hessian.numpy()).max(), rel=1e-3)


# The automatic rate


@pytest.mark.parametrize("kind", [optim.SGD, optim.HeavyBall])
@pytest.mark.parametrize("scale", [1e-16, 1, 1e16])
def test_at_the_full_batch_the_automatic_rate_suits_any_scale(kind, scale):
    loss = Quadratic(scale * EIGENVALUES).fit(kind, "auto", epochs=400, callbacks=None).loss
    assert loss == sorted(loss, reverse=True) and loss[-1] < 1e-6 * loss[0]


@pytest.mark.parametrize("kind", [optim.SGD, optim.HeavyBall])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e5])
def test_at_the_full_batch_a_networks_loss_never_rises(kind, scale, mlp, data, fit):
    model, (x, y) = mlp(nn.BatchNorm1d(8)) if scale == 1 else mlp(), data
    optimizer = kind(model.parameters(), "auto")
    runs = [fit(model, x * scale, y, optimizer=optimizer, epochs=150, batch_size=None) for _ in range(2)]
    loss = runs[0].loss + runs[1].loss
    assert loss == sorted(loss, reverse=True) and loss[-1] < 0.98 * loss[0]
    assert optimizer.param_groups[0]["lr"] > 0


@pytest.mark.parametrize(("kind", "scale"), [(optim.SGD, 1e-9), (optim.SGD, 1e9), (optim.AdamW, 1)])
def test_with_mini_batches_the_automatic_rate_matches_a_grid(kind, scale, mlp, data, fit):
    def final(rate):
        def loss(output, target):
            return scale * F.cross_entropy(output, target)

        model = mlp()
        return fit(model, *data, loss=loss, optimizer=kind(model.parameters(), rate), epochs=100).loss[-1]

    assert final("auto") < 1.1 * min(final(rate / scale) for rate in (1e-3, 1e-2, 1e-1)) + 0.01 * scale


def test_trials_leave_the_model_and_the_random_state_as_they_were(mlp, data, fit, weights):
    def trained(rate):
        model = mlp(nn.Dropout(0.2))
        groups = [{"params": model[0].parameters(), "lr": rate}, {"params": model[3].parameters()}]
        optimizer = optim.Adam(groups, 0.01)
        fit(model, *data, optimizer=optimizer, epochs=5, schedule="cosine")
        return (
            weights(model).tobytes(),
            schuss.rand(1).item(),
            [group["lr"] for group in optimizer.param_groups],
        )

    automatic = trained("auto")
    chosen, fixed = automatic[-1]
    assert fixed == 0.01 and automatic == trained(chosen)


def test_an_automatic_rate_comes_down_when_the_loss_sharpens():
    bowl = Quadratic()

    def sharpen(history):
        bowl.data[0][...] *= 30 if len(history.loss) == 3 else 1

    history = bowl.fit(optim.SGD, "auto", epochs=100, batch_size=2, callbacks=sharpen)
    assert history.stop_reason == "epochs" and history.loss[-1] < 0.01 * max(history.loss) < 1e4


# Divergence


@pytest.mark.parametrize("rate", [0.05, 1e30])
def test_divergence_restores_the_weights_and_suggests_a_rate_that_works(rate):
    bowl = Quadratic()
    with pytest.raises(schuss.DivergenceError, match=r"epoch \d+.*Try lr=") as caught:
        bowl.fit(optim.SGD, rate, 0.5, epochs=1000)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.epoch, error.history.stop_reason) == (len(error.history.loss), "diverged")
    assert bowl.point().tolist() == [1, 1, 1, 1]
    assert bowl.optimizer.param_groups[0]["lr"] == rate
    assert bowl.fit(optim.SGD, error.suggested_lr, 0.5, epochs=1000).loss[-1] < 0.01


def test_a_late_divergence_keeps_what_was_learned():
    bowl = Quadratic()
    with pytest.raises(schuss.DivergenceError) as caught:
        bowl.fit(optim.SGD, 0.01, epochs=100, schedule=lambda step: 1 if step < 10 else 1e100)
    assert caught.value.epoch > 10
    assert any(np.array_equal(bowl.point(), point) for point in bowl.path[1:11])


def test_weights_that_overflow_in_the_last_step_are_caught():
    bowl = Quadratic()
    with pytest.raises(schuss.DivergenceError, match="epoch 0"):
        bowl.fit(optim.SGD, 1e307, epochs=1)
    assert bowl.point().tolist() == [1, 1, 1, 1]


def test_a_loss_that_no_rate_can_mend_says_so(mlp, data, fit, weights):
    model = mlp()
    model.register_buffer("mask", schuss.tensor([-math.inf]))
    before = weights(model)
    with pytest.raises(schuss.DivergenceError, match="No lower rate helped"):
        fit(model, *data, loss=lambda out, y: out.log(), batch_size=None)
    np.testing.assert_array_equal(weights(model), before)
    assert fit(model, *data).stop_reason == "epochs"  # the mask's infinity is no divergence
