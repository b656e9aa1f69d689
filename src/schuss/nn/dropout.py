"""Dropout. Survivors are scaled up in training, so that evaluation needs no correction."""

from schuss import core
from schuss.core import Tensor
from schuss.core.jit.warmup import accelerated
from schuss.ir.primitives import Shape
from schuss.nn import options
from schuss.nn.activations import SELU_FLOOR
from schuss.nn.module import Module
from schuss.nn.windows import check_layout


@accelerated
def _drop(input: Tensor, mask_shape: Shape, p: float, training: bool, inplace: bool) -> Tensor:
    if options.share("dropout", "p", p) == 0 or not training:
        return input
    kept = core.random.keep_mask(mask_shape, 1 - p, device=input.device)
    output = core.where(kept, input * (1 / (1 - p) if p < 1 else 0.0), 0)
    return input.copy_(output) if inplace else output


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`."""
    return _drop(input, input.shape, p, training, inplace)


def _channels(input: Tensor, axes: int) -> Shape:
    """The shape of a mask with one element for each channel."""
    return (*input.shape[:-axes], *[1] * axes)


def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each whole channel of `(N, C, L)` or `(C, L)` with probability `p`."""
    check_layout(input, 1)
    return _drop(input, _channels(input, 1), p, training, inplace)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """For `(N, C, H, W)`. As in PyTorch, the first two axes are `(N, C)` however many follow."""
    return _drop(input, _per_feature(input), p, training, inplace)


def dropout3d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    check_layout(input, 3)
    return _drop(input, _channels(input, 3), p, training, inplace)


def _per_feature(input: Tensor) -> Shape:
    if input.ndim < 2:
        raise ValueError(f"The input has shape {input.shape}, but dropping channels needs (N, C, ...).")
    return (*input.shape[:2], *[1] * (input.ndim - 2))


def _saturate(input: Tensor, mask_shape: Shape, p: float, training: bool, inplace: bool) -> Tensor:
    """Dropped elements take SELU's floor, and an affine map restores a mean of 0 and a variance of 1."""
    if options.share("alpha_dropout", "p", p) in (0, 1) or not training:
        return _drop(input, mask_shape, p, training, inplace)
    kept = core.random.keep_mask(mask_shape, 1 - p, device=input.device)
    output = (core.where(kept, input, SELU_FLOOR) - p * SELU_FLOOR) * (
        (1 - p) * (1 + p * SELU_FLOOR**2)
    ) ** -0.5
    return input.copy_(output) if inplace else output


def alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """Dropout for networks of SELUs."""
    return _saturate(input, input.shape, p, training, inplace)


def feature_alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    return _saturate(input, _per_feature(input), p, training, inplace)


class Dropout(Module):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        self.p, self.inplace = options.share(self, "p", p), inplace

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training, self.inplace)


class Dropout1d(Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout1d(input, self.p, self.training, self.inplace)


class Dropout2d(Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout2d(input, self.p, self.training, self.inplace)


class Dropout3d(Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout3d(input, self.p, self.training, self.inplace)


class AlphaDropout(Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return alpha_dropout(input, self.p, self.training, self.inplace)


class FeatureAlphaDropout(Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return feature_alpha_dropout(input, self.p, self.training, self.inplace)
