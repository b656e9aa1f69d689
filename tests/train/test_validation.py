from functools import partial

import numpy as np
import pytest

import schuss
from schuss import nn, optim
from schuss.nn import functional as F
from schuss.train import metrics, validation
from schuss.train.data.split import split_rows


def score(model, x, y):
    return F.cross_entropy(schuss.tensor(schuss.predict(model, x)), schuss.tensor(y)).item()


def scripted(*scores):
    remaining = iter(scores)
    return {"metrics": {"script": lambda output, target: next(remaining)}, "monitor": "script", "mode": "min"}


@pytest.mark.parametrize("average", [None, 0.9])
def test_patience_ends_with_the_best_epoch(average, mlp, data, fit):
    (x, y), model = data, mlp()
    noisy = np.where(np.arange(100) % 2, y, np.roll(y, 1))
    optimizer, held_out = optim.AdamW(model.parameters(), 0.01), (x, noisy)
    history = fit(
        model, x, y, optimizer=optimizer, epochs=200, validation=held_out, patience=5, average=average
    )
    assert history.stop_reason == "patience"
    assert 0 < history.best_epoch == np.argmin(history.val_loss) == len(history.loss) - 6
    assert score(model, *held_out) == min(history.val_loss)


def test_the_best_weights_come_back_however_the_run_ends(mlp, data, fit, weights):
    def fail_at_the_end(history):
        if len(history.loss) == 40:
            raise KeyboardInterrupt

    model, path = mlp(), []
    options = {"epochs": 40, "validation": data, "patience": 5}
    callbacks = [lambda history: path.append(weights(model))]
    history = fit(model, *data, **options, **scripted(*range(0, -38, -1), 0, 0), callbacks=callbacks)
    assert (history.best_epoch, history.stop_reason) == (37, "epochs")
    np.testing.assert_array_equal(weights(model), path[37])
    with pytest.raises(KeyboardInterrupt):
        fit(
            model,
            *data,
            **options,
            **scripted(*range(0, -38, -1), 0, 0),
            callbacks=[*callbacks, fail_at_the_end],
        )
    np.testing.assert_array_equal(weights(model), path[40 + 37])


def test_a_share_is_shuffled_stratified_and_the_same_in_a_second_fit(mlp, fit):
    y = np.repeat([0, 1, 2], [50, 30, 20])
    x, seen = np.random.default_rng(0).standard_normal((100, 4), dtype=np.float32), []
    model = mlp()
    optimizer = optim.SGD(model.parameters(), 0)

    def spy(output, target):
        seen.append((output.numpy(), target.numpy()))
        return 0

    runs = [fit(model, x, y, optimizer=optimizer, epochs=1, validation=0.2, metrics=spy) for _ in range(2)]
    assert np.bincount(seen[0][1]).tolist() == [10, 6, 4]
    np.testing.assert_array_equal(seen[0][0], seen[1][0])
    assert 0.8 * runs[0].loss[0] + 0.2 * runs[0].val_loss[0] == pytest.approx(score(model, x, y))


def test_the_split_keeps_a_row_of_every_class():
    labels = np.repeat(np.arange(7), [20, 20, 20, 20, 17, 2, 1])
    kept, held = split_rows(100, 60, 0, labels)
    assert sorted([*kept, *held]) == list(range(100))
    assert np.abs(np.bincount(labels[kept]) - 0.4 * np.bincount(labels)).max() <= 1
    assert set(labels[kept]) == set(labels)
    assert not np.array_equal(held, split_rows(100, 60, 1, labels)[1])


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_two_rows_cannot_be_split(share, mlp, data, fit):
    with pytest.raises(ValueError, match="too few"):
        fit(mlp(), data[0][:2], data[1][:2], validation=share, patience=3)


def test_metrics_see_every_row_though_the_loss_is_scored_in_blocks(mlp, data, fit, monkeypatch):
    monkeypatch.setattr(validation, "_PART_ELEMENTS", 1)
    model, (x, y) = mlp(), (np.concatenate([each] * 12) for each in data)
    row_weights = np.linspace(0, 3, 1200)
    named = {"accuracy": "accuracy", "rows": lambda output, target: len(target)}
    history = fit(model, *data, validation=(x, y, row_weights), metrics=named, monitor="accuracy")
    output = schuss.predict(model, x)
    rows = F.cross_entropy(schuss.tensor(output), schuss.tensor(y), reduction="none").numpy()
    assert history.val_loss[-1] == pytest.approx(np.average(rows, weights=row_weights))
    assert history.metrics["rows"] == [1200] * 10
    assert history.metrics["accuracy"][-1] == np.mean(output.argmax(1) == y)
    assert history.best_epoch == np.argmax(history.metrics["accuracy"])


