"""Dropout. Survivors are scaled up in training, so that evaluation needs no correction."""

from schuss import core
from schuss.core import Tensor
from schuss.ir.primitives import Shape
from schuss.nn import options
from schuss.nn.module import Module


def _drop(input: Tensor, mask_shape: Shape, p: float, training: bool, inplace: bool) -> Tensor:
    if options.share("dropout", "p", p) == 0 or not training:
        return input
    kept = core.random.keep_mask(mask_shape, 1 - p, device=input.device)
    output = core.where(kept, input * (1 / (1 - p) if p < 1 else 0.0), 0)
    return input.copy_(output) if inplace else output


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`."""
    return _drop(input, input.shape, p, training, inplace)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each whole channel of `(N, C, H, W)` with probability `p`."""
    if input.ndim != 4:
        raise ValueError(f"The input has shape {input.shape}, but dropping channels needs (N, C, H, W).")
    return _drop(input, (*input.shape[:2], 1, 1), p, training, inplace)


class Dropout(Module):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        self.p, self.inplace = options.share(self, "p", p), inplace

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training, self.inplace)


class Dropout2d(Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout2d(input, self.p, self.training, self.inplace)
