"""The methods of PyTorch's tensors that are boilerplate here, or missing."""

from typing import NoReturn

from schuss.compat import cures
from schuss.core import Tensor

_BOILERPLATE = {
    "is_mps": False,
    "is_quantized": False,
    "is_sparse": False,
    "is_complex": lambda x: False,
    "is_pinned": lambda x: False,
    "pin_memory": lambda x: x,
    "record_stream": cures.ignored,
    "get_device": lambda x: 0 if x.is_cuda else -1,
    "share_memory_": cures.refusing("Sharing a tensor between processes", cures.RANKS),
}

# Named one by one, since a `__getattr__` on the class would slow down every attribute that is there.
_MISSING = """
angle coalesce conj imag real to_dense to_sparse
"""


class _Missing:
    """An attribute that is not there, and says why."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(cures.explain("Tensor", self._name))


def install() -> None:
    for name, value in ({name: _Missing(name) for name in _MISSING.split()} | _BOILERPLATE).items():
        if not hasattr(Tensor, name):
            setattr(Tensor, name, value)
