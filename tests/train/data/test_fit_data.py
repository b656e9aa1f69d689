import copy
import gc
import pickle
import tracemalloc
import weakref

import numpy as np
import pandas as pd
import pytest

import schuss
from schuss import nn, optim, transforms
from schuss.nn import functional as F


class Frame:
    """What a dataframe with columns of several types turns into."""

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array.astype(object)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.counts, self.codes = nn.Linear(2, 3), nn.Embedding(5, 3)

    def forward(self, counts, codes):
        return self.counts((counts - 128) / 128) + self.codes(codes)


@pytest.mark.parametrize(
    "form",
    [np.asfortranarray, schuss.tensor, np.ndarray.tolist, Frame, lambda a: a.astype(a.dtype.newbyteorder())],
)
def test_every_form_of_the_data_trains_alike(form, mlp, data, fit):
    x, y = data
    labels = y.astype(np.int8) if form is Frame else form(y)
    assert fit(mlp(), form(x), labels, epochs=2).loss == pytest.approx(fit(mlp(), x, y, epochs=2).loss)


def test_bytes_serve_as_quantities_and_as_codes(fit):
    rng = np.random.default_rng(0)
    counts, codes = rng.integers(256, size=(64, 2), dtype=np.uint8), rng.integers(5, size=64, dtype=np.uint8)
    model = Mixed()
    expected = model(schuss.tensor(counts).float(), schuss.tensor(codes).long())
    np.testing.assert_allclose(schuss.predict(model, (counts, codes)), expected.detach().numpy(), atol=1e-6)
    history = fit(model, (counts, codes), codes % 3, epochs=1, batch_size=None)
    assert history.loss[0] == pytest.approx(F.cross_entropy(expected, schuss.tensor(codes % 3).long()).item())


def test_the_data_is_not_copied(mlp, fit):
    x, y = np.ones((1 << 19, 4)), np.zeros(1 << 19, np.uint8)
    x.flags.writeable = False
    fit(mlp(), x[:64], y[:64], epochs=1)
    tracemalloc.start()
    fit(mlp(), x, y, epochs=1, shuffle=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2


@pytest.mark.parametrize(("value", "words"), [(np.nan, "NaN"), (-np.inf, "-inf"), (1e300, "for float32,")])
def test_what_is_not_finite_is_refused_with_its_place(value, words, mlp, data, fit, weights):
    model, bad = mlp(), np.zeros((70_000, 4))
    bad[69_999, 2] = value
    labels = np.zeros(len(bad), int)
    with pytest.raises(ValueError, match=f"^x has .*{words} at row 69999, column 2"):
        fit(model, bad, labels)
    with pytest.raises(ValueError, match=f"^validation x has .*{words} at row 69999, column 2"):
        fit(model, *data, validation=(bad, labels))
    with pytest.raises(ValueError, match=f"^y has .*{words} at row 99,"):
        fit(model, data[0], bad[-100:, 2], loss=F.mse_loss)
    np.testing.assert_array_equal(weights(model), weights(mlp()))


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.ones((5, 4)), [0] * 4, "x has 5 rows, but y has 4"),
        (np.ones((0, 4)), [], "no rows"),
        ((np.ones((5, 4)), np.ones(3)), [0] * 5, r"\[5, 3\]"),
        (np.ones((2, 4)), ["cat", "dog"], "y must be an array of numbers"),
        ([[1, 2], [3]], [0, 1], r"input has shape \(1, 2\)"),
        (np.ma.masked_equal(np.eye(4), 1), [0] * 4, "NaN at row 0, column 0"),
        (np.ones((5, 7)), [0] * 5, r"Linear.*\(5, 7\)"),
    ],
)
def test_bad_data_is_refused(x, y, message, mlp, fit):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(mlp(), x, y)


