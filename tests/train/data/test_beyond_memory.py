"""Mapped files, sources of batches, and accumulated gradients."""

import threading
import tracemalloc

import numpy as np
import pytest

import schuss
from schuss import nn, optim
from schuss.nn import functional as F
from schuss.train import CheckpointMismatchError
from schuss.train.data import sampler
from schuss.train.data.loader import _GROUP_BYTES

LAYOUTS = {
    "as it is": lambda x: x,
    "half": lambda x: x.astype(np.float16),
    "big-endian": lambda x: x.astype(">f4"),
    "by columns": np.asfortranarray,
}


@pytest.fixture
def mapped(tmp_path):
    def make(array):
        np.save(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.npy", array)
        return np.load(path, mmap_mode="r")

    return make


class Batches:
    """Has no length, and fills the same buffers each time."""

    def __init__(self, x, y, size=32):
        self.x, self.y, self.size, self.passes = x, y, size, 0

    def __iter__(self):
        self.passes += 1
        buffers = self.x[: self.size].copy(), self.y[: self.size].copy()
        for start in range(0, len(self.x), self.size):
            rows = min(self.size, len(self.x) - start)
            for buffer, array in zip(buffers, (self.x, self.y), strict=True):
                buffer[:rows] = array[start : start + rows]
            yield tuple(buffer[:rows] for buffer in buffers)


# Mapped files


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mapped_file_trains_to_the_same_bits(layout, mapped, mlp, data, fit, weights, monkeypatch):
    monkeypatch.setitem(_GROUP_BYTES, "cpu", 64 * 24)
    x, y = LAYOUTS[layout](data[0]), data[1]
    models, options = [mlp(), mlp()], {"validation": 0.32, "metrics": "accuracy", "seed": 0, "epochs": 2}
    assert fit(models[0], mapped(x), mapped(y.astype(">i8")), **options) == fit(models[1], x, y, **options)
    np.testing.assert_array_equal(*map(weights, models))
    np.testing.assert_array_equal(schuss.predict(models[0], mapped(x)), schuss.predict(models[0], x))


@pytest.mark.parametrize("layout", ["as it is", "half", "some columns"])
def test_nothing_copies_a_mapped_file(layout, mapped, fit, tmp_path, monkeypatch):
    monkeypatch.setitem(_GROUP_BYTES, "cpu", 1 << 18)
    x, y = (
        mapped(LAYOUTS.get(layout, np.asarray)(np.ones((1 << 14, 513), np.float32))),
        np.zeros(1 << 14, int),
    )
    x = x[:, 1:] if layout == "some columns" else x
    model = nn.Linear(x.shape[1], 2)

    def run(rows, name):
        fit(model, x[:rows], y[:rows], epochs=1, validation=1 / 32, checkpoint=tmp_path / name)
        schuss.predict(model, x[:rows])

    run(1024, "compiled")
    tracemalloc.start()
    run(None, "measured")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2


def test_a_checkpoint_knows_its_data_in_any_layout(mapped, mlp, data, fit, tmp_path):
    x, y = data
    first = fit(mlp(), x, y, epochs=1, checkpoint=tmp_path / "run")
    again = fit(mlp(), mapped(np.asfortranarray(x.astype(">f4"))), y, epochs=1, checkpoint=tmp_path / "run")
    assert again.loss == first.loss


def test_a_frugal_order_is_a_new_permutation_each_time_and_resumes(monkeypatch):
    monkeypatch.setattr(sampler, "_MANY_ROWS", 0)
    rows = np.arange(500)
    one, other = sampler.Sampler(rows, 0, frugal=True), sampler.Sampler(rows, 1, frugal=True)
    first = one.next().copy()
    other.resume(one.state())
    assert (one.next() == other.next()).all() and (one.next() != first).any()
    assert sorted(one.next()) == rows.tolist() == list(range(500))


# Sources of batches


@pytest.mark.parametrize(
    "options",
    [
        lambda model: {"schedule": "cosine"},
        lambda model: {"optimizer": optim.LBFGS(model.parameters(), max_iter=2), "tol": 0},
        lambda model: {"optimizer": optim.SGD(model.parameters(), 0.1), "accumulate": 3},
    ],
)
def test_a_source_trains_as_its_rows_do(options, mlp, data, fit, weights):
    models, common = [mlp(), mlp()], {"epochs": 2, "metrics": "accuracy"}
    got = fit(models[0], Batches(*data), validation=Batches(*data), **common, **options(models[0]))
    expected = fit(models[1], *data, validation=data, shuffle=False, **common, **options(models[1]))
    np.testing.assert_allclose(*map(weights, models), atol=1e-4)
    assert got.val_loss == pytest.approx(expected.val_loss, abs=1e-4)
    assert got.grad_norm == pytest.approx(expected.grad_norm, abs=1e-4)
    assert got.metrics == expected.metrics


def test_a_dataloader_trains_as_in_pytorch(mlp, data, fit):
    import torch

    model, twin = mlp(), torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))
    twin.load_state_dict({name: torch.tensor(each.numpy()) for name, each in model.state_dict().items()})
    rows, chance = torch.utils.data.TensorDataset(*map(torch.from_numpy, data)), torch.Generator()
    loader = torch.utils.data.DataLoader(rows, 32, shuffle=True, generator=chance.manual_seed(0))
    fit(model, loader, optimizer=optim.SGD(model.parameters(), 0.1), epochs=2)
    chance.manual_seed(0)
    for xb, yb in (*loader, *loader):
        twin.zero_grad()
        torch.nn.functional.cross_entropy(twin(xb), yb).backward()
        for weight in twin.parameters():
            weight.data -= 0.1 * weight.grad
    in_order, expected = torch.utils.data.DataLoader(rows, 32), twin(rows.tensors[0]).detach()
    for source in in_order, list(in_order):
        np.testing.assert_allclose(schuss.predict(model, source), expected, atol=1e-5)


