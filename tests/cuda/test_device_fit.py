"""`fit` on the GPU gives what it gives on the CPU."""

from functools import partial

import numpy as np
import pytest

import schuss
from schuss import nn, optim
from schuss.ir import arrays as devices
from schuss.nn import functional as F
from schuss.train.data import examples, loader
from schuss.train.step import epoch_runner

pytestmark = pytest.mark.usefixtures("gpu")

fit = partial(schuss.fit, loss=F.cross_entropy, epochs=3, seed=0, progress=False)

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((96, 4), dtype=np.float32)
Y = (X @ RANDOM.standard_normal((4, 3))).argmax(1)
BATCHES = [(X[start : start + 32], Y[start : start + 32]) for start in range(0, len(X), 32)]


def network(*middle):
    schuss.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8, bias=not middle), *middle, nn.Tanh(), nn.Linear(8, 3))


def weights(model):
    return np.concatenate([each.numpy(force=True).ravel() for each in model.state_dict().values()])


def agreeing(make=network, method=None, arrays=(X, Y), tolerance=2e-4, **options):
    """Trains on both devices, and returns the GPU's history and then the CPU's."""
    models, histories = [make(), make()], []
    for model, device in zip(models, ("cuda", "cpu"), strict=True):
        optimizer = method and method(model.parameters())
        histories.append(fit(model, *arrays, optimizer=optimizer, device=device, **options))
    np.testing.assert_allclose(*map(weights, models), atol=tolerance)
    for name, series in histories[1].scores().items():
        np.testing.assert_allclose(histories[0].scores()[name], series, atol=tolerance)
    return histories


@pytest.fixture
def small_gpu(monkeypatch):
    """No data fits, and a block holds two batches."""
    monkeypatch.setattr(examples, "_FRACTION_OF_GPU", 0)
    monkeypatch.setitem(loader._GROUP_BYTES, "cuda", 64 * 24)


def test_plain_training():
    agreeing()


def test_the_model_and_the_moments_move_and_stay():
    optimizer = optim.AdamW((model := network()).parameters())
    fit(model, X, Y, optimizer=optimizer, epochs=1)
    for device in ("cuda", None, "cpu"):
        fit(model, X, Y, optimizer=optimizer, epochs=1, device=device)
        moments = [each for state in optimizer.state.values() for each in state.values()]
        assert {each.device for each in (*model.parameters(), *moments)} == {device or "cuda"}
    optimizer = optim.AdamW((twin := network()).parameters())
    for _ in range(4):
        fit(twin, X, Y, optimizer=optimizer, epochs=1)
    np.testing.assert_allclose(weights(model), weights(twin), atol=1e-5)


def test_a_second_fit_traces_nothing(monkeypatch):
    optimizer = optim.AdamW((model := network()).parameters())
    first = fit(model, X, Y, optimizer=optimizer, device="cuda")
    monkeypatch.setattr(epoch_runner.Programs, "on_batch", lambda *_: pytest.fail("traced again"))
    assert fit(model, X, Y, optimizer=optimizer, device="cuda").loss[-1] < first.loss[-1]


def test_later_epochs_bring_no_weights_to_the_host(monkeypatch):
    from schuss.train.step import snapshot

    copied = []
    for module in examples, snapshot:
        monkeypatch.setattr(module, "to_host", lambda array: copied.append(array) or devices.to_host(array))
    fit(network(), X, Y, device="cuda", validation=(X, Y), patience=5)
    assert not any(map(devices.on_cuda, copied))


def test_batch_norm_dropout_and_a_short_last_batch():
    agreeing(lambda: network(nn.BatchNorm1d(8), nn.Dropout(0.2)), batch_size=40)


def test_the_full_batch():
    agreeing(batch_size=None)


def test_validation_metrics_patience_and_an_average():
    on_gpu, on_cpu = agreeing(validation=1 / 3, metrics="accuracy", patience=2, average=0.9)
    assert on_gpu.best_epoch == on_cpu.best_epoch


def test_weights_a_schedule_and_clipping():
    agreeing(class_weight="balanced", schedule="one_cycle", clip_norm=0.1)


