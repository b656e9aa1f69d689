import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch

import schuss

RNG = np.random.default_rng(0)
INDICES, VALUES = np.array([[3, 0, 3, 1, 3], [2, 4, 2, 0, 1]]), RNG.standard_normal(5)
DENSE = scipy.sparse.coo_array((VALUES, tuple(INDICES)), (4, 5)).toarray()
HUGE = 10**6  # a dense form of this side cannot be made


def matrix(lib=schuss):
    return lib.sparse_coo_tensor(INDICES, VALUES, (4, 5), check_invariants=True)


@pytest.mark.parametrize(
    "make",
    [
        matrix,
        lambda: schuss.sparse_coo_tensor(INDICES, VALUES),
        lambda: schuss.sparse_csr_tensor([0, 1, 2, 2, 4], [4, 0, 1, 2], DENSE[DENSE != 0]),
        lambda: schuss.sparse.from_scipy(scipy.sparse.csc_matrix(DENSE), schuss.float64),
        lambda: schuss.tensor(DENSE).to_sparse(),
        lambda: pickle.loads(pickle.dumps(matrix())),
        lambda: copy.deepcopy(matrix()).t().T,
    ],
)
def test_every_way_to_make_one(make):
    ours, theirs = make(), matrix(torch).coalesce()
    assert ours.is_sparse
    np.testing.assert_allclose(ours.to_dense().numpy(), DENSE)
    assert ours.coalesce().indices().tolist() == theirs.indices().tolist()
    np.testing.assert_allclose(ours.coalesce().values().numpy(), theirs.values().numpy())


@pytest.mark.parametrize(
    "compute",
    [
        lambda a, x: a @ x,
        lambda a, x: a @ x[:, 0],
        lambda a, x: a @ schuss.stack([x, x * x]),
        lambda a, x: x[:4].T @ a,
        lambda a, x: schuss.mm(a.t(), x[1:]),
        lambda a, x: schuss.sparse.addmm(x[:4], -a + 2 * a * 3, x, beta=2, alpha=3),
        lambda a, x: a.sum(0) * x[:, 0] + a.sum(),
        lambda a, x: (a * x[:, 0]).exp()[1:],
    ],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_it_computes_what_its_dense_form_does(compute, compiled):
    def run(values, x, dense=False):
        values, x = values.clone().requires_grad_(), x.clone().requires_grad_()
        a = schuss.sparse_coo_tensor(INDICES, values, (4, 5))
        result = compute(a.to_dense() if dense else a, x)
        return result, *schuss.autograd.grad(result.sin().sum(), (values, x))

    inputs = schuss.tensor(VALUES), schuss.tensor(RNG.standard_normal((5, 3)))
    for ours, expected in zip(
        (schuss.compile(run) if compiled else run)(*inputs), run(*inputs, True), strict=True
    ):
        np.testing.assert_allclose(ours.numpy(), expected.numpy(), atol=1e-12)


def test_it_stays_sparse_when_captured_passed_or_returned():
    a, x = schuss.sparse_coo_tensor([[5, 7], [1, 2]], [2.0, 3.0], (HUGE, HUGE)), schuss.ones(HUGE, 1)
    both = schuss.compile(lambda b, x: (schuss.spmm(a, x) + schuss.sparse.mm(b, x), b.t()))
    for scale in (1, 10):
        product, flipped = both(a * scale, x)
        assert product[5:8, 0].tolist() == [2 + 2 * scale, 0, 3 + 3 * scale]
        assert flipped.indices().tolist() == [[1, 2], [5, 7]]
    with pytest.raises(MemoryError, match="dense form of a sparse tensor"):
        a.exp()


def test_a_fixed_matrix_can_be_coalesced_while_it_is_compiled():
    def rescaled(a):
        a = a.coalesce()
        return schuss.sparse.FloatTensor(a._indices(), a._values().square(), a.shape).transpose(0, 1) / 2

    a = matrix()
    for result in schuss.compile(lambda b: (rescaled(a), rescaled(b)))(a.coalesce()):
        np.testing.assert_allclose(result.to_dense().numpy(), DENSE.T**2 / 2, rtol=1e-6)
    with pytest.raises(schuss.TraceError, match="beforehand"):
        schuss.compile(rescaled)(a)


def test_a_write_makes_it_dense():
    a, identity = matrix(), schuss.eye(5).double()
    product = schuss.compile(lambda x: a @ x)
    for _ in range(3):
        np.testing.assert_allclose(product(identity).numpy(), DENSE)
    a.data.clamp_(max=0)
    assert not a.is_sparse
    for result in (a @ identity, product(identity)):
        np.testing.assert_allclose(result.numpy(), DENSE.clip(max=0))


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: schuss.sparse_coo_tensor(INDICES, VALUES, (4, 4)), IndexError, "Index 4"),
        (lambda: schuss.sparse_coo_tensor(INDICES.T, VALUES), ValueError, "a column for each value"),
        (lambda: schuss.sparse_csr_tensor([0, 2, 1, 2], [0, 1], [1.0, 1.0]), IndexError, "not decrease"),
        (lambda: schuss.sparse_csr_tensor([0, 1], [0, 1], [1.0, 1.0]), IndexError, "must end with"),
        (lambda: matrix().crow_indices(), IndexError, "order of rows"),
        (lambda: matrix().values().mul_(2), RuntimeError, "clone"),
        (lambda: matrix() @ schuss.ones(4, 2), ValueError, "cannot be multiplied"),
    ],
)
def test_bad_arguments_are_named(make, error, words):
    with pytest.raises(error, match=words):
        make()
