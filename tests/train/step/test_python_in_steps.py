"""Under `fit`, the Python code of a model does what it does in an eager loop."""

import contextlib
import itertools
import random
import types

import numpy as np
import pytest

import schuss
from schuss import nn, optim
from schuss.core.jit.guards import backstop
from schuss.nn import functional as F
from schuss.train.step import epoch_runner, traced

ROWS, BATCH = 22, 4  # with a short last batch
X = np.random.default_rng(0).standard_normal((ROWS, 3), np.float32)
Y = X[:, :1] * 2 + 1


class Net(nn.Module):
    """`before(self, x)` gives the input of a linear layer."""

    def __init__(self, before):
        super().__init__()
        schuss.manual_seed(0)
        self.before, self.linear, self.shift = before, nn.Linear(3, 1), nn.Parameter(schuss.zeros(3))

    def forward(self, x):
        return self.linear(self.before(self, x) - self.shift)


def by_fit(model, epochs=2, callback=None, optimizer=None, **options):
    optimizer = optimizer or optim.SGD(model.parameters(), 0.05)
    options = {"batch_size": BATCH, "shuffle": False, "progress": False, "callbacks": callback} | options
    return schuss.fit(model, X, Y, loss=F.mse_loss, optimizer=optimizer, epochs=epochs, **options)


def by_loop(model, epochs=2, callback=None):
    optimizer = optim.SGD(model.parameters(), 0.05)
    for _ in range(epochs):
        for start in range(0, ROWS, BATCH):
            x, y = (schuss.tensor(each[start : start + BATCH]) for each in (X, Y))
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
        if callback:
            callback(None)


def initialises_once():
    state = {"ready": False}

    def before(self, x):
        if not state["ready"]:
            self.shift.data.copy_(x.mean(0))
            state["ready"] = True
        return x

    return before


def caches_a_tensor():
    def before(self, x):
        if not hasattr(self, "scale"):
            self.scale = x.abs().amax(0).detach()
        return x / self.scale

    return before


def caches_by_batch_size():
    def before(self, x):
        if len(getattr(self, "ramp", ())) != len(x):
            self.ramp = x[:, :1].detach() * 0.1
        return x + self.ramp

    return before


def acts_late():
    def before(self, x):
        self.calls = getattr(self, "calls", 0) + self.training
        return x if self.calls < 9 else x * 0.5

    return before


def counts_round_and_round():
    def before(self, x):
        self.turn = (getattr(self, "turn", 0) + 1) % 3
        return x if self.turn else x * 0.5

    return before


def counts_by_get():
    counts = {}

    def before(self, x):
        counts["n"] = counts.get("n", 0) + 1
        return x if counts["n"] < 6 else x * 0.5

    return before


def counts_by_iterating():
    counts = [0]

    def before(self, x):
        for place, count in enumerate(counts):
            counts[place] = count + 1
        return x if counts[0] < 6 else x * 0.5

    return before


def grows_a_table():
    def before(self, x):
        if not hasattr(self, "table"):
            self.table = schuss.arange(1.0, 3)[:, None] / 2
        while len(self.table) < len(x):
            self.table = schuss.cat([self.table, self.table])
        return x * self.table[: len(x)]

    return before


def carries_a_tensor():
    def before(self, x):
        self.mean = getattr(self, "mean", 0) * 0.5 + x.mean(0).detach()
        return x - self.mean

    return before


def seldom_acts_at_random():
    np.random.seed(3)
    return lambda self, x: x * 0.5 if np.random.rand() < 0.2 else x


def draws_arrays():
    rng = np.random.default_rng(0)
    return lambda self, x: x + rng.random(x.shape, np.float32) * random.Random(0).random()


def advances_an_iterator():
    factors = itertools.cycle([0.5] * 5 + [0.25])
    return lambda self, x: x * next(factors)


def writes_to_a_fresh_array():
    return lambda self, x: x + schuss.from_numpy(np.zeros(3, np.float32)).add_(0.5)


def draws_in_pytorch():
    import torch

    torch.manual_seed(0)
    return lambda self, x: x * 0.5 if torch.rand(1) < 0.02 else x