def test_each_epoch_is_one_pass_and_another_thread_makes_it(mlp, data, fit):
    class Watched(Batches):
        def __iter__(self):
            for batch in super().__iter__():
                makers.append(threading.current_thread())
                yield batch

    makers, threads = [], threading.active_count()
    fit(mlp(), source := Watched(*data), epochs=3)
    assert (source.passes, len(makers), threading.active_count()) == (3, 12, threads)
    assert threading.current_thread() not in makers[1:]


def test_a_source_gets_an_automatic_rate_and_a_checkpoint(mlp, data, fit, tmp_path):
    def run(source):
        model = mlp()
        return fit(
            model, source, optimizer=optim.SGD(model.parameters(), "auto"), checkpoint=tmp_path / "run"
        )

    history = run(Batches(*data))
    assert history.loss[-1] < history.loss[0] / 2
    assert run(Batches(*data)).loss == history.loss
    with pytest.raises(CheckpointMismatchError, match="training data"):
        run([data])


def test_a_last_row_joins_the_batch_before_for_batch_norm(mlp, data, fit):
    x, y = data[0][:33], data[1][:33]
    assert fit(mlp(nn.BatchNorm1d(8)), Batches(x, y), epochs=1).loss == pytest.approx(
        fit(mlp(nn.BatchNorm1d(8)), x, y, epochs=1).loss
    )


def test_batches_may_hold_several_inputs_and_differ_in_shape(fit):
    class Pooled(nn.Linear):
        def forward(self, sequence, scale):
            return super().forward(sequence.mean(1) * scale)

    model, random = Pooled(2, 3), np.random.default_rng(0)
    inputs = [(random.random((4, length, 2)), random.random((4, 1))) for length in (3, 5)]
    y, still = np.arange(4) % 3, optim.SGD(model.parameters(), 0)
    outputs = np.concatenate([schuss.predict(model, x) for x in inputs])
    expected = F.cross_entropy(schuss.tensor(outputs), schuss.tensor(np.tile(y, 2))).item()
    for batches in [(x, y) for x in inputs], [(*x, y) for x in inputs]:
        assert fit(model, batches, optimizer=still, epochs=1).loss == pytest.approx([expected])
        np.testing.assert_array_equal(schuss.predict(model, batches), outputs)
    np.testing.assert_array_equal(schuss.predict(model, iter(inputs)), outputs)


