"""The boilerplate that scripts find directly in `torch`."""

from collections.abc import Iterator
from contextlib import contextmanager

import ml_dtypes
import numpy as np

from schuss import core
from schuss.compat import foreach, legacy
from schuss.compat.amp import GradScaler, autocast
from schuss.compat.cures import PRECISION, ignored, unsupported
from schuss.core import Tensor
from schuss.core.base import Device, Size
from schuss.ir.primitives import DType
from schuss.nn import functional

__all__ = [
    "GradScaler",
    "Size",
    "_assert",
    "autocast",
    "bfloat16",
    "cdouble",
    "cfloat",
    "channels_last",
    "complex64",
    "complex128",
    "contiguous_format",
    "dtype",
    "float16",
    "fork_rng",
    "get_default_device",
    "get_default_dtype",
    "get_rng_state",
    "half",
    "int8",
    "int16",
    "is_autocast_enabled",
    "is_complex",
    "newaxis",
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

# `torch` has these too, with the same arguments as in `nn.functional`.
_FUNCTIONAL = """
adaptive_avg_pool1d avg_pool1d celu conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
cosine_similarity group_norm hardshrink layer_norm max_pool1d max_pool2d max_pool3d pairwise_distance pdist
pixel_shuffle pixel_unshuffle prelu rms_norm selu
"""
_IN_PLACE = "abs_ clamp_ exp_ fill_ log_ neg_ relu_ sigmoid_ sqrt_ tanh_ zero_"

_FAMILIES = {
    **legacy.tensor_types("schuss", "cpu"),
    **foreach.FUNCTIONS,
    **{name: getattr(functional, name) for name in _FUNCTIONAL.split()},
    **{name: getattr(Tensor, name) for name in _IN_PLACE.split()},
}
globals().update(_FAMILIES)
__all__ += list(_FAMILIES)

dtype, newaxis = np.dtype, None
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


@contextmanager
def fork_rng(devices: object = None, enabled: bool = True) -> Iterator[None]:
    """Draws within the block leave the generator as it was."""
    state = get_rng_state()
    try:
        yield
    finally:
        if enabled:
            set_rng_state(state)


def seed() -> int:
    """Start the generator from the operating system's entropy, and give the seed."""
    return core.random.current().seed()


def is_complex(input: Tensor) -> bool:
    return False


def _assert(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)