@pytest.mark.parametrize(
    "make",
    [
        *(initialises_once, caches_a_tensor, caches_by_batch_size, acts_late, carries_a_tensor),
        *(
            seldom_acts_at_random,
            draws_arrays,
            advances_an_iterator,
            writes_to_a_fresh_array,
        ),
    ],
)
def test_fit_takes_the_steps_of_an_eager_loop(make, weights):
    by_loop(expected := Net(make()))
    by_fit(model := Net(make()))
    np.testing.assert_allclose(weights(model), weights(expected), atol=1e-5)


@pytest.mark.filterwarnings("ignore::schuss.SlowCompileWarning")
@pytest.mark.parametrize(
    "make", [counts_round_and_round, counts_by_get, counts_by_iterating, draws_in_pytorch]
)
def test_code_that_only_seems_steady_is_not_frozen(make, weights):
    by_loop(expected := Net(make()), 14)
    by_fit(model := Net(make()), 14)
    np.testing.assert_allclose(weights(model), weights(expected), atol=1e-5)


def test_a_step_may_read_its_schedule(weights):
    def run(train):
        model = Net(lambda self, x: x if schedule.last_epoch < 8 else x * 0.5)
        optimizer = optim.SGD(model.parameters(), 0.05)
        schedule = optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1, interval="step")
        train(model, optimizer, schedule)
        return weights(model)

    by_loop(expected := Net(acts_late()))
    actual = run(lambda model, optimizer, schedule: by_fit(model, optimizer=optimizer, schedule=schedule))
    np.testing.assert_allclose(actual, weights(expected), atol=1e-5)


@pytest.mark.parametrize("mishap", ["no epochs", "typo", "interrupt", "divergence", "compile"])
@pytest.mark.parametrize("make", [initialises_once, caches_a_tensor])
def test_a_first_call_that_comes_to_nothing_is_made_again(make, mishap, weights, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = Net(make())
    with (
        monkeypatch.context() as patch,
        contextlib.suppress(ArithmeticError, RuntimeError, KeyboardInterrupt),
    ):
        if mishap == "interrupt":
            patch.setattr(epoch_runner, "Program", interrupt)
        if mishap == "compile":
            schuss.compile(lambda x: model(x).sum().item())(X)
        if mishap == "typo":
            schuss.fit(model, X, Y, loss=lambda output, y: 1 / 0)
        by_fit(model, int(mishap != "no epochs"), optimizer=optim.SGD(model.parameters(), 1e12))
    by_fit(model)
    by_loop(expected := Net(make()))
    np.testing.assert_allclose(weights(model), weights(expected), atol=1e-5)


@pytest.mark.parametrize(
    "make", [initialises_once, lambda: lambda self, x: setattr(self, "kept", x * 2) or x]
)
def test_a_checkpoint_changes_no_result(make, weights, tmp_path):
    def run(**options):
        model = nn.Sequential(Net(make()), nn.BatchNorm1d(1), nn.Dropout(0.3))
        by_fit(model, seed=0, **options)
        return weights(model)

    np.testing.assert_allclose(run(checkpoint=tmp_path / "run"), run(), atol=1e-6)


def test_a_layer_that_overrides_train_is_told_when_its_mode_comes_back():
    class Caching(nn.Linear):
        def train(self, mode=True):
            self.doubled = None if mode else self.weight.detach() * 2
            return super().train(mode)

        def forward(self, x):
            return F.linear(x, self.weight * 2 if self.doubled is None else self.doubled)

    history = by_fit(model := Caching(3, 1).train(), validation=(X, Y))
    assert model.doubled is None
    assert history.val_loss[-1] == pytest.approx(F.mse_loss(model(X), schuss.tensor(Y)).item(), rel=1e-4)


@pytest.mark.parametrize("option", ["validation", "tol", "checkpoint"])
@pytest.mark.parametrize("make", [initialises_once, caches_a_tensor, grows_a_table])
def test_nothing_uses_up_the_first_call(make, option, weights, tmp_path):
    value = {"validation": (X * 3, Y), "tol": 0, "checkpoint": tmp_path / "run"}[option]
    by_loop(expected := Net(make()))
    by_fit(model := Net(make()), **{option: value})
    np.testing.assert_allclose(weights(model), weights(expected), atol=1e-5)


def test_trials_and_resuming_do_not_undo_or_repeat_the_first_call(weights, tmp_path):
    (model := Net(initialises_once())).shift.requires_grad_(False)
    by_fit(model, optimizer=optim.SGD(model.parameters(), "auto"))
    np.testing.assert_allclose(model.shift.numpy(), X[:BATCH].mean(0), atol=1e-6)

    by_fit(unbroken := Net(initialises_once()), 3)
    for epochs in (1, 3):
        by_fit(resumed := Net(initialises_once()), epochs, checkpoint=tmp_path / "run")
    np.testing.assert_allclose(weights(resumed), weights(unbroken), atol=1e-6)


def test_steady_code_runs_without_python_and_keeps_its_latest_tensors(monkeypatch):
    def keeps(self, x):
        self.mean = (x * 1).mean(0)  # no method of that name is an attribute of the model
        terms.clear()
        terms.append(x * 2)
        return x

    terms = []
    traces, record = [], traced._recorded
    monkeypatch.setattr(traced, "_recorded", lambda body: traces.append(1) or record(body))
    monkeypatch.setattr(backstop, "_FIRST_SHARE", 1e-9)
    by_fit(model := Net(keeps), 20)
    assert len(traces) <= 5 and terms[0].tolist() == (X[-2:] * 2).tolist()
    assert model.mean.tolist() == X[-2:].mean(0).tolist()


def test_a_step_of_only_schusss_own_code_is_traced_once_whatever_the_options(monkeypatch):
    traces, record = [], traced._recorded
    monkeypatch.setattr(traced, "_recorded", lambda body: traces.append(1) or record(body))
    monkeypatch.setattr(backstop, "_FIRST_SHARE", 1e-9)
    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Dropout(0.1), nn.Linear(4, 1))
    options = {"average": 0.9, "clip_norm": 1, "schedule": "cosine", "validation": (X, Y), "batch_size": 2}
    by_fit(model, 5, lambda history: None, optim.AdamW(model.parameters()), **options)
    assert len(traces) == 1


