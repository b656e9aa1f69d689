"""Any array gives the right result or a Python exception."""

import numpy as np
import pytest

import schuss
from schuss import nn
from schuss.ir import host_memory
from schuss.nn import functional as F


def unaligned(x):
    shifted = np.ndarray(x.shape, x.dtype, bytearray(x.nbytes + 1), 1)
    shifted[...] = x
    return shifted


FORMS = {
    "strided": lambda x: np.repeat(x, 3, 0)[::3],
    "backward": lambda x: x[::-1].copy()[::-1],
    "column-major": np.asfortranarray,
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned": unaligned,
    "masked": np.ma.array,
}
X = np.arange(12).reshape(3, 4) % 5


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_form_of_an_array_changes_no_bit(form, problem, network, train, bits):
    (x, y), plain, odd = problem, network(), network()
    train(plain, x, y, epochs=1, seed=0)
    train(odd, form(x), form(y), epochs=1, seed=0)
    assert bits(odd) == bits(plain)
    np.testing.assert_array_equal(schuss.predict(odd, form(x)), schuss.predict(plain, x))
    np.testing.assert_array_equal(schuss.compile(lambda x: x + x)(form(x)).numpy(), x + x)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_captured_array_of_any_form_is_read_rightly(form):
    captured = schuss.as_tensor(form(X.astype(np.float32)))
    np.testing.assert_array_equal(schuss.compile(lambda: captured * 2)().numpy(), X * 2)


def test_read_only_memory_is_never_written():
    x = FORMS["read-only"](np.ones(100, np.float32))
    captured = schuss.from_numpy(x)
    for write in (lambda: schuss.compile(lambda x: x.add_(1))(x), schuss.compile(lambda: captured.add_(1))):
        with pytest.raises((ValueError, RuntimeError), match="read-only"):
            write()
    assert (x == 1).all()


@pytest.mark.parametrize("code", "?bBhHiIqQefd")
def test_every_type_of_real_number_is_taken(code):
    x = X.astype(code)
    np.testing.assert_array_equal(schuss.compile(lambda x: x.float() * 2)(x).numpy(), x * 2)


@pytest.mark.parametrize("dtype", ["c8", "c16", "S3", "U3", "M8[s]", "m8[s]", "i4,f4"])
def test_every_other_type_is_refused(dtype, network, train):
    x = X.astype(dtype)
    for use in (schuss.compile(lambda x: -x), lambda x: train(network(), x, [0, 1, 2])):
        with pytest.raises(TypeError):
            use(x)


def test_empty_arrays(network, train):
    x = np.empty((0, 4), np.float32)
    products, sums = schuss.compile(lambda x: (x.T @ x, x.exp().sum(0)))(x)
    assert (products.tolist(), sums.tolist()) == ([[0] * 4] * 4, [0] * 4)
    assert schuss.predict(network(), x).shape == (0, 3)
    with pytest.raises(ValueError, match="no rows"):
        train(network(), x, [])


LOOKUPS = {
    "embedding": lambda table, index: F.embedding(index, table),
    "label": lambda table, index: F.cross_entropy(table, index),
    "index": lambda table, index: table[index, index],
    "gather": lambda table, index: table.gather(1, index[:, None]),
    "assignment": lambda table, index: (copy := table.clone()).__setitem__(index, 1.0) or copy,
}


@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
def test_an_index_out_of_range_is_named(lookup):
    compiled = schuss.compile(lookup)
    for index in (4, -5, 2**31, 2**32 + 1, 2**63 - 1, -(2**63)):
        with pytest.raises(IndexError, match=str(index)):
            compiled(X.astype(np.float32), np.array([0, index, 1]))


@pytest.mark.parametrize("make", [lambda: nn.Linear(10**6, 10**5), lambda: nn.Embedding(10**9, 100)])
def test_a_layer_too_large_for_memory_is_refused_with_its_size(make, monkeypatch):
    monkeypatch.setattr(host_memory, "free_memory", lambda: 8e9)
    with pytest.raises(MemoryError, match=r"needs 400\.0 GB, and 8\.0 GB are free"):
        make()


def test_a_model_that_fits_but_cannot_be_trained_is_refused_with_the_size(
    problem, network, train, monkeypatch
):
    model = network()
    model.table = nn.Parameter(schuss.from_numpy(np.broadcast_to(np.float32(0), 10**9)))
    assert 0 < host_memory.free_memory() < 2**50
    monkeypatch.setattr(host_memory, "free_memory", lambda: 8e9)
    with pytest.raises(MemoryError, match=r"Training this model needs 20\.0 GB"):
        train(model, *problem)
