"""How sharply the loss bends at the present weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from schuss import core
from schuss.core import Tensor
from schuss.ir.primitives import Array
from schuss.nn import Module, options
from schuss.nn.calling import check_model, device_of, float_type, in_mode
from schuss.optim.parts import flattened, unflatten_into
from schuss.train.data.examples import checked_examples
from schuss.train.data.weighting import normalised
from schuss.train.problem import LossFunction, TrainingProblem
from schuss.train.step.full_batch import Objective, gradients

_FEW_WEIGHTS = 20  # up to here, the whole Hessian takes no more products than Lanczos iteration


def curvature(model: Module, x: Any, y: Any, *, loss: LossFunction, batch_size: int = 256) -> float:
    """The gradient's local Lipschitz constant `L`: the largest magnitude among the Hessian's eigenvalues.

    Full-batch descent is stable here at rates below `2 / L`. The Hessian is that of the loss over all rows
    in the weights that are not frozen, in evaluation mode. `batch_size` only bounds the memory.
    """
    from scipy.sparse.linalg import LinearOperator, eigsh

    check_model(model)
    device, size = device_of(model), options.count("curvature", "batch_size", batch_size)
    examples = normalised(checked_examples(x, y, float_type(model), device=device), loss)
    problem = TrainingProblem(model, loss, examples, size, device=device)
    with in_mode(model, training=False):
        hessian = _Hessian(problem)
    if hessian.size <= _FEW_WEIGHTS:
        return float(np.abs(np.linalg.eigvalsh([hessian.times(axis) for axis in np.eye(hessian.size)])).max())
    start = hessian.times(np.random.default_rng(0).standard_normal(hessian.size))
    if not (scale := np.abs(start).max()):
        return 0.0
    # Scaled, since the solver's tolerance turns absolute for tiny eigenvalues.
    operator = LinearOperator((hessian.size,) * 2, lambda vector: hessian.times(vector) / scale, dtype=float)
    return float(scale * abs(eigsh(operator, 1, v0=start / scale, tol=1e-3, return_eigenvectors=False)[0]))


class _Hessian:
    def __init__(self, problem: TrainingProblem) -> None:
        weights = [weight for weight in problem.model.parameters() if weight.requires_grad]
        if not weights:
            raise ValueError("The model has no weights that are not frozen, so its loss has no curvature.")
        self.size = sum(weight.numel() for weight in weights)
        self._direction = [core.zeros_like(weight) for weight in weights]
        self._objective = Objective(problem, weights, self._product)

    def _product(self, loss: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(gradients(loss, weights, create_graph=True), self._direction, strict=True)
        return gradients(core.stack([(gradient * part).sum() for gradient, part in pairs]).sum(), weights)

    def times(self, vector: Array) -> Array:
        unflatten_into(self._direction, vector.ravel())
        self._objective.peek()
        if not np.isfinite(product := flattened(self._objective.derivatives)).all():
            raise ValueError("The loss's second derivatives are not finite at these weights.")
        return product
