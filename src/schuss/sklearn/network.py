"""The perceptron as tensor code, with its weights laid out as `coefs_` and `intercepts_`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from schuss import core, nn
from schuss.core import Tensor
from schuss.core.jit.warmup import on_numpy
from schuss.ir.primitives import Array, DType
from schuss.nn import functional as F

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "logistic": core.sigmoid,
    "tanh": core.tanh,
    "relu": core.relu,
}
_PREDICTED_ROWS = 2048  # at a time, so that the hidden layers' memory does not grow with the data


def _half_poisson_deviance(log_rate: Tensor, count: Tensor) -> Tensor:
    least = count - count * core.log(core.where(count > 0, count, 1))
    return F.poisson_nll_loss(log_rate, count, reduction="none") - least


# The loss at each output, by the name of the activation that goes with it. It is given the logits.
_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "identity": lambda output, y: F.mse_loss(output, y, reduction="none") * 0.5,
    "exp": _half_poisson_deviance,
    "logistic": lambda output, y: F.binary_cross_entropy_with_logits(output, y, reduction="none"),
    "softmax": lambda output, y: F.cross_entropy(output, y, reduction="none").unsqueeze(1),
}


class Weights(NamedTuple):
    coefs: list[Array]
    intercepts: list[Array]

    @classmethod
    def drawn(cls, widths: Sequence[int], activation: str, random: np.random.RandomState) -> "Weights":
        """Glorot's uniform weights. A seed gives the same ones as it does in scikit-learn."""
        coefs, intercepts = [], []
        for fan_in, fan_out in itertools.pairwise(widths):
            bound = np.sqrt((2 if activation == "logistic" else 6) / (fan_in + fan_out))
            coefs.append(random.uniform(-bound, bound, (fan_in, fan_out)))
            intercepts.append(random.uniform(-bound, bound, fan_out))
        return cls(coefs, intercepts)

    def copied(self, dtype: DType) -> "Weights":
        return Weights(*([np.array(each, dtype, order="C") for each in part] for part in self))

    def logits(self, x: Any, activation: str) -> Array:
        """The last layer's values, before its activation. It runs eagerly, so predicting never compiles."""
        dtype = np.result_type(x.dtype, self.coefs[0])
        coefs, intercepts = ([core.as_tensor(each, dtype) for each in part] for part in self)
        first, blocks = coefs[0].numpy(), []
        for start in range(0, x.shape[0], _PREDICTED_ROWS):
            product = core.from_numpy(x[start : start + _PREDICTED_ROWS] @ first)  # `x` may be sparse
            blocks.append(_propagate(product, coefs, intercepts, activation).numpy())
        return np.concatenate(blocks)


class Design(NamedTuple):
    """All that shapes the compiled step, apart from the sizes and the solver."""

    activation: str
    out_activation: str
    dropout: float
    reports_mean: bool  # whether the loss's value is the mean over outputs; its gradient is the sum's


class Network(nn.Module):
    def __init__(self, weights: Weights, design: Design) -> None:
        super().__init__()
        self.design = design
        self.coefs = nn.ParameterList(map(nn.Parameter, weights.coefs))
        self.intercepts = nn.ParameterList(map(nn.Parameter, weights.intercepts))
        self.alpha = core.zeros((), dtype=core.float64)  # a tensor, so that no value of it compiles anew

    def forward(self, x: Tensor) -> Tensor:
        coefs, intercepts = list(self.coefs), list(self.intercepts)
        return _propagate(x @ coefs[0], coefs, intercepts, self.design.activation, self.design.dropout)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        """Each row's loss, with its share of the batch's penalty `½ α‖W‖²`."""
        terms = _LOSSES[self.design.out_activation](output, target)
        rows = terms.sum(1)
        if self.design.reports_mean and terms.shape[1] > 1:
            rows = terms.mean(1).detach() + (rows - rows.detach())
        squares = sum(coef.square().sum() for coef in self.coefs)
        return rows + (self.alpha * (0.5 / rows.shape[0])).to(rows.dtype) * squares

    def weights(self) -> Weights:
        """Views of the parameters' memory, or copies if that is on the GPU."""
        return Weights(*([each.numpy(force=True) for each in part] for part in (self.coefs, self.intercepts)))

    def load(self, weights: Weights) -> None:
        for own, given in zip([*self.coefs, *self.intercepts], itertools.chain(*weights), strict=True):
            own.detach().copy_(core.as_tensor(given))


@on_numpy()  # so that the seed alone decides the bits
def _propagate(
    product: Tensor,
    coefs: Sequence[Tensor],
    intercepts: Sequence[Tensor],
    activation: str,
    dropout: float = 0.0,
) -> Tensor:
    """The logits, from the product of the input and the first layer's weights."""
    values = product + intercepts[0]
    for coef, intercept in zip(coefs[1:], intercepts[1:], strict=True):
        values = F.dropout(ACTIVATIONS[activation](values), dropout) @ coef + intercept
    return values
