"""Layers that take their number of inputs from their first call, or from a loaded state."""

from typing import Any, ClassVar

from schuss import core
from schuss.core import Tensor
from schuss.nn.convolution import Conv1d, Conv2d, Conv3d
from schuss.nn.linear import Linear
from schuss.nn.module import Module, Parameter
from schuss.nn.normalization import BatchNorm1d, BatchNorm2d, BatchNorm3d
from schuss.nn.upsampling import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d


class UninitializedParameter(Parameter):
    """Keeps a parameter's place, in an optimiser too, until its shape is known."""

    def copy_(self, *args: Any, **kwargs: Any) -> Tensor:
        raise ValueError("A lazy layer has no weights to set yet. Call the model on a batch first.")


class _Lazy(Module):
    """Takes the arguments of its second base class but the first, and in time becomes that class."""

    _channel: ClassVar[int] = 1  # the axis of the input that has the missing number

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._arguments = args, kwargs
        super().__init__(self._stand_in(*args, **kwargs), *args, **kwargs)  # type: ignore[call-arg]
        for tensor in self._saved().values():
            if tensor.ndim:
                tensor.data = tensor.new_zeros(0)
        for parameter in self.parameters():
            parameter.__class__ = UninitializedParameter

    def _stand_in(self, *args: Any, **kwargs: Any) -> int:
        """A number of inputs that every valid set of options allows."""
        return 1

    def _inputs_of(self, saved: Tensor) -> int:
        """The number of inputs that a saved weight or running mean tells of."""
        return saved.shape[-1]

    def _materialize(self, inputs: int) -> None:
        if core.tracing.active():
            raise core.tracing.refusal("A lazy layer's first call", "Call the model on a batch beforehand.")
        args, kwargs = vars(self).pop("_arguments")
        self.__class__ = type(self).__bases__[1]
        built = type(self)(inputs, *args, **kwargs)
        for name, tensor in self._saved().items():
            tensor.data = getattr(built, name).detach().to(tensor)
        for parameter in self.parameters():
            parameter.__class__ = Parameter
        for name in {"in_features", "in_channels", "num_features"} & vars(built).keys():
            setattr(self, name, inputs)

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._materialize(input.size(self._channel))
        return self.forward(input, *args, **kwargs)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *details: Any) -> None:
        super()._load_from_state_dict(state, prefix, *details)
        saved = state.get(f"{prefix}weight", state.get(f"{prefix}running_mean"))
        if saved is not None and 0 not in saved.shape:
            self._materialize(self._inputs_of(saved))


class _LazyFilters(_Lazy):
    groups: int
    _transposed: bool

    def _stand_in(self, out_channels: int, *args: Any, **kwargs: Any) -> int:
        return out_channels  # which the groups divide

    def _inputs_of(self, saved: Tensor) -> int:
        return saved.shape[0] if self._transposed else saved.shape[1] * self.groups


class LazyLinear(_Lazy, Linear):
    _channel = -1


class LazyConv1d(_LazyFilters, Conv1d):
    _channel = -2


class LazyConv2d(_LazyFilters, Conv2d):
    _channel = -3


class LazyConv3d(_LazyFilters, Conv3d):
    _channel = -4


class LazyConvTranspose1d(_LazyFilters, ConvTranspose1d):
    _channel = -2


class LazyConvTranspose2d(_LazyFilters, ConvTranspose2d):
    _channel = -3


class LazyConvTranspose3d(_LazyFilters, ConvTranspose3d):
    _channel = -4


class LazyBatchNorm1d(_Lazy, BatchNorm1d):
    pass


class LazyBatchNorm2d(_Lazy, BatchNorm2d):
    pass


class LazyBatchNorm3d(_Lazy, BatchNorm3d):
    pass
