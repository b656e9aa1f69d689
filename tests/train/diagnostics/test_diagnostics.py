import re

import numpy as np
import pytest

import schuss
from schuss import nn
from schuss.nn import functional as F


def test_the_history_plot_shows_what_was_measured(mlp, data, fit, tmp_path):
    history = fit(mlp(), *data, validation=data, metrics="accuracy")
    loss, accuracy = history.plot(tmp_path / "curves.png").axes
    assert [list(line.get_ydata()) for line in loss.lines[:2]] == [history.loss, history.val_loss]
    assert (accuracy.get_ylabel(), list(accuracy.lines[0].get_ydata())) == (
        "accuracy",
        history.metrics["accuracy"],
    )
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_layer_report_measures_and_changes_nothing(mlp, data, weights, tmp_path):
    model, (x, y) = mlp(nn.ReLU(), nn.BatchNorm1d(8)), data
    model[0].bias.data[:2] = -100
    before = weights(model)
    report = schuss.layer_report(model, x, y, loss=F.cross_entropy)
    np.testing.assert_array_equal(weights(model), before)
    assert model[0].weight.grad is None

    first, relu, *_ = report
    F.cross_entropy(model(schuss.tensor(x)), schuss.tensor(y)).backward()
    gradient = np.append(model[0].weight.grad.numpy(), model[0].bias.grad.numpy())
    assert first.variance == pytest.approx(model[0](schuss.tensor(x)).detach().numpy().var())
    assert first.gradient_norm == pytest.approx(np.linalg.norm(gradient))
    assert (first.dead, relu.dead, relu.gradient_norm) == (0, 0.25, None)
    assert re.search(r"^1 ReLU .* 25%$", str(report), re.MULTILINE)
    assert [bar.get_height() for bar in report.plot(tmp_path / "layers.png").axes[2].patches][:2] == [0, 0.25]


@pytest.mark.parametrize(("kind", "padding"), [(nn.Conv1d, 0), (nn.ConvTranspose1d, 2)])
def test_a_dead_unit_of_a_convolution_is_a_channel(kind, padding):
    model = nn.Sequential(kind(1, 4, 3, padding=padding), nn.ReLU(), nn.Flatten())
    model[0].bias.data[0] = -100
    x = np.random.default_rng(0).standard_normal((30, 1, 9))
    assert schuss.layer_report(model, x, np.ones((30, 28)), loss=F.mse_loss).layers[1].dead == 0.25


def test_the_graph_shows_each_value_and_gradient():
    w, x = schuss.tensor(3.0, requires_grad=True), schuss.tensor(2.0)
    product = w * x
    total = product + w
    text = schuss.to_dot(total, {"w": w, 'the "x"\\': x})
    nodes = {label: number for number, label in re.findall(r'(n\d+) \[label="(.*)"', text)}
    leaf, data, times, plus = (
        nodes[label]
        for label in (
            r"w\nvalue 3\ngrad 3",
            r"the \"x\"\\\nvalue 2",
            r"mul\nvalue 6\ngrad 1",
            r"add\nvalue 9\ngrad 1",
        )
    )
    edges = {(leaf, times), (data, times), (times, plus), (leaf, plus)}
    assert set(re.findall(r"(n\d+) -> (n\d+)", text)) == edges
    assert w.grad is None
    total.backward()
    assert w.grad.item() == 3
