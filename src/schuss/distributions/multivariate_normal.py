"""The normal distribution of vectors, which is held as the Cholesky factor of its covariance."""

# ruff: noqa: RUF012  # `arg_constraints` is declared a Mapping

import math

from schuss import core
from schuss.core import Tensor
from schuss.core.dispatch import common_shape, promote
from schuss.core.jit.warmup import accelerated
from schuss.core.ops.linalg.solving import cholesky, cholesky_inverse, identity_like, solve_triangular
from schuss.distributions import constraints
from schuss.distributions.continuous import LOG_ROOT_TAU
from schuss.distributions.distribution import Distribution, Shape
from schuss.distributions.samplers import normal
from schuss.distributions.utils import lazy_property


@accelerated
def mahalanobis(factor: Tensor, vectors: Tensor) -> Tensor:
    """|factor⁻¹·v|² for each vector. Vectors that share a factor are the columns of one system."""
    batch = common_shape(factor.shape[:-2], vectors.shape[:-1])
    own = (1,) * (len(batch) - factor.ndim + 2) + factor.shape[:-2]
    shared = tuple(axis for axis, length in enumerate(own) if length == 1)
    last = tuple(range(-len(shared), 0))
    columns = vectors.expand((*batch, vectors.shape[-1])).movedim(shared, last)
    apart, size = columns.shape[: len(batch) - len(shared)], factor.shape[-1]
    system = columns.reshape(*apart, size, math.prod(batch[axis] for axis in shared))
    solved = solve_triangular(factor.reshape(*apart, size, size), system, upper=False)
    return solved.reshape(columns.shape).square().sum(len(apart)).movedim(last, shared)


class MultivariateNormal(Distribution):
    arg_constraints = {
        "loc": constraints.real_vector,
        "covariance_matrix": constraints.positive_definite,
        "precision_matrix": constraints.positive_definite,
        "scale_tril": constraints.lower_cholesky,
    }
    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        forms = {
            "covariance_matrix": covariance_matrix,
            "precision_matrix": precision_matrix,
            "scale_tril": scale_tril,
        }
        given = [(name, matrix) for name, matrix in forms.items() if matrix is not None]
        if len(given) != 1:
            raise ValueError(f"Pass exactly one of {', '.join(forms)}.")
        ((name, matrix),) = given
        loc, matrix = promote(loc, matrix, floating=True)
        if not loc.ndim or matrix.shape[-2:] != loc.shape[-1:] * 2:
            raise ValueError(
                f"loc has shape {loc.shape} and {name} {matrix.shape}, but must be (..., n) and (..., n, n)."
            )
        batch = common_shape(loc.shape[:-1], matrix.shape[:-2])
        self.loc = loc.expand((*batch, loc.shape[-1]))
        setattr(self, name, matrix)  # checked once, however many rows share it
        super().__init__(batch, loc.shape[-1:], validate_args)
        setattr(self, name, self._for_batch(matrix))
        if precision_matrix is not None:
            inverse_factor = cholesky(matrix.flip((-2, -1))).flip((-2, -1)).mT
            matrix = solve_triangular(inverse_factor, identity_like(matrix), upper=False)
        self._unbroadcasted_scale_tril = matrix if covariance_matrix is None else cholesky(matrix)

    def _for_batch(self, matrix: Tensor) -> Tensor:
        return matrix.expand((*self._batch_shape, *matrix.shape[-2:]))

    @lazy_property
    def scale_tril(self) -> Tensor:
        return self._for_batch(self._unbroadcasted_scale_tril)

    @lazy_property
    def covariance_matrix(self) -> Tensor:
        return self._for_batch(self._unbroadcasted_scale_tril @ self._unbroadcasted_scale_tril.mT)

    @lazy_property
    def precision_matrix(self) -> Tensor:
        return self._for_batch(cholesky_inverse(self._unbroadcasted_scale_tril))

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self._unbroadcasted_scale_tril.square().sum(-1).expand(self.loc.shape)

    def half_log_det(self) -> Tensor:
        """Of the covariance."""
        return self._unbroadcasted_scale_tril.diagonal(0, -2, -1).log().sum(-1)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise = normal(self._extended_shape(sample_shape), self.loc.detach())
        return self.loc + core.einsum("...ij,...j->...i", self._unbroadcasted_scale_tril, noise)

    def log_prob(self, value: Tensor) -> Tensor:
        distance = mahalanobis(self._unbroadcasted_scale_tril, self._checked(value) - self.loc)
        return -0.5 * distance - (self.half_log_det() + self.loc.shape[-1] * LOG_ROOT_TAU)

    def entropy(self) -> Tensor:
        return (self.half_log_det() + self.loc.shape[-1] * (0.5 + LOG_ROOT_TAU)).expand(self._batch_shape)
