"""The lasting memory behind a tensor."""

import sys
from typing import ClassVar

import numpy as np

from schuss.ir.primitives import Array, DType, Shape

CACHE_LINE = 64


def aligned_zeros(size: int) -> Array:
    """`size` bytes that start on a cache line, with two spare lines after them for a vector to reach into."""
    memory = np.zeros(size + 3 * CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][: size + 2 * CACHE_LINE]


class Storage:
    """Holds one array of NumPy's or CuPy's: in native byte order, aligned to its type, with any strides.

    The first program that updates a storage may move it, once, into the padded layout that its kernels
    want. So read `array` afresh each time, write into it, and never replace it. Whoever keeps the array or
    a view of it keeps it from moving.
    """

    __slots__ = ("__weakref__", "_lease", "array", "padded")

    moves: ClassVar[int] = 0  # of all storages: while it stands still, programs' addresses hold

    def __init__(self, array: Array) -> None:
        self.array = array
        self.padded = False
        self._lease: list[Array] | None = None

    @property
    def movable(self) -> bool:
        return not self.padded and _is_unshared(self)

    def lease(self) -> list[Array]:
        """Holding this keeps the present memory alive after a move, and does not stand in the way of one."""
        if self._lease is None:
            self._lease = []
        return self._lease

    def move(self, strides: Shape, size: int) -> None:
        """`strides` and `size` count elements."""
        old = self.array
        memory = aligned_zeros(size * old.itemsize)
        new: Array = np.ndarray(
            old.shape, old.dtype, memory, 0, [stride * old.itemsize for stride in strides]
        )
        new[...] = old
        self.lease().append(old)
        self.array, self.padded, self._lease = new, True, None
        Storage.moves += 1


class Strided(Storage):
    """Among a graph's states, stands for an argument that comes with these strides, in bytes, on the host."""

    __slots__ = ()

    def __init__(self, shape: Shape, dtype: DType, strides: Shape) -> None:
        super().__init__(np.lib.stride_tricks.as_strided(np.empty(1, dtype), shape, strides))  # never read


def _is_unshared(storage: Storage) -> bool:
    """Whether nobody else can see its memory, and so miss a move. NumPy keeps no list of an array's views,
    so only reference counts can tell: each view holds the array that owns the memory.
    """
    array_references, base_references = _references(storage)
    if array_references != _SOLE_ARRAY:
        return False
    # Results of NumPy's own reshapes and transposes are views of an array that nobody else holds.
    if isinstance(storage.array.base, np.ndarray):
        return storage.array.base.flags.owndata and base_references == _SOLE_BASE
    return storage.array.flags.owndata


def _references(storage: Storage) -> tuple[int, int]:
    return sys.getrefcount(storage.array), sys.getrefcount(storage.array.base)


_SOLE_ARRAY, _SOLE_BASE = _references(Storage(np.zeros(1)[:]))  # measured: Python versions count differently
