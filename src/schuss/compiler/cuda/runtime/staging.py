"""Gives each of a program's inputs an address on the GPU that stays the same from call to call."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from schuss.compiler.cuda.runtime.driver import Driver
from schuss.compiler.cuda.target import VECTOR_BYTES
from schuss.compiler.intmath import round_up
from schuss.ir.arrays import cupy, on_cuda
from schuss.ir.primitives import Array, Shape

_LINE = 128  # bytes


class StagingBuffer(NamedTuple):
    """Holds a copy of an array, at a fixed address."""

    shape: Shape
    from_host: bool


Location = int | StagingBuffer  # an address, if the array is read where it lies


def locate(array: Any, is_state: bool, any_length: bool) -> Location:
    """An ordinary argument is copied, since the next call would bring it at another address."""
    if not on_cuda(array):
        return StagingBuffer(_rounded_up(array.shape) if any_length else array.shape, True)
    if (is_state or any_length) and array.flags.c_contiguous and not array.data.ptr % VECTOR_BYTES:
        return int(array.data.ptr)
    return StagingBuffer(array.shape, False)


def _rounded_up(shape: Shape) -> Shape:
    """So that a few buffers serve all lengths."""
    return 1 << (shape[0] - 1).bit_length(), *shape[1:]


class Staging:
    """Arrays on the host travel together, in one transfer each way. Those that come back lie first."""

    def __init__(
        self, driver: Driver, arrays: Sequence[Array], locations: Sequence[Location], written: set[int]
    ) -> None:
        self._driver, self._written, self._cupy = driver, written, cupy()
        buffers = {slot: at for slot, at in enumerate(locations) if isinstance(at, StagingBuffer)}
        offsets, size, self._returning = {}, 0, 0
        for slot in sorted(buffers, key=lambda slot: slot not in written):
            if buffers[slot].from_host:
                offsets[slot] = size
                size += round_up(math.prod(buffers[slot].shape) * arrays[slot].itemsize, _LINE)
                self._returning = size if slot in written else self._returning
        self._host, self._memory = driver.pinned(size), self._cupy.empty((size,), np.uint8)
        self._pinned_views: dict[int, Array] = {
            slot: np.ndarray(buffers[slot].shape, arrays[slot].dtype, self._host, offset)
            for slot, offset in offsets.items()
        }
        self._copies = {
            slot: self._cupy.empty(buffer.shape, arrays[slot].dtype)
            for slot, buffer in buffers.items()
            if not buffer.from_host
        }
        moved = {slot: self._memory.data.ptr + offset for slot, offset in offsets.items()}
        moved |= {slot: copy.data.ptr for slot, copy in self._copies.items()}
        self.addresses: list[int] = [moved.get(slot, location) for slot, location in enumerate(locations)]

    def send(self, arrays: Sequence[Array]) -> None:
        for slot, view in self._pinned_views.items():
            array = arrays[slot]
            (view[: len(array)] if array.ndim else view)[...] = array
        for slot, copy in self._copies.items():
            self._cupy.copyto(copy, arrays[slot])
        self._driver.upload(self._memory.data.ptr, self._host)

    def fetch(self, arrays: Sequence[Array]) -> None:
        """Waits for the GPU."""
        for slot in self._copies.keys() & self._written:
            self._cupy.copyto(arrays[slot], self._copies[slot])
        try:
            self._driver.download(self._host[: self._returning], self._memory.data.ptr)
        finally:  # Ctrl-C during the wait is raised as it ends
            for slot in self._pinned_views.keys() & self._written:
                arrays[slot][...] = self._pinned_views[slot]
