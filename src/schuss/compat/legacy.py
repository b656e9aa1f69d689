"""The typed constructors, such as `FloatTensor`."""

from typing import Any

import numpy as np

from schuss import core
from schuss.core import Tensor, dtypes
from schuss.core.base import Size
from schuss.ir.primitives import DType

_TYPES = {
    "Bool": "bool",
    "Byte": "uint8",
    "Char": "int8",
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "Int": "int32",
    "Long": "int64",
    "Short": "int16",
}


class TensorType(type):
    """Stands for the tensors of one type on one device, in `isinstance` and in `Tensor.type`."""

    device: str
    dtype: DType

    def __call__(cls, *data: Any, device: str | None = None) -> Tensor:
        """From one array or list, or of the given lengths."""
        if len(data) == 1 and not isinstance(data[0], Size | int | np.integer):
            return core.as_tensor(data[0], cls.dtype, device or cls.device)
        return core.zeros(*data or (0,), dtype=cls.dtype, device=device or cls.device)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and (value.device, value.dtype) == (cls.device, cls.dtype)

    def __str__(cls) -> str:
        return dtypes.type_name(cls.device, dtypes.as_dtype(cls.dtype))


def tensor_types(module: str, device: str) -> dict[str, TensorType]:
    shared = {"__module__": module, "device": device}
    return {
        f"{name}Tensor": TensorType(f"{name}Tensor", (), {**shared, "dtype": np.dtype(dtype)})
        for name, dtype in _TYPES.items()
    }
