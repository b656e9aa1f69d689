"""The names of the places where tensors live: "cpu" and "cuda"."""

from types import SimpleNamespace

from schuss.ir.devices import DeviceError, cupy


def _is_available() -> bool:
    """Whether CuPy, NVIDIA's driver and a GPU are all there."""
    try:
        cupy()
    except DeviceError:
        return False
    return True


cuda = SimpleNamespace(is_available=_is_available)


def device(name: str | None = None) -> str:
    """The device of this name. Raises `DeviceError` if it cannot be used."""
    if name in (None, "cpu"):
        return "cpu"
    if name not in ("cuda", "cuda:0"):
        raise ValueError(
            f"The devices are 'cpu' and 'cuda', not {name!r}. CUDA_VISIBLE_DEVICES picks among GPUs."
        )
    cupy()
    return "cuda"


def names_device(value: object) -> bool:
    """As opposed to a type, which may be given as text too."""
    return isinstance(value, str) and value.partition(":")[0] in ("cpu", "cuda", "mps")
