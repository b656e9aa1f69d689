"""`fit` and `predict` give a model's eager result on integers, and change a type only if it is refused."""

import numpy as np
import pandas as pd
import pytest

import schuss
from schuss import nn, optim, transforms
from schuss.nn import functional as F

RNG = np.random.default_rng(0)


class Applies(nn.Module):
    """`function(layer, *inputs)`"""

    def __init__(self, function, layer):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, *inputs):
        return self.function(self.layer, *inputs)


def assert_gives(model, x, expected, **options):
    expected = expected.detach().numpy()
    np.testing.assert_allclose(schuss.predict(model, x), expected, rtol=1e-5, atol=1e-5)
    options |= {"optimizer": optim.SGD(model.parameters(), 0), "epochs": 1, "progress": False}
    assert schuss.fit(model, x, expected, loss=F.l1_loss, **options).loss[0] < 1e-4


@pytest.mark.parametrize(
    ("codes", "ids"),
    [
        (lambda ids: ids.long() % 1000, 10**9 + np.arange(8, dtype=np.int32)),
        (lambda ids: (ids * 1000003 % 1000).long(), 100 + np.arange(8)),
        (lambda ids: ids % 1000, 2**62 + np.arange(8, dtype=np.uint64)),
    ],
)
def test_ids_keep_every_digit(codes, ids):
    model = Applies(lambda table, ids: table(codes(ids)), nn.Embedding(1000, 2))
    assert_gives(model, ids, model(schuss.tensor(ids)))


def test_a_dataframe_of_integers_and_flags_stays_whole():
    frame = pd.DataFrame({"id": 2**60 + np.arange(8), "flag": np.arange(8) > 3})
    assert schuss.predict(Applies(lambda _, x: x[:, 0] % 8, None), frame).tolist() == list(range(8))


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, bool])
def test_a_mask_of_integers_is_refused_as_in_eager_code(dtype):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = Applies(lambda layer, x, keep: layer(x.div_(2), src_key_padding_mask=1 - keep), layer)
    x = np.ones((8, 3, 4), int), np.ones((8, 3), dtype)
    with pytest.raises(TypeError, match="mask holds booleans"):
        schuss.predict(model, x)
    with pytest.raises(TypeError, match="mask holds booleans"):
        schuss.fit(model, x, x[0], loss=F.mse_loss)


@pytest.mark.parametrize(("scale", "runs"), [(schuss.Tensor.div, 1), (schuss.Tensor.div_, 2)])
def test_many_integer_arguments_cost_no_more_runs(scale, runs):
    def forward(table, *inputs):
        assert next(allowed)
        return sum(map(table, inputs[:-1])) + scale(inputs[-1], 2).unsqueeze(1)

    model, x = Applies(forward, nn.Embedding(5, 2)), RNG.integers(5, size=(18, 2))
    allowed = iter([True] * (1 + runs))
    expected = model(*map(schuss.tensor, x[:-1]), schuss.tensor(x[-1]).float())
    with schuss.core.tracing.Trace():
        nn.inputs.evaluate(model, *map(schuss.tensor, x))
    assert not list(allowed)
    allowed = iter(lambda: True, None)
    np.testing.assert_allclose(schuss.predict(model, tuple(x)), expected.detach().numpy(), atol=1e-5)


def in_place(layer, x):
    x -= 128
    x /= 64
    return layer(x)


@pytest.mark.parametrize(
    ("function", "make", "dtype"),
    [
        (lambda layer, x: layer((x - 128) / 64), lambda: nn.Conv1d(2, 1, 3), np.uint8),
        (in_place, lambda: nn.Linear(4, 1), np.uint8),
        (lambda layer, x: layer(F.avg_pool1d(x, 2)), lambda: nn.Linear(2, 1).double(), np.int64),
        (lambda layer, x: layer(x)[0], lambda: nn.LSTM(4, 2, batch_first=True), np.int32),
        (lambda layer, x: layer(x), lambda: nn.LayerNorm(4).double(), np.int16),
        (lambda layer, x: layer(-x), lambda: nn.Linear(4, 1), bool),
    ],
)
def test_pixels_counts_and_flags_act_as_their_floats(function, make, dtype):
    model, x = Applies(function, make()), RNG.integers(2 if dtype is bool else 256, size=(8, 2, 4))
    expected = model(schuss.tensor(x).to(nn.calling.float_type(model)))
    assert_gives(model, x.astype(dtype), expected)
    assert schuss.summary(model, x.astype(dtype)).rows


def test_a_transform_may_need_floats_that_the_model_does_not():
    model, x = nn.Linear(4, 1), RNG.integers(256, size=(8, 4), dtype=np.uint8)
    assert_gives(model, x, model(schuss.tensor(x)), transform=lambda x: x + 0 * schuss.randn_like(x))
    crops = transforms.RandomCrop(3, padding=1, fill=0.5)(schuss.ones(1, 1, 1, dtype=schuss.int64))
    assert crops.sum().item() == 5


def test_a_refused_attempt_leaves_nothing_behind():
    def forward(norm, x):
        if not model.ready:
            norm.bias.data.add_(1)
            model.ready = True
        return norm(x) + F.avg_pool1d(x, 1)

    model, x = Applies(forward, nn.BatchNorm1d(2)), schuss.tensor(RNG.integers(9, size=(8, 2, 1)))
    model.ready = False
    schuss.compile(lambda x: nn.inputs.call(model, [x], model))(x)
    assert (model.layer.bias.tolist(), model.layer.num_batches_tracked.item()) == ([1, 1], 1)


def test_ids_among_floats_are_refused_only_if_rounding_changes_them():
    model = Applies(lambda table, x: table(x[:, 0].long() % 1000) * x[:, 1:].tanh(), nn.Embedding(1000, 2))
    frame = pd.DataFrame({"id": np.arange(8), "seconds": 1e9 + np.arange(8)})
    assert_gives(model, frame, model(schuss.tensor(frame.to_numpy())))
    with pytest.raises(IndexError, match="takes 1000000001 out of a float64 input"):
        schuss.predict(model, frame[:2] + 10**9)


def test_no_cast_changes_an_integer():
    model, x = Applies(in_place, nn.Linear(1, 1)), np.full((8, 1), 2**30)
    assert np.isfinite(schuss.predict(model, x)).all()
    with pytest.raises(IndexError, match=f"{2**30 + 1} .*float32"):
        schuss.predict(model, x + 1)
    with pytest.raises(IndexError, match="would change when converted to int64"):
        schuss.fit(nn.Linear(1, 1), x, np.full(8, 2**63, np.uint64), loss=F.mse_loss)
