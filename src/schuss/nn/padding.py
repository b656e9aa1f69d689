"""Layers that pad the last axes. `padding` is one width for all sides, or the widths that `pad` takes."""

from schuss.core import Tensor
from schuss.nn import options
from schuss.nn.module import Module
from schuss.nn.options import Sizes
from schuss.nn.shapes import pad


class _Pad(Module):
    _axes: int
    _mode = "constant"
    value: float = 0

    def __init__(self, padding: Sizes) -> None:
        super().__init__()
        self.padding = options.sizes(self, "padding", padding, 2 * self._axes, least=None)

    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, self._mode, self.value)


class _ConstantPad(_Pad):
    def __init__(self, padding: Sizes, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ZeroPad1d(_Pad):
    _axes = 1


class ZeroPad2d(_Pad):
    _axes = 2


class ZeroPad3d(_Pad):
    _axes = 3


class ConstantPad1d(_ConstantPad):
    _axes = 1


class ConstantPad2d(_ConstantPad):
    _axes = 2


class ConstantPad3d(_ConstantPad):
    _axes = 3


class ReflectionPad1d(_Pad):
    _axes, _mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    _axes, _mode = 2, "reflect"


class ReflectionPad3d(_Pad):
    _axes, _mode = 3, "reflect"


class ReplicationPad1d(_Pad):
    _axes, _mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    _axes, _mode = 2, "replicate"


class ReplicationPad3d(_Pad):
    _axes, _mode = 3, "replicate"


class CircularPad1d(_Pad):
    _axes, _mode = 1, "circular"


class CircularPad2d(_Pad):
    _axes, _mode = 2, "circular"


class CircularPad3d(_Pad):
    _axes, _mode = 3, "circular"
