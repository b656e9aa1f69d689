import functools

import numpy as np
import pytest
import torch

import schuss
from schuss import nn, tensor
from schuss.nn import functional as F

eager_and_compiled = pytest.mark.parametrize("run", [lambda f: f, schuss.compile], ids=["eager", "compiled"])


def cases(rng):
    """A module's name, its function's name, the output, the target, and the options."""
    rows, classes, *rest = rng.integers(2, 6, rng.integers(2, 5)).tolist()
    shape = (rows, classes, *rest)
    scores, numbers, shares = rng.normal(0, 2, shape), rng.normal(0, 2, shape), rng.random(shape)
    labels = rng.integers(0, classes, (rows, *rest))
    labels[0] = 1
    ignored = labels.copy()
    ignored[-1] = -100
    weight, counts = rng.uniform(0.5, 2, classes), rng.poisson(2, shape).astype(float)
    last = rng.uniform(0.5, 2, shape[-1])
    yield "MSELoss", "mse_loss", scores, numbers, {}
    yield "L1Loss", "l1_loss", scores, numbers, {}
    yield "HuberLoss", "huber_loss", scores, numbers, {"delta": 1.5}
    for beta in (0.0, 0.7):
        yield "SmoothL1Loss", "smooth_l1_loss", scores, numbers, {"beta": beta}
    yield "PoissonNLLLoss", "poisson_nll_loss", scores, counts, {}
    yield "PoissonNLLLoss", "poisson_nll_loss", shares, counts, {"log_input": False, "full": True}
    yield "BCELoss", "binary_cross_entropy", shares, rng.random(shape), {"weight": last}
    for options in ({}, {"weight": shares, "pos_weight": last}):
        yield "BCEWithLogitsLoss", "binary_cross_entropy_with_logits", scores.round(), shares.round(), options
    yield "NLLLoss", "nll_loss", scores, labels, {"weight": weight, "ignore_index": 0}
    for target in (labels, ignored, shares):
        for options in ({}, {"weight": weight}, {"weight": weight, "label_smoothing": 0.2}):
            yield "CrossEntropyLoss", "cross_entropy", scores, target, options
    yield (
        "CrossEntropyLoss",
        "cross_entropy",
        scores.reshape(-1)[:classes],
        np.array(1),
        {"label_smoothing": 0.1},
    )


def tensors(lib, options):
    return {name: lib.tensor(v) if isinstance(v, np.ndarray) else v for name, v in options.items()}


def value_and_gradient(lib, loss, output, target):
    output = output.detach().requires_grad_()
    value = loss(output, target)
    return [value, *lib.autograd.grad((value * value).sum(), [output])]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("seed", range(5))
def test_losses_agree_with_pytorch(seed, reduction, assert_close):
    for module, function, output, target, options in cases(np.random.default_rng(seed)):
        peer = getattr(torch.nn, module)(reduction=reduction, **tensors(torch, options))
        expected = value_and_gradient(torch, peer, torch.tensor(output), torch.tensor(target))
        own = {"reduction": reduction, **tensors(schuss, options)}
        for loss in (getattr(nn, module)(**own), functools.partial(getattr(F, function), **own)):
            assert_close(value_and_gradient(schuss, loss, tensor(output), tensor(target)), expected)


def test_compiled_losses_agree_with_eager(assert_close):
    prepared = [
        (getattr(nn, module)(**tensors(schuss, options)), tensor(output).float(), tensor(target))
        for module, _, output, target, options in cases(np.random.default_rng(1))
    ]

    def all_of_them():
        return [result for case in prepared for result in value_and_gradient(schuss, *case)]

    assert_close(schuss.compile(all_of_them)(), all_of_them(), 1e-5)


def test_second_derivatives_agree_with_finite_differences():
    for module, _, output, target, options in cases(np.random.default_rng(0)):
        loss = functools.partial(getattr(nn, module)(**tensors(schuss, options)), target=tensor(target))
        assert schuss.check_grads(loss, (output * 0.8 + 0.1,))


