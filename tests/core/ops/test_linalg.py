"""What PyTorch's samples do not reach: larger and awkward matrices, compiled, and higher derivatives."""

import numpy as np
import pytest
import scipy.linalg
from scipy.spatial.distance import cdist

import schuss
from schuss import linalg


def matrices(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def positive(a):
    return a @ a.mT + schuss.eye(a.shape[-2])


@pytest.mark.parametrize("shape", [(3, 3), (50, 4, 4), (2, 40, 40)])
def test_compiled_factorisations_agree_with_lapack(shape):
    def everything(a, b):
        factor = linalg.cholesky(positive(a))
        upper = linalg.solve_triangular(factor.mT, b, upper=True)
        return factor, upper, linalg.solve(a, b), linalg.det(a), *linalg.slogdet(a)

    a, b = matrices(*shape), matrices(shape[-1], 2)
    a[..., 0, 0] = 0  # which needs a pivot
    factor = np.linalg.cholesky(a @ a.mT + np.eye(shape[-1]))
    expected = factor, np.linalg.solve(factor.mT, b), np.linalg.solve(a, b), np.linalg.det(a)
    for function in (everything, schuss.compile(everything)):
        found = function(schuss.tensor(a), schuss.tensor(b))
        for x, y in zip(found, [*expected, *np.linalg.slogdet(a)], strict=True):
            np.testing.assert_allclose(x.numpy(), y, 1e-9, 1e-11)


@pytest.mark.parametrize(("name", "cause"), [("cholesky", "not positive definite"), ("inv", "singular")])
def test_an_impossible_factorisation_raises(name, cause, interpreted):
    a = schuss.stack([schuss.eye(3), schuss.ones(3, 3)])
    with pytest.raises(linalg.LinAlgError, match=cause):
        getattr(linalg, name)(a)
    with pytest.raises(IndexError, match=cause):
        schuss.compile(getattr(linalg, name))(a)
    assert linalg.cholesky_ex(a).info.tolist() == [0, 2]


SMOOTH = {
    "cholesky": lambda a: linalg.cholesky(positive(a)),
    "solve": lambda a: linalg.solve(a[:, :3], a[:, 3:]),
    "solve_triangular": lambda a: linalg.solve_triangular(a[:, :3], a, upper=True),
    "det": lambda a: linalg.det(a[:, :3]) + linalg.slogdet(a[:, 1:])[1],
    "eigh": lambda a: linalg.eigh(positive(a))[1].square() * linalg.eigvalsh(positive(a)),
    "svd": lambda a: linalg.svd(a, full_matrices=False).Vh.square() * linalg.svdvals(a)[:, None],
    "qr": lambda a: linalg.qr(a).R + linalg.qr(a.mT).Q.mT,
    "pinv": linalg.pinv,
}


@pytest.mark.parametrize("name", SMOOTH)
def test_second_derivatives(name):
    assert schuss.check_grads(SMOOTH[name], [matrices(3, 4)], order=2)


@pytest.mark.parametrize("scale", [1e-3, 1, 30])
def test_the_matrix_exponential(scale, interpreted):
    a = matrices(2, 4, 4) * scale
    for function in (linalg.matrix_exp, schuss.compile(linalg.matrix_exp)):
        np.testing.assert_allclose(function(schuss.tensor(a)).numpy(), scipy.linalg.expm(a), 1e-9)


def test_distances_in_blocks_of_rows():
    a, b = matrices(100, 70), matrices(90, 70)
    found = schuss.cdist(schuss.tensor(a), schuss.tensor(b), p=3)
    np.testing.assert_allclose(found.numpy(), cdist(a, b, "minkowski", p=3))
    assert schuss.check_grads(lambda a, b: schuss.cdist(a, b, p=3), [a, b], order=1)
