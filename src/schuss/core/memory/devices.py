"""The names of the places where tensors live: "cpu" and "cuda"."""

from numpy.typing import DTypeLike

from schuss.core.base import DEVICES, Device, TensorBase
from schuss.core.dtypes import NAMED_TYPES, as_dtype
from schuss.ir.arrays import cupy
from schuss.ir.primitives import DType

_DEVICE_NAMES = ("cpu", "cuda", "0", "gpu", "meta", "mps", "xpu")


def device(name: object = None) -> Device:
    """The device of this name. Raises `DeviceError` if it cannot be used."""
    if name is None or str(name) in ("cpu", "cpu:0"):
        return DEVICES["cpu"]
    if str(name) not in ("cuda", "cuda:0", "0"):
        raise ValueError(
            f"The devices are 'cpu' and 'cuda', not {name!r}. CUDA_VISIBLE_DEVICES picks among GPUs."
        )
    cupy()
    return DEVICES["cuda"]


_checked = device  # `destination` has an argument of that name


def destination(
    target: DTypeLike | TensorBase | None = None,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
    non_blocking: bool = False,
    memory_format: object = None,
) -> tuple[str | None, DType | None]:
    """The device and the type that the arguments of `to` ask for. The other two are hints, and unused."""
    if isinstance(target, TensorBase):
        return target.device, target.dtype
    if isinstance(target, type) and str(target) in NAMED_TYPES:  # such as `FloatTensor`
        device, dtype = NAMED_TYPES[str(target)]
    elif isinstance(target, int | str) and str(target).partition(":")[0] in _DEVICE_NAMES:
        device = str(target)
    elif target is not None:
        dtype = target
    return None if device is None else _checked(device), None if dtype is None else as_dtype(dtype)
