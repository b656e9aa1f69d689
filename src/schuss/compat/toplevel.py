"""The boilerplate that scripts find directly in `torch`."""

import os

import ml_dtypes
import numpy as np

from schuss import core
from schuss.compat import legacy
from schuss.compat.amp import GradScaler, autocast
from schuss.compat.cures import PRECISION, ignored, unsupported
from schuss.core import Tensor
from schuss.core.base import Device, Size
from schuss.ir.primitives import DType
from schuss.nn.functional import cosine_similarity

__all__ = [
    "GradScaler",
    "Size",
    "autocast",
    "bfloat16",
    "cdouble",
    "cfloat",
    "channels_last",
    "complex64",
    "complex128",
    "contiguous_format",
    "cosine_similarity",
    "dtype",
    "float16",
    "get_default_device",
    "get_default_dtype",
    "get_rng_state",
    "half",
    "int8",
    "int16",
    "is_autocast_enabled",
    "preserve_format",
    "seed",
    "set_default_device",
    "set_default_dtype",
    "set_default_tensor_type",
    "set_float32_matmul_precision",
    "set_flush_denormal",
    "set_num_interop_threads",
    "set_printoptions",
    "set_rng_state",
    "short",
    "strided",
    "use_deterministic_algorithms",
]

_TENSOR_TYPES = legacy.tensor_types("cpu")
globals().update(_TENSOR_TYPES)
__all__ += list(_TENSOR_TYPES)

dtype = np.dtype
# These can be named and compared. Making a tensor of one raises.
float16 = half = np.dtype(np.float16)
bfloat16 = np.dtype(ml_dtypes.bfloat16)
int8 = np.dtype(np.int8)
int16 = short = np.dtype(np.int16)
complex64 = cfloat = np.dtype(np.complex64)
complex128 = cdouble = np.dtype(np.complex128)

# The compiler chooses layouts, and its results are always repeatable.
channels_last, contiguous_format, preserve_format = "channels_last", "contiguous_format", "preserve_format"
strided = "strided"
set_float32_matmul_precision = set_flush_denormal = set_num_interop_threads = ignored
set_printoptions = use_deterministic_algorithms = ignored


def get_default_dtype() -> DType:
    return core.float32


def set_default_dtype(d: DType) -> None:
    if d != core.float32:
        cure = "Pass `dtype=` where tensors are made, and call `model.double()`." if d == "f8" else PRECISION
        raise unsupported(f"A default type of {d}", cure)


def get_default_device() -> Device:
    return Device("cpu")


def set_default_device(device: str | None) -> None:
    if Device(device or "cpu").type != "cpu":
        raise unsupported(f"A default device of {device}", "Call `.to(device)` on the model and the data.")


def set_default_tensor_type(t: object) -> None:
    device, dtype = core.dtypes.NAMED_TYPES["torch.FloatTensor" if t is Tensor else str(t)]
    set_default_device(device)
    set_default_dtype(dtype)


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    return False


def get_rng_state() -> Tensor:
    return core.random.current().get_state()


def set_rng_state(new_state: Tensor) -> None:
    core.random.current().set_state(new_state)


def seed() -> int:
    """Start the generator from the operating system's entropy, and give the seed."""
    core.manual_seed(number := int.from_bytes(os.urandom(8)))
    return number