def test_what_goes_wrong_in_a_source_is_raised_with_its_place(mlp, data, fit):
    class Breaking(Batches):
        def __iter__(self):
            yield from super().__iter__()
            raise OSError("The disk is gone.")

    x, y = data
    with pytest.raises(OSError, match="disk is gone"):
        fit(mlp(), Breaking(x, y))
    x[70, 2] = np.nan
    with pytest.raises(ValueError, match="batch 2's x has NaN at row 6, column 2"):
        fit(mlp(), Batches(x, y))


def test_what_a_source_cannot_do_is_refused(mlp, data, fit):
    once = iter(Batches(*data))
    refused = {
        "one epoch would use up": ([iter(Batches(*data))], {}),
        "only once": ([type("Once", (), {"__iter__": lambda self: once})()], {}),
        "needs the targets": ([data[0]], {}),
        "item 0 is of type ndarray": ([[data[0]]], {}),
        "leave out y": ([Batches(*data), data[1]], {}),
        "leave out batch_size": ([[data]], {"batch_size": 32}),
        "second source": ([[data]], {"validation": 0.1}),
        "weigh in the loss": ([[data]], {"class_weight": "balanced"}),
    }
    for words, (arguments, options) in refused.items():
        with pytest.raises((TypeError, ValueError), match=words):
            fit(mlp(), *arguments, **options)


# Accumulation


@pytest.mark.parametrize(
    ("accumulate", "batch_size", "rate", "options"),
    [
        (3, 96, 0.1, {"schedule": "one_cycle", "clip_norm": 0.2, "average": 0.5}),
        (2, 64, "auto", {}),
        ("epoch", None, "auto", {"shuffle": False}),
    ],
)
def test_accumulated_batches_train_as_one(accumulate, batch_size, rate, options, mlp, data, fit, weights):
    models, losses = [mlp(), mlp()], []
    for model, batching in zip(models, [{"accumulate": accumulate}, {"batch_size": batch_size}], strict=True):
        optimizer = optim.SGD(model.parameters(), rate)
        losses.append(fit(model, *data, optimizer=optimizer, epochs=4, seed=0, **batching, **options).loss)
    np.testing.assert_allclose(*losses, atol=1e-4)
    np.testing.assert_allclose(*map(weights, models), atol=1e-3)


def test_gradients_of_a_failed_run_do_not_reach_the_next(mlp, data, fit, weights):
    (x, y), models = data, [mlp(), mlp()]
    options = [{"optimizer": optim.SGD(each.parameters(), 0.1), "accumulate": 4} for each in models]
    with pytest.raises(IndexError):
        fit(models[0], x, np.append(y[:-1], 7), shuffle=False, **options[0])
    for model, own in zip(models, options, strict=True):
        fit(model, x, y, seed=0, epochs=1, **own)
    np.testing.assert_array_equal(*map(weights, models))


def test_wrong_settings_are_refused(mlp, data, fit):
    model = mlp()
    lbfgs = {"optimizer": optim.LBFGS(model.parameters())}
    wrong = [{"accumulate": value} for value in (0, 1.5, "all")] + [{"precision": "half"}, {"device": 1}]
    for options in *wrong, {"accumulate": 2, **lbfgs}, {"precision": "bfloat16", **lbfgs}:
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            fit(model, *data, **options)
    with pytest.raises(ValueError, match="float32 weights"):
        fit(model.double(), *data, precision="bfloat16")
