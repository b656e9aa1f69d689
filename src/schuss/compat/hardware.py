"""What scripts ask about accelerators, and the switches of libraries that schuss does not use."""

from contextlib import nullcontext
from enum import Enum
from types import SimpleNamespace

from schuss.compat import cuda
from schuss.compat.cures import ignored
from schuss.core.base import Device


def _no() -> bool:
    return False


def _no_effect(*args: object, **kwargs: object) -> nullcontext[None]:
    return nullcontext()


def _current_accelerator(check_available: bool = False) -> Device | None:
    return Device("cuda") if cuda.is_available() else None


accelerator = SimpleNamespace(
    is_available=cuda.is_available,
    device_count=cuda.device_count,
    current_accelerator=_current_accelerator,
    current_device_index=cuda.current_device,
    set_device_index=cuda.set_device,
    synchronize=cuda.synchronize,
    empty_cache=ignored,
)
absent = SimpleNamespace(
    is_available=_no, is_built=_no, device_count=int, enabled=False, manual_seed=ignored, empty_cache=ignored
)
attention = SimpleNamespace(
    sdpa_kernel=_no_effect,
    SDPBackend=Enum("SDPBackend", "MATH FLASH_ATTENTION EFFICIENT_ATTENTION CUDNN_ATTENTION"),
)
cudnn = SimpleNamespace(
    is_available=_no,
    version=ignored,
    flags=_no_effect,
    enabled=True,
    benchmark=False,
    deterministic=False,
    allow_tf32=False,
)
cuda_backend = SimpleNamespace(
    is_built=cuda.is_available,
    matmul=SimpleNamespace(allow_tf32=False),
    sdp_kernel=_no_effect,
    **{f"enable_{kernel}_sdp": ignored for kernel in ("flash", "mem_efficient", "math", "cudnn")},
)
version = SimpleNamespace(cuda=None, hip=None)
