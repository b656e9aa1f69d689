"""What the run time assumes of CPython, ctypes and NumPy. These fail if a new version breaks it."""

import ctypes
import threading

import numpy as np
import pytest

from schuss.compiler.cpu.runtime.program import _DATA

ENTRY = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)


def address_of(function):
    return ctypes.cast(function, ctypes.c_void_p).value


@pytest.mark.parametrize(
    "array",
    [
        np.zeros(()),
        np.zeros((0, 3)),
        np.zeros(9, np.uint8)[3:],
        np.zeros((4, 5))[::-1, 1:].T,
        np.frombuffer(b"read only", np.uint8),
        np.zeros(3).view(type("Subclass", (np.ndarray,), {})),
    ],
)
def test_an_arrays_id_leads_to_its_data(array):
    assert id(array) % 8 == 0
    assert _DATA[id(array) >> 3] == array.ctypes.data


def test_converted_arguments_keep_64_bits_and_serve_many_untyped_calls():
    received, words = [], (0x7123_4567_89AB_CDEF, 1, 0, -1)
    callback = ENTRY(lambda *arguments: received.append(arguments))
    arguments = list(map(ctypes.c_int64.from_param, words))
    for _ in range(2):
        ctypes.CFUNCTYPE(None)(address_of(callback))(*arguments)
    assert received == [words, words]


def test_pythons_c_functions_start_workers_and_wake_them(fork_join):
    everyone, threads = threading.Barrier(3), set()

    def task(partition, thread):
        everyone.wait(60)
        threads.add(threading.get_native_id())

    for _ in range(2):
        threads.clear()
        fork_join(task, partitions=3, team=3)
        assert len(threads) == 3
        threading.Event().wait(0.05)  # long enough for idle workers to sleep
