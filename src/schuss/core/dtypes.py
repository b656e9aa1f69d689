"""Element types, and the type that an operation on mixed operands has."""

import functools
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from schuss.ir.primitives import DType

float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
uint8: DType = np.dtype(np.uint8)
uint32: DType = np.dtype(np.uint32)
uint64: DType = np.dtype(np.uint64)
boolean: DType = np.dtype(np.bool_)

SUPPORTED = frozenset({float32, float64, int32, int64, uint8, uint32, uint64, boolean})

_WIDER = {"f": float32, "i": int32, "u": int32}
_CATEGORY = {"b": 0, "u": 1, "i": 1, "f": 2}
_TORCH_NAMES = {
    float32: "Float",
    float64: "Double",
    int32: "Int",
    int64: "Long",
    uint8: "Byte",
    uint32: "UInt32",
    uint64: "UInt64",
    boolean: "Bool",
}


def as_dtype(dtype: DTypeLike) -> DType:
    result = np.dtype(dtype)
    if result not in SUPPORTED:
        raise TypeError(f"A tensor cannot hold {result}. Use float32, float64, int64, int32, uint8 or bool.")
    return result


def type_name(device: str, dtype: DType) -> str:
    return f"torch.{'cuda.' if device == 'cuda' else ''}{_TORCH_NAMES[dtype]}Tensor"


NAMED_TYPES = {type_name(device, dtype): (device, dtype) for device in ("cpu", "cuda") for dtype in SUPPORTED}


def holding(dtype: DType) -> DType:
    """The supported type that holds every value of an array's `dtype`."""
    native = dtype.newbyteorder("=")
    if native in SUPPORTED:
        return native
    if dtype.kind in _WIDER and dtype.itemsize < 4:
        return _WIDER[dtype.kind]
    raise TypeError(f"A tensor holds real numbers or booleans, but this data is of type {dtype}.")


def of_number(number: Any) -> DType:
    if isinstance(number, bool | np.bool_):
        return boolean
    return int64 if isinstance(number, int | np.integer) else float32


def category(dtype: DType) -> int:
    """Booleans come before integers, and integers before floats."""
    return _CATEGORY[dtype.kind]


@functools.cache
def promoted(operands: frozenset[tuple[DType, int]]) -> DType:
    """PyTorch's rule, for pairs of a type and its priority: 0 for a number, 1 for a scalar tensor, else 2.

    The highest category wins. Within it, only the operands of the highest priority count.
    """
    top = max((category(dtype), priority) for dtype, priority in operands)
    result = np.result_type(*(dtype for dtype, priority in operands if (category(dtype), priority) == top))
    return result if category(result) == top[0] else int64


class finfo:
    """NumPy's facts about a float type, as Python's numbers."""

    def __init__(self, type: DTypeLike = float32) -> None:
        self._facts = np.finfo(np.dtype(type).name)

    def __getattr__(self, name: str) -> Any:
        fact = getattr(object.__getattribute__(self, "_facts"), name)
        return fact.item() if isinstance(fact, np.generic) else fact


def largest(dtype: DType) -> float:
    return float(np.finfo(dtype).max)


def holds(dtype: DType, whole: Any) -> bool:
    """Whether a whole number is within the range of the type."""
    if dtype.kind in "iu":
        return bool(np.iinfo(dtype).min <= whole <= np.iinfo(dtype).max)
    return dtype.kind == "f" or whole in (0, 1)