def test_the_quantile_loss_is_least_at_the_quantile():
    target, levels = tensor(np.arange(101.0)), (0.1, 0.5, 0.75)
    for level in levels:
        losses = [F.quantile_loss(schuss.full((101,), float(guess)), target, level) for guess in range(101)]
        assert np.argmin([loss.item() for loss in losses]) == 100 * level
    terms = nn.QuantileLoss(levels, reduction="none")(tensor([[0.0, 4.0, 6.0]]), tensor([2.0]))
    np.testing.assert_allclose(terms.numpy(), [[0.2, 1, 1]], rtol=1e-6)


ELEMENTWISE = [F.mse_loss, F.l1_loss, F.huber_loss, F.smooth_l1_loss, F.quantile_loss, F.poisson_nll_loss]
ELEMENTWISE += [F.binary_cross_entropy, F.binary_cross_entropy_with_logits]


@pytest.mark.parametrize("loss", ELEMENTWISE)
def test_a_lone_last_axis_is_matched_and_nothing_is_broadcast(loss):
    output, target = tensor([0.2, 0.9]), tensor([0, 1])
    assert (
        loss(output[:, None], target).item()
        == loss(output, target[:, None]).item()
        == loss(output, target).item()
    )
    for shapes in [((2, 2), (2,)), ((2, 3), (2, 1)), ((1, 2), (2,)), ((2,), ()), ((2, 1), (1, 2))]:
        with pytest.raises(ValueError) as caught:
            loss(*map(schuss.zeros, shapes))
        assert all(str(shape) in str(caught.value) for shape in shapes)


def test_the_squared_error_of_a_column_against_itself_is_zero():
    assert F.mse_loss(tensor([[1], [2]]), tensor([1, 2])).item() == 0


@eager_and_compiled
@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
def test_a_label_out_of_range_is_named(run, loss):
    function = run(lambda scores, labels: loss(scores, labels))
    for label in (4, -3, 2**32):
        with pytest.raises(IndexError, match=f"Label {label} .* 4 classes"):
            function(schuss.zeros(2, 4), tensor([0, label]))


@eager_and_compiled
def test_labels_may_be_whole_floats_and_a_column(run):
    function, scores = run(lambda scores, labels: F.cross_entropy(scores, labels)), schuss.randn(2, 3)
    assert function(scores, tensor([[2.0], [0.0]])).item() == pytest.approx(
        F.cross_entropy(scores, tensor([2, 0])).item()
    )
    with pytest.raises(IndexError, match="not a whole number"):
        function(scores, tensor([[1.5], [0.0]]))


@eager_and_compiled
@pytest.mark.parametrize(
    ("loss", "target", "value", "slope"),
    [(F.cross_entropy, [1], 20_000, 1), (F.binary_cross_entropy_with_logits, [[0, 1]], 10_000, 0.5)],
)
def test_huge_logits_give_a_finite_loss_and_gradient(run, loss, target, value, slope):
    result, gradient = run(schuss.value_and_grad(loss))(tensor([[1e4, -1e4]]), tensor(target))
    assert (result.item(), gradient.tolist()) == (value, [[slope, -slope]])


