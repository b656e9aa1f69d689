"""Backpropagation, under PyTorch's names."""

from schuss.core.autograd import functional
from schuss.core.autograd.checking import gradcheck, gradgradcheck
from schuss.core.autograd.engine import backward, grad, tape_of, zero_grad
from schuss.core.autograd.function import Context, Function

__all__ = [
    "Context",
    "Function",
    "backward",
    "functional",
    "grad",
    "gradcheck",
    "gradgradcheck",
    "tape_of",
    "zero_grad",
]
