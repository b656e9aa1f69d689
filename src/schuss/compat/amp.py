"""Mixed precision. Scripts switch it off where there is no GPU, and that is the case that is accepted."""

from contextlib import ContextDecorator
from types import SimpleNamespace
from typing import Any, TypeVar

from schuss.compat import cuda
from schuss.compat.cures import PRECISION, ignored, unsupported

__all__ = ["GradScaler", "autocast"]

T = TypeVar("T")


def _takes_effect(device: str, enabled: bool) -> bool:
    """As in PyTorch, nothing happens for a device that is not there."""
    return enabled and (device == "cpu" or (device.startswith("cuda") and cuda.is_available()))


class autocast(ContextDecorator):
    def __init__(
        self, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: bool | None = None
    ) -> None:
        self._narrows = dtype != "float32" and _takes_effect(device_type, enabled)

    def __enter__(self) -> None:
        if self._narrows:
            raise unsupported("`autocast` to 16 bits", f"{PRECISION} Here, pass `enabled=False`.")

    def __exit__(self, *_: object) -> None:
        pass


class GradScaler:
    """A scaler that is switched off: float32 has the range that gradients need."""

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if _takes_effect(device, enabled):
            raise unsupported("Scaling the loss", "Gradients in float32 need none, so pass `enabled=False`.")

    unscale_ = update = load_state_dict = ignored

    def scale(self, outputs: T) -> T:
        return outputs

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        return optimizer.step(*args, **kwargs)

    def get_scale(self) -> float:
        return 1.0

    def is_enabled(self) -> bool:
        return False

    def state_dict(self) -> dict[str, Any]:
        return {}


def _cuda_autocast(enabled: bool = True, dtype: Any = None, cache_enabled: bool = True) -> autocast:
    return autocast("cuda", dtype, enabled)


class _CudaGradScaler(GradScaler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("cuda", *args, **kwargs)


for_cuda = SimpleNamespace(autocast=_cuda_autocast, GradScaler=_CudaGradScaler)
