"""Activations. `inplace=True` overwrites the input as in PyTorch, but saves neither time nor memory."""

import math

from schuss import core
from schuss.core import Tensor
from schuss.nn import options
from schuss.nn.module import Module, Parameter

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return input.relu_() if inplace else core.relu(input)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    if inplace:
        return input.copy_(leaky_relu(input.clone(), negative_slope))
    return core.where(input > 0, input, input * negative_slope)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    if inplace:
        return input.copy_(relu6(input.clone()))
    return core.where(input >= 6, 6, core.relu(input))


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with a learned slope: one in all, or one for each channel along axis 1."""
    if weight.shape not in ((), (1,), input.shape[1:2]):
        raise ValueError(f"The input has shape {input.shape}, and the slopes {weight.shape}.")
    slope = weight.reshape(()) if weight.numel() == 1 else weight.reshape(-1, *[1] * (input.ndim - 2))
    return core.where(input > 0, input, input * slope)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    if inplace:
        return input.copy_(elu(input.clone(), alpha))
    positive = input > 0
    return core.where(positive, input, alpha * core.expm1(core.where(positive, 0, input)))


def _gated_slope(x: Tensor, gate: Tensor, logit_slope: Tensor | None = None) -> Tensor:
    """The derivative of `x * gate`, where the gate is the sigmoid of `x` or of a function with that slope."""
    growth = gate * (1 - gate) * x
    return gate + (growth if logit_slope is None else growth * logit_slope)


@core.custom_gradient(lambda g, y, x: g * _gated_slope(x, core.sigmoid(x)))
def _silu(x: Tensor) -> Tensor:
    return x * core.sigmoid(x)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)`."""
    return input.copy_(_silu(input.clone())) if inplace else _silu(input)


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


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution function of `x`, exactly or in its `"tanh"` approximation."""
    return _GELUS[options.choice("gelu", "approximate", approximate, _GELUS)](input)


@core.custom_gradient(lambda g, y, x: g * core.sigmoid(x))
def _softplus(x: Tensor) -> Tensor:
    return core.maximum(x, 0) + core.log1p(core.exp(-core.abs(x)))


def softplus(input: Tensor, beta: float = 1.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, without overflow."""
    return _softplus(input) if beta == 1 else _softplus(input * beta) * (1 / beta)


def logsigmoid(input: Tensor) -> Tensor:
    return -_softplus(-input)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return input.copy_(mish(input.clone())) if inplace else input * core.tanh(_softplus(input))


def softmax(input: Tensor, dim: int | None = None) -> Tensor:
    return core.softmax(input, _class_axis(input, dim))


def log_softmax(input: Tensor, dim: int | None = None) -> Tensor:
    return core.log_softmax(input, _class_axis(input, dim))


def _class_axis(input: Tensor, dim: int | None) -> int:
    if dim is None and input.ndim > 2:
        raise ValueError(f"The input has shape {input.shape}, so pass dim to say which axis sums to 1.")
    return -1 if dim is None else dim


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
    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        super().__init__()
        self.num_parameters = options.count(self, "num_parameters", num_parameters)
        self.weight = Parameter(core.full(self.num_parameters, float(init)))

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
    def __init__(self, beta: float = 1.0) -> None:
        super().__init__()
        self.beta = options.positive(self, "beta", beta)

    def forward(self, input: Tensor) -> Tensor:
        return softplus(input, self.beta)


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
