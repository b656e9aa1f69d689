"""`fit`, `predict`, `summary` and `export_onnx` on PyTorch's objects, against loops in PyTorch."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

import schuss
from schuss.pytorch.interception import UnsupportedOperationError

X, Y = torch.randn(12, 4, generator=torch.Generator().manual_seed(0)), torch.arange(12) % 3
QUIET = {"shuffle": False, "progress": False, "batch_size": 4}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3))


class Custom(nn.Module):
    def __init__(self, forward):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.function, self.scale = nn.Linear(4, 3), forward, 1.0
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x, **more):
        return self.function(self, x, **more)


def train(model, optimizer, loss=F.cross_entropy, epochs=2, by_step=None, by_epoch=None):
    for _ in range(epochs):
        for x, y in zip(X.split(4), Y.split(4), strict=True):
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()
            if by_step:
                by_step.step()
        if by_epoch:
            by_epoch.step()


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)


def grouped(kind, model, **options):
    groups = [
        {"params": model[:2].parameters(), "lr": 0.02, "weight_decay": 0.1},
        {"params": model[3].parameters()},
    ]
    return kind(groups, lr=0.01, **options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (torch.optim.Adam, {"betas": (0.8, 0.9), "amsgrad": True}),
        (torch.optim.AdamW, {"fused": True}),
        (torch.optim.RMSprop, {"centered": True, "momentum": 0.5}),
        (torch.optim.Adagrad, {"initial_accumulator_value": 0.5}),
    ],
)
def test_an_optimiser_goes_on_from_pytorch_and_back(kind, options):
    ours, theirs = network(), network()
    optimizer = grouped(kind, ours, **options)
    train(ours, optimizer, epochs=1)
    schuss.fit(ours, X, Y, loss=nn.CrossEntropyLoss(), optimizer=optimizer, epochs=1, **QUIET)
    train(ours, optimizer, epochs=1)
    train(theirs, grouped(kind, theirs, **options), epochs=3)
    assert_close(ours.state_dict(), theirs.state_dict())


def warm_up(optimizer):
    from transformers import get_linear_schedule_with_warmup

    return get_linear_schedule_with_warmup(optimizer, 2, 8)


@pytest.mark.parametrize(
    ("make", "interval"),
    [
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5), "by_epoch"),
        (lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [0.1, 0.2], total_steps=6), "by_step"),
        (warm_up, "by_step"),
    ],
)
def test_a_schedule_drives_each_group_and_is_left_where_the_run_ended(make, interval):
    ours, theirs = network(), network()
    optimizers = [grouped(torch.optim.SGD, each, momentum=0.9) for each in (ours, theirs)]
    schedules = list(map(make, optimizers))
    for _ in range(2):
        schuss.fit(
            ours,
            X,
            Y,
            loss=F.cross_entropy,
            optimizer=optimizers[0],
            schedule=schedules[0],
            epochs=1,
            **QUIET,
        )
    train(theirs, optimizers[1], **{interval: schedules[1]})
    assert_close(ours.state_dict(), theirs.state_dict())
    assert schedules[0].last_epoch == schedules[1].last_epoch
    assert_close(*([group["lr"] for group in each.param_groups] for each in optimizers))


def test_a_large_matrix_is_trained_where_it_lies(monkeypatch):
    monkeypatch.setattr("schuss.pytorch.training._LEAST_SHARED", 16)
    ours, theirs = network(), network()
    schuss.fit(
        ours, X, Y, loss=F.cross_entropy, optimizer=torch.optim.Adam(ours.parameters()), epochs=2, **QUIET
    )
    train(theirs, torch.optim.Adam(theirs.parameters()))
    assert_close(ours.state_dict(), theirs.state_dict())


def test_a_single_layer_reaches_least_squares_with_lbfgs():
    model, y = nn.Linear(4, 3, bias=False), X[:, 1:].sin()
    optimizer = torch.optim.LBFGS(model.parameters())
    schuss.fit(model, X, y, loss=nn.MSELoss(), optimizer=optimizer, batch_size=None, progress=False)
    torch.testing.assert_close(model.weight.T, torch.linalg.lstsq(X, y).solution, rtol=0, atol=2e-3)


def test_an_automatic_rate_and_the_best_average_reach_the_users_objects():
    model, other = network(), (Y + 1) % 3
    optimizer = torch.optim.AdamW([{"params": model.parameters(), "lr": "auto"}])
    options = {"validation": (X, other), "patience": 2, "average": 0.5}
    history = schuss.fit(model, X, Y, loss=F.cross_entropy, optimizer=optimizer, **options, **QUIET)
    assert F.cross_entropy(model.eval()(X), other).item() == pytest.approx(min(history.val_loss), rel=1e-4)
    assert optimizer.param_groups[0]["lr"] > 0


def test_batches_with_labels_serve_a_model_that_computes_its_loss():
    ours, theirs = Custom(lambda self, x, labels: F.cross_entropy(self.linear(x), labels)), Custom(None)
    loader = torch.utils.data.DataLoader([{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)], 4)
    optimizer = torch.optim.SGD(ours.parameters(), 0.1)
    schuss.fit(ours, loader, loss=lambda output, y: output, optimizer=optimizer, epochs=2, progress=False)
    train(theirs.linear, torch.optim.SGD(theirs.parameters(), 0.1))
    assert_close(ours.state_dict(), theirs.state_dict())


def test_a_plateau_lowers_pytorchs_rate():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5, factor=0.5)
    schuss.fit(model, X, Y, loss=F.cross_entropy, optimizer=optimizer, schedule=plateau, epochs=3, **QUIET)
    assert (optimizer.param_groups[0]["lr"], plateau.last_epoch) == (2.5e-7, 3)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        context.save_for_backward(x)
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -context.factor * gradient * context.saved_tensors[0], None


def without_gradient(self, x):
    with torch.no_grad():
        shift = self.linear(x).mean(0)
    return self.linear(x) * shift + self.linear.bias.data


def running_mean(self, x):
    self.mean = 0.5 * self.mean + self.linear(x).mean(0).detach()
    return self.linear(x) - self.mean


def carried(self, x):
    output = self.linear(x) + getattr(self, "state", 0)
    self.state = output.detach()
    return output


def counting(self, x):
    self.scale += 0.25
    return self.linear(x) * self.scale


def written_rows(self, x):
    output = torch.zeros(len(x), 3)
    for column in range(int(torch.arange(4).max())):
        output[:, column] = self.linear(x)[:, column].sin()
    output.t().contiguous().zero_()
    return output.masked_fill_(torch.tensor([False, True, False]), 0.5)


def slope(self, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(self.linear(x).tanh().sum(), x, create_graph=True)[0][:, :3] + self.linear.bias


def drawing(self, x):
    return self.linear(x) * np.random.rand()


def own_generator(self, x):
    return self.linear(x) * vars(self).setdefault("generator", np.random.default_rng(0)).random()


FORWARDS = [without_gradient, running_mean, carried, counting, written_rows, slope, drawing, own_generator]


@pytest.mark.parametrize("forward", [*FORWARDS, lambda self, x: Reversed.apply(self.linear(x), 0.5)])
def test_python_within_forward_does_what_it_does_in_pytorch(forward):
    ours, theirs = Custom(forward), Custom(forward)
    np.random.seed(0)
    schuss.fit(
        ours, X, Y, loss=F.cross_entropy, optimizer=torch.optim.SGD(ours.parameters(), 0.1), epochs=2, **QUIET
    )
    np.random.seed(0)
    train(theirs, torch.optim.SGD(theirs.parameters(), 0.1))
    assert_close(ours.state_dict(), theirs.state_dict())


def test_a_loss_may_read_the_models_weights_and_tensors_of_its_own():
    ours, theirs, weights = network(), network(), torch.tensor([1.0, 2.0, 0.5])

    def penalised(model):
        return lambda output, y: (
            F.cross_entropy(output, y, weights) + sum(w.square().sum() for w in model.parameters())
        )

    schuss.fit(
        ours, X, Y, loss=penalised(ours), optimizer=torch.optim.SGD(ours.parameters(), 0.1), epochs=2, **QUIET
    )
    train(theirs, torch.optim.SGD(theirs.parameters(), 0.1), penalised(theirs))
    assert_close(ours.state_dict(), theirs.state_dict())


def test_class_weights_are_scaled_in_each_batch():
    ours, theirs, loss = network(), network(), nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]))
    schuss.fit(ours, X, Y, loss=loss, optimizer=torch.optim.SGD(ours.parameters(), 0.1), epochs=2, **QUIET)
    train(theirs, torch.optim.SGD(theirs.parameters(), 0.1), loss)
    assert_close(ours.state_dict(), theirs.state_dict())


def test_callbacks_work_on_the_users_objects_and_an_interruption_keeps_the_result():
    ours, theirs = network(), network()
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (ours, theirs)]
    for model in ours, theirs:
        model[3].register_buffer("factor", torch.tensor(1.0))
        model[3].register_forward_hook(lambda layer, args, output: output * layer.factor)

    def change(model, optimizer):
        model[0].requires_grad_(False)
        model[3].weight.data.mul_(0.5)
        model[3].factor = torch.tensor(2.0)
        optimizer.param_groups[0]["lr"] /= 2

    def callback(history):
        if len(history.loss) == 2:
            raise RuntimeError("stop")
        change(ours, optimizers[0])

    with pytest.raises(RuntimeError, match="stop"):
        schuss.fit(ours, X, Y, loss=F.cross_entropy, optimizer=optimizers[0], callbacks=callback, **QUIET)
    train(theirs, optimizers[1], epochs=1)
    change(theirs, optimizers[1])
    train(theirs, optimizers[1], epochs=1)
    assert_close(ours.state_dict(), theirs.state_dict())


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path):
    def run(epochs, checkpoint):
        model = nn.Sequential(network(), nn.Dropout(0.2))
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        schedule = lr_scheduler.ExponentialLR(optimizer, 0.5)
        options = {"optimizer": optimizer, "schedule": schedule, "seed": 1, "checkpoint": checkpoint}
        schuss.fit(model, X, Y, loss=F.cross_entropy, epochs=epochs, **options, **QUIET)
        return model.state_dict(), optimizer.param_groups[0]["lr"], schedule.last_epoch

    run(1, tmp_path / "run")
    torch.testing.assert_close(run(3, tmp_path / "run"), run(3, None), rtol=0, atol=0)


def test_predict_follows_changes_to_weights_and_settings():
    model = Custom(lambda self, x: self.linear(x) * self.scale)
    for change in (
        lambda: None,
        lambda: model.linear.weight.data.add_(1),
        lambda: setattr(model, "scale", 2.0),
        model.double,
    ):
        change()
        expected = model(X.to(model.linear.weight.dtype)).detach().numpy()
        for _ in range(2):
            np.testing.assert_allclose(schuss.predict(model, X), expected, rtol=1e-5, atol=1e-6)
    assert model.training
    schuss.predict(kept := network(), X)
    assert_close(pickle.loads(pickle.dumps(copy.deepcopy(kept))).state_dict(), kept.state_dict())


def test_keyword_inputs_in_batches_of_changing_length():
    def pooled(self, x, mask):
        return {"logits": (self.linear(x) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)}

    ours, theirs = Custom(pooled), Custom(pooled)
    batches = [({"x": torch.randn(4, n, 4), "mask": torch.rand(4, n)}, Y[:4]) for n in (3, 7, 5, 9, 4, 11)]
    loss = lambda output, y: F.cross_entropy(output["logits"], y)  # noqa: E731
    optimizer = torch.optim.SGD(ours.parameters(), 0.1)
    history = schuss.fit(
        ours, batches, loss=loss, optimizer=optimizer, validation=batches[0], epochs=1, progress=False
    )
    optimizer = torch.optim.SGD(theirs.parameters(), 0.1)
    for x, y in batches:
        optimizer.zero_grad()
        loss(theirs(**x), y).backward()
        optimizer.step()
    assert_close(ours.state_dict(), theirs.state_dict())
    assert history.val_loss[0] == pytest.approx(loss(theirs(**batches[0][0]), Y[:4]).item(), rel=1e-4)
    expected = torch.cat([theirs(**x)["logits"] for x, _ in batches]).detach()
    np.testing.assert_allclose(schuss.predict(ours, batches)["logits"], expected, rtol=1e-4, atol=1e-5)
    with pytest.raises(ValueError, match="keywords"):
        schuss.fit(ours, batches, loss=loss, validation=({"x": X[:, None]}, Y))


@pytest.mark.parametrize("plain", [False, True])
def test_one_trace_serves_many_lengths_unless_the_code_needs_plain_integers(plain):
    def forward(self, x):
        rows, length, _ = x.shape
        scale = {length: 2.0}[length] if plain else length**-0.5
        return self.linear(x.reshape(rows * length, -1)).view(rows, length, 3)[:, : length - 1].sum(1) * scale

    model = Custom(forward)
    compiled = schuss.compile(schuss.from_torch(model))
    for length in range(9, 17):
        x = torch.randn(2, length, 4)
        np.testing.assert_allclose(
            compiled(x.numpy()).detach().numpy(), model(x).detach(), rtol=1e-4, atol=1e-5
        )
    assert (compiled.traces < 8) != plain


def test_summary_and_onnx(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    from architectures_of_transformers import build

    assert [(row.layer.split("(")[0], row.output_shapes) for row in schuss.summary(network(), X).rows][
        ::3
    ] == [
        ("Linear", ((12, 5),)),
        ("Linear", ((12, 3),)),
    ]
    model, batch = build("GPT2LMHeadModel")
    schuss.export_onnx(model, batch, tmp_path / "model.onnx")
    fewer = {name: x[:2] for name, x in batch.items()}
    (logits,) = runtime.InferenceSession(tmp_path / "model.onnx").run(
        None, {name: x.numpy() for name, x in fewer.items()}
    )
    np.testing.assert_allclose(logits, model.eval()(**fewer).logits.detach(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("forward", "error", "words"),
    [
        (lambda self, x: x if x.sum() > 0 else -x, schuss.TraceError, "x if x.sum"),
        (
            lambda self, x: torch.special.airy_ai(x),
            UnsupportedOperationError,
            r"(?s)special_airy_ai.*test_training.py",
        ),
        (
            lambda self, x: x * torch.ones(4).numpy().sum() * self.stray,
            UnsupportedOperationError,
            "not among",
        ),
    ],
)
def test_what_cannot_be_done_names_the_users_line(forward, error, words):
    model = Custom(forward)
    model.stray = torch.ones(4, requires_grad=True)
    with pytest.raises(error, match=words):
        schuss.fit(model, X, Y, loss=F.cross_entropy, **QUIET)


def test_schuss_alone_never_imports_pytorch():
    code = "import sys; from schuss import fit, load, predict, summary; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
