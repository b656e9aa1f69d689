import gc
import io
import pickle
import random
import sys
import weakref
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

import schuss
from schuss import nn, optim
from schuss.compiler import Program, cache
from schuss.nn import functional as F
from schuss.optim import lr_scheduler
from schuss.train.data.sampler import Sampler
from schuss.train.metrics import accuracy
from schuss.train.step import epoch_runner


def twin_in_pytorch(model):
    twin = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3)).double()
    twin.load_state_dict({key: torch.tensor(value.numpy()) for key, value in model.state_dict().items()})
    return twin


def train_in_pytorch(model, optimizer, x, y, size, epochs, before=lambda: None, after=lambda: None):
    means = []
    for _ in range(epochs):
        means.append(0)
        for xb, yb in zip(torch.tensor(x).double().split(size), torch.tensor(y).split(size), strict=True):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(xb), yb)
            loss.backward()
            before()
            optimizer.step()
            after()
            means[-1] += loss.item() * len(xb) / len(x)
    return means


@pytest.mark.parametrize("batch_size", [1, 32, None])
def test_follows_a_loop_in_pytorch(batch_size, mlp, data, fit, weights):
    model = mlp().double()
    twin = twin_in_pytorch(model)
    history = fit(model, *data, epochs=3, batch_size=batch_size, shuffle=False)
    means = train_in_pytorch(twin, torch.optim.AdamW(twin.parameters()), *data, batch_size or 100, 3)
    np.testing.assert_allclose(history.loss, means, rtol=1e-10)
    np.testing.assert_allclose(weights(model), weights(twin), rtol=1e-8)
    assert (history.stop_reason, history.best_epoch, history.val_loss) == ("epochs", 2, [])


def test_a_schedule_clipping_and_an_average_follow_pytorch(mlp, data, fit, weights):
    model = mlp().double()
    twin, path = twin_in_pytorch(model), []
    ours, theirs = optim.SGD(model.parameters(), 0.5, 0.9), torch.optim.SGD(twin.parameters(), 0.5, 0.9)
    fit(
        model,
        *data,
        optimizer=ours,
        epochs=5,
        shuffle=False,
        schedule="one_cycle",
        clip_norm=0.3,
        average=0.8,
    )
    cycle = torch.optim.lr_scheduler.OneCycleLR(theirs, 0.5, 20)
    train_in_pytorch(
        twin,
        theirs,
        *data,
        32,
        5,
        before=lambda: torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.3),
        after=lambda: (cycle.step(), path.append(weights(twin))),
    )
    np.testing.assert_allclose(weights(model), np.average(path, 0, 0.8 ** np.arange(20)[::-1]), rtol=1e-8)
    assert (ours.param_groups[0]["lr"], ours.param_groups[0]["momentum"]) == (0.5, 0.9)


def test_schedules_by_epoch_by_step_and_on_plateau(mlp, data, fit):
    def rates(make, lr=1e-3, calls=1):
        optimizer = optim.AdamW((model := mlp()).parameters(), lr)
        schedule = make(optimizer)
        runs = [fit(model, *data, optimizer=optimizer, epochs=3, schedule=schedule) for _ in range(calls)]
        return [rate / lr for run in runs for rate in run.lr]

    assert rates(lambda o: lr_scheduler.StepLR(o, 2, 0.5), calls=2) == [1, 1, 0.5, 0.5, 0.25, 0.25]
    assert rates(lambda o: lambda step: 1 if step < 5 else 1 / step) == pytest.approx([1, 1 / 8, 1 / 12])
    assert rates(lambda o: "cosine") == pytest.approx([0.75, 0.25, 0])
    plateau = rates(lambda o: lr_scheduler.ReduceLROnPlateau(o, factor=0.5, patience=0, threshold=0.9))
    assert plateau == [1, 1, 0.5]


def test_every_row_is_trained_on_once_an_epoch(fit):
    model, x = nn.Linear(1, 1), np.arange(300.0)[:, None]
    optimizer = optim.SGD(model.parameters(), 0)
    history = fit(
        model.double(), x, 1.1 ** x[:, 0] % 7, loss=lambda out, y: y + 0 * out[:, 0], optimizer=optimizer
    )
    np.testing.assert_allclose(history.loss, np.mean(1.1**x % 7), rtol=1e-12)


