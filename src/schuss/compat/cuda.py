"""`schuss.cuda`. There is one GPU at most, which CUDA_VISIBLE_DEVICES picks."""

from schuss.compat import legacy
from schuss.compat.cures import ignored
from schuss.core.memory import devices
from schuss.ir.arrays import DeviceError, cupy

__all__ = [
    "current_device",
    "device_count",
    "empty_cache",
    "get_device_name",
    "is_available",
    "is_bf16_supported",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "memory_allocated",
    "memory_reserved",
    "reset_peak_memory_stats",
    "set_device",
    "synchronize",
]

_TENSOR_TYPES = legacy.tensor_types("schuss.cuda", "cuda")
globals().update(_TENSOR_TYPES)
__all__ += list(_TENSOR_TYPES)

manual_seed = manual_seed_all = ignored  # one generator serves both devices
empty_cache = reset_peak_memory_stats = ignored


def is_available() -> bool:
    """Whether CuPy, NVIDIA's driver and a GPU are all there."""
    try:
        cupy()
    except DeviceError:
        return False
    return True


def synchronize(device: object = None) -> None:
    """Wait for the eager operations so far, which the GPU runs behind Python's back."""
    cupy().cuda.runtime.deviceSynchronize()


def device_count() -> int:
    return int(is_available())


def current_device() -> int:
    cupy()
    return 0


def set_device(device: int | str) -> None:
    if not isinstance(device, int) or device >= 0:
        devices.device(device)


def get_device_name(device: object = None) -> str:
    return str(cupy().cuda.runtime.getDeviceProperties(0)["name"].decode())


def memory_allocated(device: object = None) -> int:
    return cupy().get_default_memory_pool().used_bytes() if is_available() else 0


def memory_reserved(device: object = None) -> int:
    """The pool keeps what is freed, so this also bounds the most that was ever in use."""
    return cupy().get_default_memory_pool().total_bytes() if is_available() else 0


max_memory_allocated = max_memory_reserved = memory_reserved


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """No tensor holds bfloat16."""
    return False