@pytest.mark.parametrize(
    ("name", "output", "target", "expected"),
    [
        ("accuracy", [[-1.0, -2.0], [3.0, 4.0]], [[1.0, 0.0], [0.0, 1.0]], 1),
        ("accuracy", [[[0.0, 1.0, 0.0], [1.0, 0.0, 0.0]]], [[1, 2]], 0.5),
        ("accuracy", [[[0.0, 1.0], [1.0, 0.0], [0.0, 0.0]]], [[1, 2]], 0.5),
        ("mae", [[1.0], [2.0]], [1.0, 6.0], 2),
        ("rmse", [[1.0], [2.0]], [1.0, 6.0], 8**0.5),
    ],
)
def test_named_metrics(name, output, target, expected):
    assert metrics.KNOWN[name](schuss.tensor(output), schuss.tensor(target)) == pytest.approx(expected)


def own_loss(output, target):
    return (output - target.unsqueeze(1)).square()


@pytest.mark.parametrize(
    ("last", "loss", "metric", "threshold"),
    [
        (nn.Sigmoid(), nn.BCELoss(), "accuracy", 0.5),
        (nn.Softmax(0), partial(F.binary_cross_entropy, reduction="none"), "accuracy", 0.5),
        (nn.Identity(), nn.BCEWithLogitsLoss(), "accuracy", 0),
        (nn.Sequential(nn.Sigmoid()), F.mse_loss, "accuracy", 0.5),
        (nn.Identity(), own_loss, partial(metrics.accuracy, threshold=0.25), 0.25),
    ],
)
def test_accuracy_cuts_where_the_output_means_yes(last, loss, metric, threshold, data, fit):
    model, x, y = nn.Sequential(nn.Linear(4, 1), last), data[0][:32], data[1][:32] == 1
    history = fit(model, x, y, loss=loss, metrics=metric, monitor="accuracy", epochs=1)
    assert history.metrics["accuracy"] == [np.mean((schuss.predict(model, x)[:, 0] > threshold) == y)]


@pytest.mark.parametrize("loss", [F.mse_loss, own_loss])
def test_accuracy_asks_before_training_if_nothing_says(loss, data, fit, weights):
    before = weights(model := nn.Linear(4, 1))
    with pytest.raises(ValueError, match=r"logit.*probability.*threshold=0.5"):
        fit(model, data[0][:32], data[1][:32] == 1, loss=loss, metrics="accuracy")
    np.testing.assert_array_equal(weights(model), before)


def test_an_ignored_class_counts_in_no_score(mlp, data, fit, monkeypatch):
    monkeypatch.setattr(validation, "_PART_ELEMENTS", 1)
    model, loss, rows = mlp(), nn.CrossEntropyLoss(ignore_index=0), np.argsort(data[1]).repeat(10)
    x, y = data[0][rows], data[1][rows]
    history = fit(model, *data, loss=loss, validation=(x, y), metrics="accuracy", epochs=1)
    output = schuss.predict(model, x)
    assert history.metrics["accuracy"] == [np.mean((output.argmax(1) == y)[y != 0])]
    assert history.val_loss[0] == pytest.approx(loss(schuss.tensor(output), schuss.tensor(y)).item())


@pytest.mark.parametrize(
    ("loss", "scale"),
    [(F.mse_loss, 1), (lambda out, y: (out - y).abs(), 1), (F.binary_cross_entropy_with_logits, 1e-3)],
)
def test_a_quantity_with_one_common_value_is_not_split_as_classes(loss, scale, fit):
    y = np.concatenate([np.zeros(500, int), np.arange(501, 1001)])[:, None] * scale
    metric = {"zeros": lambda output, target: (target == 0).float().mean()}
    history = fit(nn.Linear(1, 1), np.ones((1000, 1)), y, loss=loss, validation=0.2, metrics=metric, epochs=1)
    assert history.metrics["zeros"][0] == pytest.approx(0.5, abs=0.1)