@pytest.mark.parametrize("label", [3, -3])
def test_a_label_out_of_range_is_named_and_nothing_changes(label, mlp, data, fit, weights):
    (x, y), model, fresh = data, mlp(), mlp()
    bad, optimizer = np.append(y[:-1], label), optim.AdamW(model.parameters())
    its_optimizer = optim.AdamW(fresh.parameters())
    for arguments in ({"y": bad}, {"y": y, "validation": (x, bad)}):  # the second meets a used optimiser
        with pytest.raises(IndexError, match=f" {label} "):
            fit(model, x, optimizer=optimizer, shuffle=False, **arguments)
        fit(model, x, y, optimizer=optimizer, seed=0)
        fit(fresh, x, y, optimizer=its_optimizer, seed=0)
    np.testing.assert_array_equal(weights(model), weights(fresh))


# Prediction


@pytest.mark.parametrize("rows", [0, 1, 3, 100])
def test_predict_gives_the_eager_output_in_evaluation_mode(rows, mlp, data):
    model, x = mlp(nn.Dropout(0.5)), data[0][:rows]
    found = schuss.predict(model, x)
    assert model.training and found.dtype == np.float32 and found.shape == (rows, 3)
    np.testing.assert_allclose(found, model.eval()(schuss.tensor(x)).detach().numpy(), atol=1e-6)


def test_predict_traces_few_sizes_and_follows_changes(mlp, data, fit):
    model, x = mlp(), data[0]
    before = [schuss.predict(model, x[:rows]) for rows in range(32, 101)][-1]
    assert model._predictor.dispatcher.traces == 1
    fit(model, *data)
    trained = schuss.predict(model, x)
    model[1] = nn.ReLU()
    assert not np.allclose(trained, before)
    np.testing.assert_allclose(schuss.predict(model, x), model(schuss.tensor(x)).detach().numpy(), atol=1e-6)


def test_a_model_that_has_predicted_can_be_copied_and_freed(mlp, data):
    model, x = mlp(), data[0]
    expected = schuss.predict(model, x)
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    model[2].weight.data.zero_()
    for twin in twins:
        np.testing.assert_array_equal(schuss.predict(twin, x), expected)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("protocol", [0, pickle.HIGHEST_PROTOCOL])
def test_predict_adds_nothing_to_the_model_or_its_pickle(protocol, mlp, data):
    model = mlp()
    attributes, pickled = dict(vars(model)), pickle.dumps(model, protocol)
    schuss.predict(model, data[0])
    assert vars(model) == attributes and pickle.dumps(model, protocol) == pickled


def test_a_copy_keeps_a_models_own_slots_and_predicts_with_them():
    class Scales(nn.Module):
        __slots__ = ("factor",)

        def forward(self, x):
            return x * self.factor

    model, x = Scales(), np.ones((1, 2), np.float32)
    model.factor = 2
    assert (schuss.predict(model, x) == 2).all()
    twin = copy.copy(model)
    twin.factor += 1
    assert (schuss.predict(twin, x) == 3).all() and (schuss.predict(model, x) == 2).all()


def test_a_pickle_that_names_the_predictor_opens_and_predicts(mlp, data):
    class Stored:
        def __reduce__(self):
            return pickle.loads(b"cschuss.train.predict\n_Predictor\n."), (model,)

    model = mlp()
    vars(model)["_predictor"] = Stored()
    twin = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(schuss.predict(twin, data[0]), schuss.predict(model, data[0]))


def test_predict_joins_several_outputs_and_refuses_one_without_rows():
    class Applies(nn.Module):
        def __init__(self, function):
            super().__init__()
            self.forward = function

    x = np.arange(10.0).reshape(5, 2)
    found = schuss.predict(Applies(lambda x: {"sum": x.sum(1), "flat": x.flatten()}), x)
    np.testing.assert_array_equal(found["sum"], x.sum(1))
    np.testing.assert_array_equal(found["flat"], x.ravel())
    with pytest.raises(ValueError, match="must run over the rows"):
        schuss.predict(Applies(lambda x: x.sum()), x)


# Augmentation

