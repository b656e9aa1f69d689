"""Gives each of a program's inputs an address on the GPU that stays the same from call to call."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from schuss.compiler.cuda.driver import Driver
from schuss.compiler.cuda.gpu import VECTOR_BYTES
from schuss.ir.devices import cupy, on_cuda
from schuss.ir.primitives import Array

Place = int | tuple[int, ...] | None  # an address; the shape of an array on the host; or None to copy it


def place_of(array: Any, lasting: bool) -> Place:
    """Only what will be there at the next call too is read where it lies."""
    if not on_cuda(array):
        return tuple(array.shape)
    address = array.data.ptr
    return address if lasting and array.flags.c_contiguous and not address % VECTOR_BYTES else None


class Staging:
    """Arrays on the host travel together, in one transfer each way. Those that come back lie first."""

    def __init__(
        self, driver: Driver, arrays: Sequence[Array], places: Sequence[Place], written: set[int]
    ) -> None:
        self._driver, self._written, self._cupy = driver, written, cupy()
        guests = sorted(
            (n for n, at in enumerate(places) if isinstance(at, tuple)), key=lambda n: n not in written
        )
        offsets, size, self._returning = {}, 0, 0
        for slot in guests:
            offsets[slot] = size
            size += -(-arrays[slot].nbytes // 128) * 128
            self._returning = size if slot in written else self._returning
        self._host, self._memory = driver.pinned(size), self._cupy.empty((size,), np.uint8)
        self._guests: dict[int, Array] = {
            slot: np.ndarray(arrays[slot].shape, arrays[slot].dtype, self._host, offset)
            for slot, offset in offsets.items()
        }
        self._copies = {
            slot: self._cupy.empty(arrays[slot].shape, arrays[slot].dtype)
            for slot, place in enumerate(places)
            if place is None
        }
        moved = {slot: self._memory.data.ptr + offset for slot, offset in offsets.items()}
        moved |= {slot: copy.data.ptr for slot, copy in self._copies.items()}
        self.addresses: list[int] = [at if isinstance(at, int) else moved[n] for n, at in enumerate(places)]

    def send(self, arrays: Sequence[Array]) -> None:
        for slot, guest in self._guests.items():
            guest[...] = arrays[slot]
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
            for slot in self._guests.keys() & self._written:
                arrays[slot][...] = self._guests[slot]
