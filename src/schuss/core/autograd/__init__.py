"""Backpropagation, under PyTorch's names."""

from schuss.core.autograd.engine import Context, Function, backward, grad, tape_of, zero_grad

__all__ = ["Context", "Function", "backward", "grad", "tape_of", "zero_grad"]