def test_a_batch_of_ignored_labels_has_no_mean_and_no_gradient_and_does_not_stop_fit():
    value, gradient = schuss.value_and_grad(F.cross_entropy)(schuss.randn(2, 3), tensor([-100, -100]))
    assert value.isnan() and not gradient.any()
    x, y = np.eye(4, dtype=np.float32), np.array([-100, -100, 0, 1])
    options = {"batch_size": 2, "shuffle": False, "epochs": 2, "progress": False}
    history = schuss.fit(nn.Linear(4, 2), x, y, loss=lambda *both: F.cross_entropy(*both), **options)
    assert np.isfinite(history.loss).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.cross_entropy(schuss.zeros(2, 5, 3), schuss.zeros(2, 5).long()), r"\(2, 5, 3\).*\(2, 5\)"),
        (lambda: F.cross_entropy(schuss.zeros(2, 3), schuss.zeros(2, 3).long()), "probabilities"),
        (lambda: F.cross_entropy(schuss.zeros(2, 3), tensor([0, 1]), schuss.ones(2)), "3 classes"),
        (lambda: F.binary_cross_entropy(tensor([2.0]), tensor([1.0])), "with_logits"),
        (lambda: F.binary_cross_entropy(tensor([0.5]), tensor([2.0])), "target outside"),
        (lambda: F.binary_cross_entropy(schuss.zeros(2, 1), schuss.zeros(2), schuss.ones(2)), "enlarge"),
        (lambda: F.mse_loss(tensor([1.0]), tensor([1.0]), reduction="average"), "'mean' or 'sum'"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call()


def test_per_row_values_average_to_the_loss_and_ignore_batch_mates(assert_close):
    for module, function, output, target, options in cases(np.random.default_rng(2)):
        if output.ndim == 1 or "pos_weight" in options:
            continue
        output, target, options = tensor(output), tensor(target), tensors(schuss, options)
        for loss in (getattr(nn, module)(**options), functools.partial(getattr(F, function), **options)):
            rows = nn.losses.per_row(loss)(output, target)
            assert_close([rows[:1]], [nn.losses.per_row(loss)(output[:1], target[:1])])
            if target.is_floating_point() or not (options or (target < 0).any()):
                assert_close([rows.mean()], [loss(output, target)])


def test_a_loss_of_the_users_own_is_not_taken_for_a_built_in_one():
    class Doubled(nn.CrossEntropyLoss):
        def forward(self, output, target):
            return 2 * super().forward(output, target)

    for loss in (Doubled(), lambda output, target: F.cross_entropy(output, target), None):
        assert nn.losses.per_row(loss) is None and not nn.losses.is_classification(loss)
    assert all(
        map(nn.losses.is_classification, (F.nll_loss, nn.BCELoss(), functools.partial(F.cross_entropy)))
    )
    assert not nn.losses.is_classification(F.mse_loss)


@pytest.mark.parametrize("weight", [None, [1.0, 2.0, 5.0]])
def test_rows_over_label_weights_give_the_mean_of_the_whole(weight):
    output, labels = schuss.randn(6, 3), np.array([0, 2, -100, 1, 2, 2])
    loss = nn.CrossEntropyLoss(weight and tensor(weight), label_smoothing=0.1)
    total = nn.losses.per_row(loss)(output, labels).sum().item()
    assert total / nn.losses.label_weights(loss, labels).sum() == pytest.approx(loss(output, labels).item())
    assert nn.losses.label_weights(F.cross_entropy, labels[:2]) is None
    assert nn.losses.label_weights(F.mse_loss, labels) is None


@pytest.mark.parametrize(
    "call",
    [
        lambda F, a, b: F.kl_div(a.log_softmax(1), b.relu(), reduction="batchmean"),
        lambda F, a, b: F.kl_div(a, b, reduction="none", log_target=True),
        lambda F, a, b: F.cosine_similarity(a, b[:1]),
    ],
)
def test_comparisons_of_rows_agree_with_pytorch(call, assert_close):
    a, b = np.random.default_rng(0).normal(size=(2, 4, 3))
    assert_close(
        [call(F, tensor(a), tensor(b))], [call(torch.nn.functional, torch.tensor(a), torch.tensor(b))]
    )


@pytest.mark.parametrize("wrapper", [lambda f: f, schuss.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    "loss",
    [
        "F.cross_entropy(x, shares)",
        "F.cross_entropy(x, shares + 0.25, shares[0], label_smoothing=0.1)",
        "F.cross_entropy(x, labels, shares[0], label_smoothing=0.1)",
        "F.cross_entropy(x, labels, shares[0], label_smoothing=1.0)",
        "F.nll_loss(x.log_softmax(1), labels, shares[0])",
        "F.kl_div(x.log_softmax(1), shares, reduction='sum')",
        "F.kl_div(x.log_softmax(1), x.detach().log_softmax(1) - 1, reduction='sum', log_target=True)",
    ],
)
def test_an_impossible_class_with_no_share_is_the_limit_of_an_unlikely_one(loss, wrapper):
    def run(lib, logit):
        x = lib.tensor([[0.0, 0.0, logit], [1.0, -1.0, logit]], requires_grad=True)
        given = {"shares": lib.tensor([[0.5, 0.5, 0.0]] * 2), "labels": lib.tensor([0, 2])}
        value = eval(loss, {"F": lib.nn.functional, "x": x, **given})
        return value.detach(), *lib.autograd.grad(value, x)

    for ours, theirs in zip(wrapper(run)(schuss, -np.inf), run(torch, -1e3), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-6)
