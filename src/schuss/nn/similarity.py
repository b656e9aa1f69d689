"""Comparing vectors: distances, cosines and learned bilinear forms."""

import numpy as np

from schuss import core
from schuss.core import Tensor
from schuss.core.jit.warmup import accelerated
from schuss.nn import init, options
from schuss.nn.module import Module, Parameter


@accelerated
def normalize(input: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Tensor:
    """Scale the vectors along `dim` to a norm of 1."""
    return input / core.maximum(input.norm(p, dim, keepdim=True), eps)


@accelerated
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    x1, x2 = core.broadcast_tensors(x1, x2)
    return (normalize(x1, 2, dim, eps) * normalize(x2, 2, dim, eps)).sum(dim)


def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """The norm of `x1 - x2 + eps` along the last axis."""
    return (x1 - x2 + eps).norm(p, -1, keepdim=keepdim)


def pdist(input: Tensor, p: float = 2) -> Tensor:
    """The distance of each row from each later one."""
    if input.ndim != 2:
        raise ValueError(f"The input has shape {input.shape}, but must be (N, features).")
    earlier, later = (core.take_rows(input, core.tensor(rows)) for rows in np.triu_indices(len(input), 1))
    return pairwise_distance(earlier, later, p, eps=0)


@accelerated
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input1 @ weight[o] @ input2 + bias[o]` for each output `o`."""
    if input1.shape[:-1] != input2.shape[:-1] or weight.shape[1:] != (*input1.shape[-1:], *input2.shape[-1:]):
        raise ValueError(
            f"Inputs of shapes {input1.shape} and {input2.shape} do not fit a weight of {weight.shape}."
        )
    output = core.einsum("...oj,...j->...o", core.einsum("...i,oij->...oj", input1, weight), input2)
    return output if bias is None else output + bias


class Bilinear(Module):
    def __init__(self, in1_features: int, in2_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.in1_features = options.count(self, "in1_features", in1_features)
        self.in2_features = options.count(self, "in2_features", in2_features)
        self.out_features = options.count(self, "out_features", out_features)
        self.weight = Parameter(core.zeros(out_features, in1_features, in2_features))
        self.bias = Parameter(core.zeros(out_features)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.reset_affine(self.weight, self.bias)

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return bilinear(input1, input2, self.weight, self.bias)


class CosineSimilarity(Module):
    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        super().__init__()
        self.dim, self.eps = dim, eps

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return cosine_similarity(x1, x2, self.dim, self.eps)


class PairwiseDistance(Module):
    def __init__(self, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> None:
        super().__init__()
        self.norm, self.eps, self.keepdim = p, eps, keepdim

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return pairwise_distance(x1, x2, self.norm, self.eps, self.keepdim)