@pytest.mark.parametrize("rows", [100, 300])
def test_orders_are_permutations_that_mix_the_batches(rows):
    order = Sampler(np.arange(rows), seed=0)
    batch_of = np.array([np.argsort(order.next()) // (rows // 10) for _ in range(400)])
    assert all((np.bincount(each) == rows // 10).all() for each in batch_of)
    together = (batch_of[:, :, None] == batch_of[:, None, :]).mean(0)[np.triu_indices(rows, 1)]
    assert together.std() == pytest.approx(np.sqrt(0.1 * 0.9 / 400), rel=0.15)  # as for independent shuffles


def test_a_second_fit_carries_on_and_compiles_nothing(mlp, data, fit, weights, monkeypatch):
    whole, halves = mlp(), mlp()
    fit(whole, *data, epochs=4, shuffle=False)
    optimizer = optim.AdamW(halves.parameters())
    fit(halves, *data, optimizer=optimizer, epochs=2, shuffle=False)
    monkeypatch.setattr(cache, "read", None)  # the step before compiling
    fit(halves, *data, optimizer=optimizer, epochs=2, shuffle=False)
    np.testing.assert_array_equal(weights(halves), weights(whole))
    optimizer.param_groups[0].update(lr=0.1, weight_decay=0.3)
    fit(halves, data[0][:68], data[1][:68], optimizer=optimizer)


def test_a_kept_step_serves_until_something_changes(mlp, data, fit, weights, monkeypatch):
    traced = []
    monkeypatch.setattr(epoch_runner, "Program", lambda *args: traced.append(1) or Program(*args))

    def run(forgetful):
        model, factor, counts = mlp(nn.Dropout(0.2)), [1.0], []
        optimizer = optim.SGD(model.parameters(), 0.1)
        options = {"loss": lambda out, y: F.cross_entropy(out, y) * factor[0], "optimizer": optimizer}
        changes = [
            lambda: None,
            random.random,
            lambda: optimizer.param_groups[0].update(lr=0.05),
            lambda: factor.insert(0, 2.0),
            lambda: setattr(model[1], "p", 0.5),
            lambda: options.update(clip_norm=0.1),
            lambda: optimizer.param_groups[0].update(momentum=0.5),
            lambda: model[0].requires_grad_(False),
        ]
        for seed, change in enumerate(changes):
            change()
            traced.clear()
            fit(model, data[0][:64], data[1][:64], epochs=1, seed=seed, **options)
            counts.append(len(traced))
            if forgetful:
                optimizer.cache.entries.clear()
        return weights(model).tobytes(), counts

    assert run(forgetful=False) == (run(forgetful=True)[0], [1, 0, 0, 1, 1, 1, 1, 1])


def test_a_kept_step_holds_no_data_and_is_not_copied(mlp, data, fit, weights):
    model, x = mlp(), data[0].copy()
    optimizer, reference = optim.AdamW(model.parameters()), weakref.ref(x)
    fit(model, x, data[1], optimizer=optimizer)
    del x
    gc.collect()
    assert reference() is None
    twin, its_optimizer = pickle.loads(pickle.dumps((model, optimizer)))
    for each, own in [(model, optimizer), (twin, its_optimizer)]:
        fit(each, *data, optimizer=own, seed=0)
    np.testing.assert_allclose(weights(twin), weights(model), rtol=1e-5)


def test_seeds_fix_the_bits_however_the_epoch_is_sliced(mlp, data, fit, weights, monkeypatch):
    def trained(global_seed, **options):
        model = mlp(nn.Dropout(0.3))
        schuss.manual_seed(global_seed)
        fit(model, *data, epochs=3, **options)
        return weights(model).tobytes(), schuss.rand(1).item()

    assert trained(1) == trained(1)
    assert trained(1)[0] != trained(2)[0]
    assert trained(1, seed=5)[0] == trained(2, seed=5)[0] != trained(1, seed=6)[0]
    assert trained(1, seed=5)[1] == (schuss.manual_seed(1) and schuss.rand(1).item())
    whole = trained(1)
    monkeypatch.setattr(epoch_runner, "_SLICE_SECONDS", 0)
    assert trained(1) == whole


def test_frozen_layers_keep_their_bits_and_modes_come_back(mlp, data, fit, weights):
    model = mlp(nn.BatchNorm1d(8)).eval()
    model[3].train()
    frozen = nn.Sequential(model[0], model[1]).requires_grad_(False)
    before, head = weights(frozen), weights(model[3])
    fit(model, *data, optimizer=optim.AdamW(model.parameters(), weight_decay=0.5), epochs=2)
    np.testing.assert_array_equal(weights(frozen), before)
    assert (weights(model[3]) != head).all()
    assert [module.training for module in model.modules()] == [False, False, False, False, True]
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("affine", [True, False])
def test_only_fit_holds_a_frozen_batch_norm(affine, mlp, data, fit):
    model, counts = mlp(norm := nn.BatchNorm1d(8, affine=affine)), []

    def thaw_and_freeze(history):
        counts.append(norm.num_batches_tracked.item())
        norm.requires_grad_(len(history.loss) == 1)

    norm.requires_grad_(False)
    fit(model, data[0][:64], data[1][:64], epochs=3, callbacks=thaw_and_freeze)
    assert counts == [0, 2, 2]
    x, theirs = schuss.randn(8, 8) + 5, torch.nn.BatchNorm1d(8, affine=affine).requires_grad_(False)
    for run in norm, schuss.compile(norm):
        theirs.load_state_dict({name: torch.tensor(each.numpy()) for name, each in norm.state_dict().items()})
        np.testing.assert_allclose(run(x).numpy(), theirs(torch.tensor(x.numpy())), atol=1e-5)
        np.testing.assert_allclose(norm.running_var.numpy(), theirs.running_var, rtol=1e-5)


@pytest.mark.parametrize(("rows", "batches"), [(65, 2), (33, 1)])
def test_batch_norm_gets_no_batch_of_one_row(rows, batches, mlp, data, fit):
    model = mlp(nn.BatchNorm1d(8))
    fit(model, data[0][:rows], data[1][:rows], epochs=1)
    assert model[1].num_batches_tracked.item() == batches
    with pytest.raises(ValueError, match="at least 2 rows"):
        fit(model, *data, batch_size=1)


@pytest.mark.parametrize("source", [False, True])
def test_averaged_weights_get_statistics_of_their_own(source, mlp, data, fit):
    model, (x, y) = mlp(nn.BatchNorm1d(8, momentum=0.01)), (each[:64] for each in data)
    given = ([(x[:32], y[:32]), (x[32:], y[32:])],) if source else (x, y)
    optimizer = optim.AdamW(model.parameters(), 0.1)
    history = fit(model, *given, optimizer=optimizer, average=0.999, validation=(x, y), epochs=3)
    hidden = model[0](schuss.tensor(x)).detach().numpy()
    np.testing.assert_allclose(model[1].running_mean.numpy(), hidden.mean(0), atol=1e-5)
    np.testing.assert_allclose(model[1].running_var.numpy(), hidden.var(0, ddof=1), rtol=0.1)
    final = F.cross_entropy(schuss.tensor(schuss.predict(model, x)), schuss.tensor(y))
    assert (history.val_loss[-1], model[1].num_batches_tracked.item()) == (pytest.approx(final.item()), 6)


@pytest.mark.parametrize(("size", "accumulate"), [(64, 1), (32, 2)])
def test_a_summing_loss_takes_pytorchs_steps(size, accumulate, data, fit):
    (x, y), model, theirs = data, nn.Linear(4, 3), torch.nn.Linear(4, 3)
    theirs.load_state_dict({name: torch.tensor(each.numpy()) for name, each in model.state_dict().items()})
    optimizer, total = torch.optim.SGD(theirs.parameters(), 0.01, weight_decay=1), 0
    for rows in slice(64), slice(64, None):
        optimizer.zero_grad()
        output = theirs(torch.tensor(x[rows]))
        (loss := torch.nn.functional.cross_entropy(output, torch.tensor(y[rows]), reduction="sum")).backward()
        optimizer.step()
        total += loss.item()
    options = {"loss": nn.CrossEntropyLoss(reduction="sum"), "batch_size": size, "accumulate": accumulate}
    ours = optim.SGD(model.parameters(), 0.01, weight_decay=1)
    history = fit(model, x, y, optimizer=ours, epochs=1, shuffle=False, **options)
    np.testing.assert_allclose(model.weight.detach().numpy(), theirs.weight.detach(), atol=1e-6)
    assert history.loss == pytest.approx([total / 100])


@pytest.mark.parametrize("make", [optim.LBFGS, partial(optim.SGD, lr="auto")])
def test_a_search_minimises_a_summing_loss_and_its_penalty(make, data, fit):
    x, model = data[0], nn.Linear(4, 1, bias=False)
    options = {"loss": nn.MSELoss(reduction="sum"), "batch_size": None, "epochs": 60}
    optimizer = make(model.parameters())
    optimizer.param_groups[0]["weight_decay"] = 20
    fit(model, x, x.sum(1), optimizer=optimizer, **options)
    ridge = np.linalg.solve(x.T @ x + 10 * np.eye(4), x.T @ x.sum(1))
    np.testing.assert_allclose(model.weight.detach().numpy()[0], ridge, atol=2e-3)


def test_weights_count_at_batch_size_one(mlp, data, fit, weights):
    x, y = data
    by_class, by_row = np.array([1, 5, 0.5]), np.random.default_rng(1).random(100)
    scale = by_class[y] * by_row / np.mean(by_class[y] * by_row)
    model, expected = mlp().double(), mlp().double()
    optimizer = optim.SGD(expected.parameters(), 0.01)
    for row in range(100):
        optimizer.zero_grad()
        output = expected(schuss.tensor(x[row : row + 1]))
        (F.cross_entropy(output, schuss.tensor(y[row : row + 1])) * scale[row]).backward()
        optimizer.step()
    options = {"class_weight": {1: 5, 2: 0.5}, "sample_weight": by_row, "shuffle": False}
    fit(model, x, y, optimizer=optim.SGD(model.parameters(), 0.01), epochs=1, batch_size=1, **options)
    np.testing.assert_allclose(weights(model), weights(expected), rtol=1e-9)


def test_balanced_weights_give_each_class_the_same_say(mlp, data, fit):
    model, (x, y) = mlp(), data
    rows = F.cross_entropy(
        schuss.tensor(schuss.predict(model, x)), schuss.tensor(y), reduction="none"
    ).numpy()
    history = fit(model, x, y, epochs=1, batch_size=None, class_weight="balanced")
    assert history.loss[0] == pytest.approx(np.mean([rows[y == label].mean() for label in range(3)]))


@pytest.mark.parametrize("given", [pd.Series({1: 9, 0: 2}), {np.True_: 9, np.False_: 2}])
def test_class_weights_go_by_their_labels(given, mlp, data, fit):
    model, x, y = mlp(), data[0], data[1] == 1
    logits, by_class = torch.tensor(schuss.predict(model, x)), torch.tensor([2.0, 9, 1])
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(y).long(), by_class)
    history = fit(model, x, y, epochs=1, batch_size=None, class_weight=given)
    assert history.loss[0] == pytest.approx(expected.item(), rel=1e-5)


def test_a_users_loss_must_give_rows_to_be_weighted(mlp, data, fit):
    ones = np.ones(100)
    with pytest.raises(ValueError, match="loss of each row"):
        fit(mlp(), *data, loss=lambda out, y: F.cross_entropy(out, y), sample_weight=ones)
    own = fit(mlp(), *data, loss=lambda out, y: F.cross_entropy(out, y, reduction="none"), sample_weight=ones)
    assert own.loss == pytest.approx(fit(mlp(), *data).loss)


def test_callbacks_can_stop_the_run_or_change_it(mlp, data, fit, weights):
    model, factor, seen = mlp(), 1.0, []

    def callback(history):
        nonlocal factor
        seen.append((weights(model[0]), model.training))
        if len(history.loss) == 1:
            model[0].requires_grad_(False)
        if len(history.loss) == 2:
            factor = 100.0
        model.eval()
        return len(history.loss) == 4

    history = fit(model, *data, loss=lambda out, y: F.cross_entropy(out, y) * factor, callbacks=callback)
    assert (len(history.loss), history.stop_reason) == (4, "callback")
    assert history.loss[1] < 2 < 50 < history.loss[2]
    assert all(np.array_equal(first, seen[0][0]) and training for first, training in seen)


def test_ctrl_c_stops_a_long_epoch_and_the_model_trains_on(mlp, data, fit, monkeypatch):
    model, run, shares = mlp(), epoch_runner.EpochRunner.run, []

    def interrupted(self, block):
        run(self, block)
        shares.append(block.batches.stop * self.fraction_per_batch)
        raise KeyboardInterrupt  # Python can notice one only between two runs

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(epoch_runner.EpochRunner, "run", interrupted)
        fit(model, *data)
    assert shares[-1] < 1
    assert np.isfinite(fit(model, *data).loss).all()


def test_progress_is_plain_lines_in_a_log_and_a_bar_in_a_terminal(mlp, data, fit, capsys, monkeypatch):
    fit(mlp(), *data)
    assert capsys.readouterr() == ("", "")
    history = fit(mlp(), *data, progress=True)
    output, log = capsys.readouterr()
    assert not output and "\x1b" not in log
    assert log.splitlines()[-1] == f"epoch 10/10  loss {history.loss[-1]:.4g}"
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    fit(mlp(), *data, progress=True, metrics={"[bold]": "accuracy"})
    assert all(part in terminal.getvalue() for part in ("\r", "epoch 10/10", "[bold]"))


def test_python_state_that_compiling_would_freeze_is_refused(mlp, data, fit):
    class Counting(optim.SGD):
        def step(self):
            state = self.state[self.parameters()[0]]
            state["step"] = state.get("step", 0) + 1
            super().step()

    with pytest.raises(RuntimeError, match="slot"):
        fit(model := mlp(), *data, optimizer=Counting(model.parameters()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patience": 3}, "patience needs rows to validate on"),
        ({"epochs": -1}, "epochs must be"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"validation": 1.5}, "between 0 and 1"),
        ({"validation": "half"}, "validation must be"),
        ({"validation": (np.ones((5, 7)), [0] * 5)}, "Linear"),
        ({"clip_norm": 0}, "clip_norm must be"),
        ({"tol": -1}, "tol must be"),
        ({"average": 2}, "decay must be"),
        ({"schedule": "cubic"}, "'cosine' or 'one_cycle'"),
        ({"schedule": lr_scheduler.StepLR(optim.SGD(nn.Linear(1, 1).parameters()), 1)}, "another optimiser"),
        ({"optimizer": optim.SGD(nn.Linear(1, 1).parameters())}, "another model"),
        ({"optimizer": optim.SGD}, "must be an instance"),
        ({"loss": nn.MSELoss}, "loss must be a function"),
        ({"metrics": ["f2"]}, "'accuracy'"),
        ({"metrics": {"mine": len}, "monitor": "mine"}, "mode='min' or mode='max'"),
        ({"monitor": "accuracy"}, "monitor must be"),
        ({"sample_weight": np.ones(7)}, "one weight per row"),
        ({"sample_weight": np.arange(100) - 1}, "negative at row 0"),
        ({"sample_weight": np.zeros(100)}, "weight of zero"),
        ({"metrics": {"loss": "accuracy"}}, "would hide the loss"),
        ({"class_weight": [1, 2]}, "has the label 2"),
        ({"class_weight": {"cat": 2}}, "labels are numbers"),
    ],
)
def test_bad_settings_are_refused_before_training(options, message, mlp, data, fit, weights):
    model = mlp()
    with pytest.raises((ValueError, TypeError), match=message):
        fit(model, *data, **options)
    np.testing.assert_array_equal(weights(model), weights(mlp()))


def test_a_summing_loss_is_a_mean_over_rows_whatever_the_batch(data, mlp, fit):
    x, y = data[0], np.eye(3, dtype=np.float32)[data[1]]
    expected = np.square(schuss.predict(mlp(), x) - y).sum(1).mean()
    for size in 7, 64:
        model = mlp()
        options = {"optimizer": optim.SGD(model.parameters(), 0), "batch_size": size, "validation": (x, y)}
        history = fit(model, x, y, loss=nn.MSELoss(reduction="sum"), epochs=1, **options)
        np.testing.assert_allclose(history.loss + history.val_loss, expected, rtol=1e-5)


def test_accuracy_skips_padding_and_never_guesses_the_class_axis():
    labels = schuss.tensor([[0, 2, -100, 1]])
    logits = F.one_hot(schuss.tensor([[0, 1, 0, 1]]), 3).float()
    assert accuracy(logits, labels) == accuracy(logits.mT, labels) == pytest.approx(2 / 3)
    with pytest.raises(ValueError, match="second or last"):
        accuracy(logits[:, :3], labels[:, :3])