@pytest.fixture
def unseen_change(monkeypatch):
    """No guard covers the methods of tensors."""
    methods = itertools.cycle([schuss.sin, schuss.tanh])
    return lambda *_: monkeypatch.setattr(schuss.Tensor, "tanh", next(methods)) or 0


def test_each_call_and_each_epoch_after_a_callback_is_traced_anew(weights, unseen_change):
    def call_by_call(model, epochs, change):
        optimizer = optim.SGD(model.parameters(), 0.05)
        for _ in range(epochs):
            change(by_fit(model, 1, optimizer=optimizer))

    by_loop(expected := Net(lambda self, x: x.tanh()), 4, unseen_change)
    for train in (call_by_call, by_fit):
        train(model := Net(lambda self, x: x.tanh()), 4, unseen_change)
        np.testing.assert_allclose(weights(model), weights(expected), atol=1e-5)


def test_the_next_fit_trains_edited_code(weights):
    def run(train):
        model = Net(before := lambda self, x: x)
        train(model)
        before.__code__ = (lambda self, x: x.tanh()).__code__
        train(model)
        return weights(model)

    optimizers = {}
    kept = lambda model: optimizers.setdefault(model, optim.SGD(model.parameters(), 0.05))  # noqa: E731
    np.testing.assert_allclose(
        run(lambda model: by_fit(model, optimizer=kept(model))), run(by_loop), atol=1e-5
    )


def test_the_backstop_finds_a_change_within_a_run(monkeypatch, unseen_change):
    monkeypatch.setattr(backstop.Backstop, "is_due", lambda self: True)
    with pytest.warns(schuss.StaleTraceWarning) as caught:
        by_fit(Net(lambda self, x: x.tanh()), 2, metrics={"meddling": unseen_change})
    assert any("The training step now computes something else" in str(each.message) for each in caught)


def test_code_that_never_settles_is_warned_about_or_refused(monkeypatch):
    monkeypatch.setattr(traced, "_PATIENCE", 5)
    monkeypatch.setattr(traced, "_MOST_PROGRAMS", 2)
    with pytest.warns(schuss.SlowCompileWarning, match=r"every step, because it changes `.*calls`"):
        by_fit(Net(acts_late()), 1, batch_size=2)
    turn = types.SimpleNamespace(count=itertools.count())
    with pytest.raises(schuss.TraceError, match="needs another program nearly every time"):
        by_fit(Net(lambda self, x: x.roll(next(turn.count), 0)))
    with pytest.raises(schuss.TraceError, match="generator without a seed"):
        by_fit(Net(lambda self, x: x + schuss.rand(3, generator=schuss.Generator())))