IMAGES = np.arange(1, 1 + 200 * 2 * 3 * 4, dtype=np.float32).reshape(200, 2, 3, 4)


@pytest.mark.parametrize(
    ("kind", "axis"), [(transforms.RandomHorizontalFlip, -1), (transforms.RandomVerticalFlip, -2)]
)
def test_each_image_is_flipped_or_not(kind, axis):
    schuss.manual_seed(0)
    found = kind(0.25)(schuss.tensor(IMAGES)).numpy()
    flipped = (found == np.flip(IMAGES, axis)).all((1, 2, 3))
    np.testing.assert_array_equal(found[~flipped], IMAGES[~flipped])
    assert flipped.mean() == pytest.approx(0.25, abs=0.1)


def test_crops_come_from_every_place_in_the_padded_image():
    crop = transforms.Compose([transforms.RandomCrop((3, 3), padding=1, fill=-1)])
    found = [
        schuss.manual_seed(0) and each(schuss.tensor(IMAGES)).numpy() for each in (crop, schuss.compile(crop))
    ]
    np.testing.assert_array_equal(*found)
    padded = np.pad(IMAGES, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-1)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    matches = (windows == found[0][:, :, None, None]).all((1, 4, 5))  # (image, top, left)
    assert (matches.sum((1, 2)) == 1).all() and matches.any(0).all()
    with pytest.raises(ValueError, match="does not fit"):
        transforms.RandomCrop(6, 1)(schuss.tensor(IMAGES))


def test_a_transform_draws_anew_at_each_step_and_spares_validation(mlp, data, fit):
    def history(**options):
        model = mlp()
        return fit(model, *data, optimizer=optim.SGD(model.parameters(), 0), batch_size=None, **options)

    noisy = history(transform=lambda x: x + schuss.randn(x.shape), validation=data)
    assert len(set(noisy.loss)) == 10
    assert noisy.val_loss == pytest.approx(history().loss)
    relabelled = history(transform=lambda x, y: (x, 0 * y)).loss[0]
    outputs = schuss.tensor(schuss.predict(mlp(), data[0]))
    assert relabelled == pytest.approx(F.cross_entropy(outputs, schuss.tensor(0 * data[1])).item())


# Losses


@pytest.mark.parametrize("options", [{"batch_size": 1}, {}, {"sample_weight": np.ones(100)}])
def test_class_weights_within_the_loss_count_the_same_in_any_batch(options, mlp, data, fit):
    (x, y), model = data, mlp()
    y, loss = np.append(y[:-5], [-100] * 5), nn.CrossEntropyLoss(weight=schuss.tensor([1.0, 2, 5]))
    still = optim.SGD(model.parameters(), 0)
    history = fit(model, x, y, loss=loss, optimizer=still, epochs=1, validation=(x, y), **options)
    expected = loss(model(schuss.tensor(x)), schuss.tensor(y)).item()
    assert (*history.loss, *history.val_loss) == pytest.approx((expected, expected), rel=1e-5)


def test_a_loss_that_compares_every_row_with_every_other_is_refused(data, fit):
    x, y, model = data[0][:32], data[0][:32, 0], nn.Linear(4, 1)
    for loss in (lambda output, target: (output - target) ** 2, lambda output, y: (y - output).abs().mean()):
        with pytest.raises(ValueError, match=r"shape \(32, 1\) against a target of shape \(32,\)"):
            fit(model, x, y, loss=loss)

    def ranking(output, target):
        return F.softplus((output - output[:, 0]) * (target - target[:, None]).sign()).mean()

    first, *_, last = fit(model, x, y, loss=ranking).loss
    assert last < first


def test_a_dataframes_columns_may_have_any_names(mlp, data):
    model, frame = mlp(), pd.DataFrame(data[0], columns=["filled", "toarray", "mask", "shape"])
    np.testing.assert_array_equal(schuss.predict(model, frame), schuss.predict(model, data[0]))
