"""`fit` and `predict` on rows and batches of unequal length, against plain eager loops."""

import copy

import numpy as np
import pytest

import schuss
from schuss import nn, optim
from schuss.compiler.cpu.runtime import loader
from schuss.nn import functional as F


class Pooled(nn.Module):
    """Any padding would change its mean."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 4), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.table(x).mean(1))


class Masked(Pooled):
    def forward(self, x, lengths):
        own = schuss.arange(x.shape[1]) < lengths[:, None]
        return self.head((self.table(x) * own[..., None]).sum(1) / lengths[:, None])


class Tagger(Pooled):
    def forward(self, x):
        steps = self.table(x)
        self.last_steps = steps.detach()
        return self.head(steps + steps.flip(1)).mT


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    return [rng.integers(9, size=n) for n in rng.integers(2, 12, 50)], rng.integers(3, size=50)


@pytest.fixture
def programs(monkeypatch):
    loaded, load = set(), loader.load
    monkeypatch.setattr(loader, "load", lambda unit, *rest: loaded.add(unit.structure) or load(unit, *rest))
    return loaded


def fitted(model, *data, **options):
    optimizer = optim.SGD(model.parameters(), 0.5)
    return schuss.fit(model, *data, loss=F.cross_entropy, optimizer=optimizer, progress=False, **options)


def descended(model, losses):
    optimizer = optim.SGD(model.parameters(), 0.5)
    for loss in losses:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def assert_same_weights(model, other):
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-5)


def alone(model, row):
    return Pooled.forward(model, schuss.tensor(row)[None])


@pytest.mark.parametrize(
    ("kind", "options"), [(Pooled, {"accumulate": "epoch"}), (Masked, {"batch_size": 50})]
)
def test_each_row_counts_as_it_would_alone(kind, options, rows):
    (x, y), model = rows, kind()
    twin = copy.deepcopy(model)

    def loss():
        return F.cross_entropy(schuss.cat([alone(twin, row) for row in x]), schuss.tensor(y))

    history = fitted(
        model, x, y, epochs=2, validation=(x, y), metrics="accuracy", monitor="val_loss", **options
    )
    descended(twin, (loss() for _ in range(2)))
    assert_same_weights(model, twin)
    expected = np.concatenate([alone(twin, row).numpy() for row in x])
    np.testing.assert_allclose(schuss.predict(model, [row.tolist() for row in x]), expected, atol=1e-5)
    assert history.val_loss[-1] == pytest.approx(loss().item(), abs=1e-5)
    assert history.metrics["accuracy"][-1] == np.mean(expected.argmax(1) == y)


def test_padded_batches_of_every_length_and_size_share_a_program(rows, programs):
    fitted(Masked(), *rows, epochs=3, batch_size=4, seed=0)
    assert len(programs) == 1


def test_a_resumed_run_has_the_same_bits(rows, tmp_path):
    model = Masked()
    twin, options = copy.deepcopy(model), {"batch_size": 4, "seed": 0}
    fitted(model, *rows, epochs=2, **options)
    for epochs in (1, 2):
        fitted(twin, *rows, epochs=epochs, checkpoint=tmp_path / "run", **options)
    np.testing.assert_array_equal(model.head.weight.numpy(), twin.head.weight.numpy())


def test_a_loader_whose_batches_vary_compiles_a_few_programs(programs):
    rng, model = np.random.default_rng(0), Pooled()
    batches = [(rng.integers(9, size=(2 + n % 5, n)), rng.integers(3, size=2 + n % 5)) for n in range(5, 30)]
    twin = copy.deepcopy(model)
    fitted(model, batches, epochs=1)
    assert len(programs) <= 4
    descended(twin, (F.cross_entropy(twin(schuss.tensor(x)), schuss.tensor(y)) for x, y in batches))
    assert_same_weights(model, twin)


def test_the_search_for_a_rate_runs_on_batches_that_vary():
    rng, model = np.random.default_rng(0), Pooled()
    labels = [rng.integers(3, size=8) for _ in range(12)]
    batches = [(np.repeat(y[:, None], 5 + n, 1), y) for n, y in enumerate(labels)]
    optimizer = optim.AdamW(model.parameters(), lr="auto")
    history = schuss.fit(model, batches, loss=F.cross_entropy, optimizer=optimizer, epochs=8, progress=False)
    assert history.loss[-1] < 0.1


def test_targets_may_be_sequences_too(rows):
    x, model = rows[0][:12], Tagger()
    y = [row % 3 for row in x]
    history = fitted(model, x, y, epochs=1, shuffle=False, metrics="accuracy")
    outputs = schuss.predict(model, x)
    assert [each.shape for each in outputs] == [(3, len(row)) for row in x]
    np.testing.assert_allclose(outputs[5], model(schuss.tensor(x[5])[None]).numpy()[0], atol=1e-5)
    right = np.concatenate([each.argmax(0) == labels for each, labels in zip(outputs, y, strict=True)])
    assert history.metrics["accuracy"] == [right.mean()]


def test_bad_rows_are_named():
    model, y = nn.Sequential(nn.Linear(2, 3)), [0, 1]
    with pytest.raises(ValueError, match=r"row 1 has shape \(3, 4\)"):
        fitted(model, [np.ones((2, 2)), np.ones((3, 4))], y)
    with pytest.raises(ValueError, match=r"NaN at row 1, column \(0, 0\)"):
        fitted(model, [np.ones((2, 2)), np.full((3, 2), np.nan)], y)


def test_rows_that_happen_to_be_of_one_length_bring_their_lengths_too(rows):
    model, alike = Masked(), [[1, 2, 3], [4, 5, 6]]
    history = fitted(model, *rows, validation=(alike, [0, 1]), epochs=1)
    expected = Pooled.forward(model, schuss.tensor(alike)).detach()
    assert history.val_loss == [pytest.approx(F.cross_entropy(expected, schuss.tensor([0, 1])).item(), 1e-4)]
    np.testing.assert_allclose(schuss.predict(model, alike[:1]), expected[:1], atol=1e-5)
