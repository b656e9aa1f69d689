"""Activations. `inplace=True` overwrites the input as in PyTorch, but saves neither time nor memory."""

import math
from collections.abc import Callable
from functools import partial

from numpy.typing import DTypeLike

from schuss import core
from schuss.core import Tensor
from schuss.core.jit.warmup import accelerated
from schuss.nn import options
from schuss.nn.module import Module, Parameter

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
SELU_FLOOR = -_SELU_ALPHA * _SELU_SCALE


def _applied(formula: Callable[[Tensor], Tensor], input: Tensor, inplace: bool) -> Tensor:
    """In place, the formula reads a copy, which its gradient may need."""
    return input.copy_(formula(input.clone())) if inplace else formula(input)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return input.relu_() if inplace else core.relu(input)


@accelerated
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return _applied(lambda x: core.where(x > 0, x, x * negative_slope), input, inplace)


def rrelu(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    """`leaky_relu` with a random slope for each element in training, and else with their mean."""
    options.require(lower <= upper, "rrelu", "upper", f"at least lower = {lower}", upper)
    slope = lower + (upper - lower) * (core.rand_like(input) if training else 0.5)
    return _applied(lambda x: core.where(x > 0, x, x * slope), input, inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return _applied(lambda x: core.where(x >= 6, 6, core.relu(x)), input, inplace)


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    return _applied(lambda x: x.masked_fill(x <= threshold, value), input, inplace)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """`clamp`, but for having no gradient on the bounds."""
    options.require(min_val <= max_val, "hardtanh", "max_val", f"at least min_val = {min_val}", max_val)
    return _applied(
        lambda x: x.masked_fill(x <= min_val, min_val).masked_fill(x >= max_val, max_val), input, inplace
    )


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """A straight line from 0 at -3 to 1 at 3."""
    return _applied(lambda x: relu6(x + 3) * (1 / 6), input, inplace)


@accelerated
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    return _applied(lambda x: x * hardsigmoid(x), input, inplace)


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    return core.where(input.abs() <= lambd, 0, input)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    options.positive("softshrink", "lambd", lambd, or_zero=True)
    return core.where(input.abs() <= lambd, 0, input - input.sign() * lambd)


def tanhshrink(input: Tensor) -> Tensor:
    return input - core.tanh(input)


def softsign(input: Tensor) -> Tensor:
    return input / (1 + input.abs())


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half along `dim`, times the sigmoid of the second."""
    if input.size(dim) % 2:
        raise ValueError(f"The input has shape {input.shape}, whose axis {dim} has no two equal halves.")
    values, gates = input.chunk(2, dim)
    return values * core.sigmoid(gates)


@accelerated
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with a learned slope: one in all, or one for each channel along axis 1."""
    if weight.shape not in ((), (1,), input.shape[1:2]):
        raise ValueError(f"The input has shape {input.shape}, and the slopes {weight.shape}.")
    slope = weight.reshape(()) if weight.numel() == 1 else weight.reshape(-1, *[1] * (input.ndim - 2))
    return core.where(input > 0, input, input * slope)


def _elu(x: Tensor, alpha: float) -> Tensor:
    positive = x > 0
    return core.where(positive, x, alpha * core.expm1(core.where(positive, 0, x)))


@accelerated
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return _applied(lambda x: _elu(x, alpha), input, inplace)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`elu` with a slope of 1 on both sides of 0."""
    options.require(alpha != 0, "celu", "alpha", "other than 0", alpha)
    return _applied(
        lambda x: core.where(x > 0, x, alpha * core.expm1(x.clamp(max=0) / alpha)), input, inplace
    )


@accelerated
def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """`elu` scaled so that a standard normal input keeps its mean and variance."""
    return _applied(lambda x: _SELU_SCALE * _elu(x, _SELU_ALPHA), input, inplace)


def _gated_slope(x: Tensor, gate: Tensor, logit_slope: Tensor | None = None) -> Tensor:
    """The derivative of `x * gate`, where the gate is the sigmoid of `x` or of a function with that slope."""
    growth = gate * (1 - gate) * x
    return gate + (growth if logit_slope is None else growth * logit_slope)


@accelerated
@core.custom_gradient(lambda g, y, x: g * _gated_slope(x, core.sigmoid(x)))
def _silu(x: Tensor) -> Tensor:
    return x * core.sigmoid(x)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)`."""
    return _applied(_silu, input, inplace)


def _normal_cdf(x: Tensor) -> Tensor:
    return 0.5 + 0.5 * core.erf(x * math.sqrt(0.5))


@core.custom_gradient(lambda g, y, x: g * (_normal_cdf(x) + x * core.exp(x * x * -0.5) * math.tau**-0.5))
def _gelu(x: Tensor) -> Tensor:
    return x * _normal_cdf(x)


def _tanh_gate(x: Tensor) -> Tensor:
    """`(1 + tanh(u)) / 2`, in the cheaper form `sigmoid(2u)`."""
    return core.sigmoid(x * (x * x * _GELU_CUBIC + _GELU_LINEAR))


@core.custom_gradient(
    lambda g, y, x: g * _gated_slope(x, _tanh_gate(x), x * x * (3 * _GELU_CUBIC) + _GELU_LINEAR)
)
def _tanh_gelu(x: Tensor) -> Tensor:
    return x * _tanh_gate(x)


_GELUS = {"none": _gelu, "tanh": _tanh_gelu}


@accelerated
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution function of `x`, exactly or in its `"tanh"` approximation."""
    return _GELUS[options.choice("gelu", "approximate", approximate, _GELUS)](input)


@core.custom_gradient(lambda g, y, x: g * core.sigmoid(x))
def _softplus(x: Tensor) -> Tensor:
    return core.maximum(x, 0) + core.log1p(core.exp(-core.abs(x)))


@accelerated
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta` without overflow, or `x` where `beta * x` is above `threshold`."""
    smooth = _softplus(input) if beta == 1 else _softplus(input * beta) * (1 / beta)
    is_rounding = threshold >= 20  # there the two agree to 10⁻¹⁰
    return smooth if is_rounding else core.where(input * beta > threshold, input, smooth)


def logsigmoid(input: Tensor) -> Tensor:
    return -_softplus(-input)


@accelerated
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return _applied(lambda x: x * core.tanh(_softplus(x)), input, inplace)


relu_, leaky_relu_, rrelu_, threshold_, hardtanh_, elu_, celu_, selu_ = (
    partial(function, inplace=True)
    for function in (relu, leaky_relu, rrelu, threshold, hardtanh, elu, celu, selu)
)


def softmax(input: Tensor, dim: int | None = None, *, dtype: DTypeLike | None = None) -> Tensor:
    return core.softmax(input if dtype is None else input.to(dtype), _class_axis(input, dim))


def softmin(input: Tensor, dim: int | None = None, *, dtype: DTypeLike | None = None) -> Tensor:
    return softmax(-input, dim, dtype=dtype)


def log_softmax(input: Tensor, dim: int | None = None, *, dtype: DTypeLike | None = None) -> Tensor:
    return core.log_softmax(input if dtype is None else input.to(dtype), _class_axis(input, dim))


def _class_axis(input: Tensor, dim: int | None) -> int:
    """PyTorch's guess for three axes is the first, which is nearly always the batch."""
    if dim is None and input.ndim == 3:
        raise ValueError(f"The input has shape {input.shape}, so pass dim to say which axis sums to 1.")
    return int(input.ndim > 1) if dim is None else dim


def gumbel_softmax(logits: Tensor, tau: float = 1.0, hard: bool = False, *, dim: int = -1) -> Tensor:
    """A differentiable draw of a class. If `hard` it is one-hot, with the gradient of the soft draw."""
    uniform = core.rand_like(logits).clamp(min=core.finfo(logits.dtype).eps / 4)
    soft = core.softmax((logits - core.log(-core.log(uniform))) / tau, dim)
    if not hard:
        return soft
    return core.zeros_like(soft).scatter(dim, soft.argmax(dim, keepdim=True), 1) + (soft - soft.detach())


class _AllowsInplace(Module):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace


class ReLU(_AllowsInplace):
    def forward(self, input: Tensor) -> Tensor:
        return relu(input, self.inplace)


class ReLU6(_AllowsInplace):
    def forward(self, input: Tensor) -> Tensor:
        return relu6(input, self.inplace)


class SiLU(_AllowsInplace):
    def forward(self, input: Tensor) -> Tensor:
        return silu(input, self.inplace)


class Mish(_AllowsInplace):
    def forward(self, input: Tensor) -> Tensor:
        return mish(input, self.inplace)


class Sigmoid(Module):
    def forward(self, input: Tensor) -> Tensor:
        return core.sigmoid(input)


class Tanh(Module):
    def forward(self, input: Tensor) -> Tensor:
        return core.tanh(input)


class LeakyReLU(Module):
    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__()
        self.negative_slope, self.inplace = negative_slope, inplace

    def forward(self, input: Tensor) -> Tensor:
        return leaky_relu(input, self.negative_slope, self.inplace)


class PReLU(Module):
    _first_slope = 0.25

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        super().__init__()
        self.num_parameters = options.count(self, "num_parameters", num_parameters)
        self._first_slope = init
        self.weight = Parameter(core.full(self.num_parameters, float(init)))

    def reset_parameters(self) -> None:
        self.weight.detach().fill_(self._first_slope)

    def forward(self, input: Tensor) -> Tensor:
        return prelu(input, self.weight)


class ELU(Module):
    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self.alpha, self.inplace = alpha, inplace

    def forward(self, input: Tensor) -> Tensor:
        return elu(input, self.alpha, self.inplace)


class GELU(Module):
    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = options.choice(self, "approximate", approximate, _GELUS)

    def forward(self, input: Tensor) -> Tensor:
        return gelu(input, self.approximate)


class Softplus(Module):
    threshold = 20.0

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__()
        self.beta, self.threshold = options.positive(self, "beta", beta), threshold

    def forward(self, input: Tensor) -> Tensor:
        return softplus(input, self.beta, self.threshold)


class SELU(_AllowsInplace):
    def forward(self, input: Tensor) -> Tensor:
        return selu(input, self.inplace)


class Hardsigmoid(_AllowsInplace):
    def forward(self, input: Tensor) -> Tensor:
        return hardsigmoid(input, self.inplace)


class Hardswish(_AllowsInplace):
    def forward(self, input: Tensor) -> Tensor:
        return hardswish(input, self.inplace)


class LogSigmoid(Module):
    def forward(self, input: Tensor) -> Tensor:
        return logsigmoid(input)


class Softsign(Module):
    def forward(self, input: Tensor) -> Tensor:
        return softsign(input)


class Tanhshrink(Module):
    def forward(self, input: Tensor) -> Tensor:
        return tanhshrink(input)


class CELU(_AllowsInplace):
    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = alpha

    def forward(self, input: Tensor) -> Tensor:
        return celu(input, self.alpha, self.inplace)


class RReLU(_AllowsInplace):
    def __init__(self, lower: float = 1 / 8, upper: float = 1 / 3, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.lower, self.upper = lower, upper

    def forward(self, input: Tensor) -> Tensor:
        return rrelu(input, self.lower, self.upper, self.training, self.inplace)


class Hardtanh(_AllowsInplace):
    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.min_val, self.max_val = min_val, max_val

    def forward(self, input: Tensor) -> Tensor:
        return hardtanh(input, self.min_val, self.max_val, self.inplace)


class Threshold(_AllowsInplace):
    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.threshold, self.value = threshold, value

    def forward(self, input: Tensor) -> Tensor:
        return threshold(input, self.threshold, self.value, self.inplace)


class _Shrink(Module):
    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__()
        self.lambd = lambd


class Hardshrink(_Shrink):
    def forward(self, input: Tensor) -> Tensor:
        return hardshrink(input, self.lambd)


class Softshrink(_Shrink):
    def forward(self, input: Tensor) -> Tensor:
        return softshrink(input, self.lambd)


class GLU(Module):
    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        return glu(input, self.dim)


class Softmax2d(Module):
    """Over the channels of each pixel."""

    def forward(self, input: Tensor) -> Tensor:
        return softmax(input, -3)


class _AlongAxis(Module):
    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        self.dim = dim


class Softmax(_AlongAxis):
    def forward(self, input: Tensor) -> Tensor:
        return softmax(input, self.dim)


class LogSoftmax(_AlongAxis):
    def forward(self, input: Tensor) -> Tensor:
        return log_softmax(input, self.dim)


class Softmin(_AlongAxis):
    def forward(self, input: Tensor) -> Tensor:
        return softmin(input, self.dim)
