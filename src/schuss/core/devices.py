"""Where tensors live, which is the CPU. PyTorch programs name it, and ask whether there is another place."""

from types import SimpleNamespace

cuda = SimpleNamespace(is_available=lambda: False)


def device(name: str | None = None) -> str:
    if name not in (None, "cpu"):
        raise ValueError(f"Tensors live on the CPU, not on {name!r}.")
    return "cpu"


def names_device(value: object) -> bool:
    """As opposed to a type, which may be given as text too."""
    return isinstance(value, str) and value.partition(":")[0] in ("cpu", "cuda", "mps")
