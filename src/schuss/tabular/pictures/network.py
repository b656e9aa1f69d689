"""MobileNetV3-Large (Howard and others, 2019) without its classifier. Its keys are timm's."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from schuss import core, nn
from schuss.core import Tensor
from schuss.nn import functional as F
from schuss.tabular.stored import require

_MEANS, _DEVIATIONS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet's colours
_STEM, _LAST, _HEAD = 16, 960, 1280  # channels


class _Stage(NamedTuple):
    expansions: list[int]  # the channels within each block
    outputs: int
    kernel: int
    stride: int
    activation: Callable[[Tensor], Tensor]
    squeezes: bool
    grid: int = 0  # the cells along a side, over which its output is averaged for the features


_STAGES = [
    _Stage([64, 72], 24, 3, 2, F.relu, False),
    _Stage([72, 120, 120], 40, 5, 2, F.relu, True, grid=4),
    _Stage([240, 200, 184, 184], 80, 3, 2, F.hardswish, False),
    _Stage([480, 672], 112, 3, 1, F.hardswish, True, grid=2),
    _Stage([672, 960, 960], 160, 5, 2, F.hardswish, True),
]
FEATURES = sum(each.expansions[0] + each.grid**2 * each.outputs for each in _STAGES) + _LAST + _HEAD
STRIDE = 32  # a side is a multiple of it


def _conv(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


class _FrozenBatchNorm(nn.BatchNorm2d):
    """It keeps ImageNet's statistics, so that fine-tuning starts from the very features that were scored."""

    def forward(self, input: Tensor) -> Tensor:
        return F.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias)


class _SqueezeExcite(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        squeezed = -(-channels // 32) * 8
        self.conv_reduce, self.conv_expand = (
            nn.Conv2d(channels, squeezed, 1),
            nn.Conv2d(squeezed, channels, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * F.hardsigmoid(self.conv_expand(F.relu(self.conv_reduce(x.mean((2, 3), keepdim=True)))))


class _Separable(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv_dw, self.bn1 = _conv(channels, channels, 3, groups=channels), _FrozenBatchNorm(channels)
        self.conv_pw, self.bn2 = _conv(channels, channels), _FrozenBatchNorm(channels)

    def forward(self, x: Tensor) -> Tensor:
        branch: Tensor = self.bn2(self.conv_pw(F.relu(self.bn1(self.conv_dw(x)))))
        return x + branch


class _InvertedResidual(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, stage: _Stage) -> None:
        super().__init__()
        self.activation = stage.activation
        self.conv_pw, self.bn1 = _conv(inputs, width), _FrozenBatchNorm(width)
        self.conv_dw, self.bn2 = _conv(width, width, stage.kernel, stride, width), _FrozenBatchNorm(width)
        self.se = _SqueezeExcite(width) if stage.squeezes else nn.Identity()
        self.conv_pwl, self.bn3 = _conv(width, stage.outputs), _FrozenBatchNorm(stage.outputs)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the mean of each expanded channel."""
        wide = self.activation(self.bn2(self.conv_dw(self.activation(self.bn1(self.conv_pw(x))))))
        output = self.bn3(self.conv_pwl(self.se(wide)))
        return x + output if x.shape[1] == output.shape[1] else output, wide.mean((2, 3))


class _Pointwise(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv, self.bn1 = _conv(inputs, outputs), _FrozenBatchNorm(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return F.hardswish(self.bn1(self.conv(x)))


class MobileNet(nn.Module):
    """Maps bytes (pictures, height, width, 3) to (pictures, FEATURES).

    The last layer knows ImageNet's objects, wherever they are. Other pictures are told apart by textures and
    by where things lie, so each stage's first block has a say too, and two stages' outputs on coarse grids.
    """

    def __init__(self) -> None:
        super().__init__()
        self.conv_stem, self.bn1 = _conv(3, _STEM, 3, 2), _FrozenBatchNorm(_STEM)
        self.blocks, inputs = nn.ModuleList([nn.Sequential(_Separable(_STEM))]), _STEM
        for stage in _STAGES:
            first, *others = stage.expansions
            blocks = [_InvertedResidual(inputs, first, stage.stride, stage)]
            blocks += [_InvertedResidual(stage.outputs, each, 1, stage) for each in others]
            self.blocks.append(nn.ModuleList(blocks))
            inputs = stage.outputs
        self.blocks.append(nn.Sequential(_Pointwise(inputs, _LAST)))
        self.conv_head = nn.Conv2d(_LAST, _HEAD, 1)

    @classmethod
    def holding(cls, weights: Mapping[str, Tensor]) -> Self:
        """Other weights, such as the classifier's, are passed over."""
        with core.random.using(core.Generator(0)):  # leaves the user's own random numbers alone
            network = cls()
        own = network.state_dict()
        for name, blank in own.items():
            require(
                getattr(weights.get(name), "shape", None) == blank.shape, f"{name} is absent or misshapen"
            )
            require(np.isfinite(weights[name].numpy()).all(), f"{name} is not finite")
        network.load_state_dict({name: weights[name] for name in own})
        return network.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        x = (pixels.float() / 255 - core.tensor(_MEANS)) / core.tensor(_DEVIATIONS)
        blocks: list[Any] = list(self.blocks)
        first, *stages, last = blocks
        x, features = first(F.hardswish(self.bn1(self.conv_stem(x.permute(0, 3, 1, 2))))), []
        for stage, (opening, *others) in zip(_STAGES, stages, strict=True):
            x, means = opening(x)
            features.append(means)
            for block in others:
                x, _ = block(x)
            if stage.grid:
                features.append(F.adaptive_avg_pool2d(x, stage.grid).flatten(1))
        pooled = last(x).mean((2, 3), keepdim=True)
        return core.cat([*features, pooled.flatten(1), F.hardswish(self.conv_head(pooled)).flatten(1)], 1)