def test_the_norm_of_the_gradient():
    on_gpu, on_cpu = agreeing(tol=0)
    np.testing.assert_allclose(on_gpu.grad_norm, on_cpu.grad_norm, rtol=1e-3)


def test_accumulation():
    agreeing(accumulate=2)


def test_lbfgs():
    agreeing(method=partial(optim.LBFGS, max_iter=2), epochs=2, tolerance=2e-3)


@pytest.mark.parametrize("batch_size", [32, None])
def test_an_automatic_rate(batch_size):
    agreeing(method=partial(optim.SGD, lr="auto"), batch_size=batch_size, tolerance=1e-2)


def test_data_that_is_there_already():
    expected = fit(network(), X, Y).loss
    x, y = schuss.tensor(X).cuda(), devices.to_cuda(Y)
    for device in ("cuda", "cpu"):
        assert fit(network(), x, y, device=device).loss == pytest.approx(expected, abs=1e-5)


def test_data_that_does_not_fit_is_streamed(small_gpu):
    assert not devices.on_cuda(examples.checked_examples(X, Y, X.dtype, device="cuda").inputs[0])
    agreeing(validation=(X, Y))


def test_a_long_order(monkeypatch):
    monkeypatch.setattr(loader, "_LONG_ORDER", 0)
    agreeing()


def test_a_source_of_batches():
    agreeing(arrays=[BATCHES], validation=BATCHES)


def test_a_mapped_file_of_half_floats(tmp_path):
    np.save(tmp_path / "x.npy", X.astype(np.float16))
    agreeing(arrays=(np.load(tmp_path / "x.npy", mmap_mode="r"), Y))


@pytest.mark.parametrize(
    ("dtype", "value"), [(np.float32, np.nan), (np.float64, np.nan), (np.float64, -1e300)]
)
def test_what_is_not_finite_is_refused_with_its_place(dtype, value):
    x = X.astype(dtype)
    x[70, 2] = value
    with pytest.raises(ValueError, match="row 70, column 2"):
        fit(network(), x, Y, device="cuda")


def test_a_label_out_of_range_leaves_the_weights():
    before = weights(model := network())
    with pytest.raises(IndexError, match="7"):
        fit(model, X, np.append(Y[:-1], 7), device="cuda", shuffle=False)
    np.testing.assert_array_equal(weights(model), before)


def test_divergence_puts_the_weights_back():
    before = weights(model := network())
    optimizer = optim.SGD(model.parameters(), 1e15)
    with pytest.raises(schuss.DivergenceError) as caught:
        fit(model, X, X[:, :3], loss=F.mse_loss, optimizer=optimizer, device="cuda")
    np.testing.assert_array_equal(weights(model), before)
    assert caught.value.suggested_lr < 10


@pytest.mark.parametrize("devices_in_turn", [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_checkpoint_moves_between_devices(devices_in_turn, tmp_path):
    options = {"validation": 1 / 3, "patience": 9, "average": 0.9}
    expected = fit(unbroken := network(), X, Y, epochs=4, **options)
    for epochs, device in zip((2, 4), devices_in_turn, strict=True):
        model = network()
        history = fit(model, X, Y, epochs=epochs, device=device, checkpoint=tmp_path / "run", **options)
    np.testing.assert_allclose(weights(model), weights(unbroken), atol=1e-4)
    assert history.val_loss == pytest.approx(expected.val_loss, abs=1e-4)


def test_bfloat16_trains():
    agreeing(precision="bfloat16", tolerance=2e-2)


def test_curvature_and_the_layer_report():
    models, options = [network().cuda(), network()], {"loss": F.cross_entropy}
    on_gpu, on_cpu = (schuss.curvature(model, X, Y, **options) for model in models)
    assert on_gpu == pytest.approx(on_cpu, rel=1e-2)
    on_gpu, on_cpu = (schuss.layer_report(model, X, Y, **options).layers[0] for model in models)
    assert on_gpu.gradient_norm == pytest.approx(on_cpu.gradient_norm, rel=1e-3)


def test_the_diagram_of_a_loss():
    model = network().cuda()
    loss = F.cross_entropy(model(schuss.tensor(X[:1]).cuda()), schuss.tensor(Y[:1]))
    assert "0.weight" in schuss.to_dot(loss, model)
