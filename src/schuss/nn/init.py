"""Starting values for weights. Each function fills its tensor in place and returns it.

With `n_in` inputs and `n_out` outputs to a unit, the variance is `1 / n_in` for LeCun, `2 / (n_in + n_out)`
for Glorot (Xavier) and `2 / n_in` for He (Kaiming).
"""

import math
from typing import Any

import numpy as np

from schuss import core
from schuss.core import Generator, Tensor
from schuss.nn import options

_LINEAR = ("linear", *(f"{kind}{axes}d" for kind in ("conv", "conv_transpose") for axes in (1, 2, 3)))
_GAINS = {**dict.fromkeys(_LINEAR, 1.0), "sigmoid": 1, "tanh": 5 / 3, "relu": 2**0.5, "selu": 3 / 4}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on the deviation that makes up for what an activation takes from the signal."""
    options.choice("calculate_gain", "nonlinearity", nonlinearity, [*_GAINS, "leaky_relu"])
    slope = 0.01 if param is None else param
    return _GAINS.get(nonlinearity, math.sqrt(2 / (1 + slope**2)))


def _assign(tensor: Tensor, values: Tensor | float) -> Tensor:
    with core.no_grad():
        return tensor.copy_(values)


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    """Under PyTorch's name, since layers that were copied from its `Linear` call it."""
    if tensor.ndim < 2:
        raise ValueError(
            f"A tensor of shape {tensor.shape} has no fan-in and fan-out: a weight has two axes or more. "
            "For a bias, use nn.init.zeros_."
        )
    outputs, inputs, *kernel = tensor.shape
    return max(inputs * math.prod(kernel), 1), max(outputs * math.prod(kernel), 1)


def _calculate_correct_fan(tensor: Tensor, mode: str) -> int:
    options.choice("He initialisation", "mode", mode, ("fan_in", "fan_out"))
    return _calculate_fan_in_and_fan_out(tensor)[mode == "fan_out"]


def constant_(tensor: Tensor, val: float) -> Tensor:
    return _assign(tensor, val)


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 1)


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> Tensor:
    options.require(a <= b, "uniform_", "b", f"at least a = {a}", b)
    with core.no_grad():
        return tensor.uniform_(a, b, generator=generator)


def normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> Tensor:
    options.positive("normal_", "std", std, or_zero=True)
    with core.no_grad():
        return tensor.normal_(mean, std, generator=generator)


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Normal, with every value between `a` and `b`."""
    from scipy.stats import truncnorm

    options.positive("trunc_normal_", "std", std)
    options.require(a < b, "trunc_normal_", "b", f"above a = {a}", b)
    shares = core.rand(tensor.shape, generator=generator, dtype=core.float64).numpy()
    return _assign(tensor, core.tensor(truncnorm.ppf(shares, (a - mean) / std, (b - mean) / std, mean, std)))


def _uniform_with_deviation(tensor: Tensor, std: float, generator: Generator | None) -> Tensor:
    return uniform_(tensor, -math.sqrt(3) * std, math.sqrt(3) * std, generator)


def _glorot(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_calculate_fan_in_and_fan_out(tensor)))


def _he(tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    return calculate_gain(nonlinearity, slope) / math.sqrt(_calculate_correct_fan(tensor, mode))


def lecun_uniform_(tensor: Tensor) -> Tensor:
    return kaiming_uniform_(tensor, nonlinearity="linear")


def lecun_normal_(tensor: Tensor) -> Tensor:
    return kaiming_normal_(tensor, nonlinearity="linear")


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    return _uniform_with_deviation(tensor, _glorot(tensor, gain), generator=generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    return normal_(tensor, std=_glorot(tensor, gain), generator=generator)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    return _uniform_with_deviation(tensor, _he(tensor, a, mode, nonlinearity), generator=generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    return normal_(tensor, std=_he(tensor, a, mode, nonlinearity), generator=generator)


def orthogonal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Orthonormal rows, or columns if they are fewer. Axes after the first count as one."""
    rows, columns = tensor.shape[0], _calculate_fan_in_and_fan_out(tensor)[0]
    q, r = np.linalg.qr(
        core.randn(max(rows, columns), min(rows, columns), generator=generator, dtype=core.float64).numpy()
    )
    q *= gain * np.sign(np.diag(r))  # QR's choice of signs would favour some matrices
    return _assign(tensor, core.tensor(q.T if rows < columns else q).reshape(tensor.shape))


def eye_(tensor: Tensor) -> Tensor:
    options.require(tensor.ndim == 2, "eye_", "the tensor's shape", "a matrix's", tensor.shape)
    return _assign(tensor, core.eye(*tensor.shape))


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """A convolution's weight that passes on as many channels of each group as it can."""
    options.require(tensor.ndim > 2, "dirac_", "the tensor's shape", "a convolution's", tensor.shape)
    outputs, inputs, *kernel = tensor.shape
    each = outputs // options.divisor("dirac_", "groups", groups, outputs)
    values: Any = np.zeros(tensor.shape)
    values[:, :, *(size // 2 for size in kernel)] = np.tile(np.eye(each, inputs), (groups, 1))
    return _assign(tensor, core.tensor(values))


def sparse_(tensor: Tensor, sparsity: float, std: float = 0.01, generator: Generator | None = None) -> Tensor:
    """Normal, with the share `sparsity` of each column zero."""
    options.require(tensor.ndim == 2, "sparse_", "the tensor's shape", "a matrix's", tensor.shape)
    zeros = math.ceil(options.share("sparse_", "sparsity", sparsity) * len(tensor))
    ranks = core.rand(tensor.shape, generator=generator).argsort(0)
    return _assign(tensor, core.where(ranks < zeros, 0, normal_(tensor, 0, std, generator).detach()))


def reset_affine(weight: Tensor, bias: Tensor | None) -> None:
    """The layers' default: Glorot's uniform weights and a zero bias."""
    xavier_uniform_(weight)
    if bias is not None:
        zeros_(bias)


glorot_uniform_, glorot_normal_ = xavier_uniform_, xavier_normal_
he_uniform_, he_normal_ = kaiming_uniform_, kaiming_normal_

# PyTorch's older spellings
uniform, normal, constant, eye, orthogonal = uniform_, normal_, constant_, eye_, orthogonal_
xavier_uniform, xavier_normal = xavier_uniform_, xavier_normal_
kaiming_uniform, kaiming_normal = kaiming_uniform_, kaiming_normal_
