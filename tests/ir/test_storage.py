"""`Storage.movable` rests on reference counts. These fail if Python or NumPy comes to count otherwise."""

import numpy as np
import pytest

from schuss.ir.storage import Storage

ARRAYS = {"owner": lambda: np.zeros((2, 3)), "view": lambda: np.zeros(6).reshape(2, 3).T}
HOLDS = {
    "array": lambda array: array,
    "view": lambda array: array[1:],
    "buffer": memoryview,
    "owner": lambda array: array if array.base is None else array.base,
}


@pytest.mark.parametrize("make", ARRAYS.values(), ids=ARRAYS)
@pytest.mark.parametrize("hold", HOLDS.values(), ids=HOLDS)
def test_a_storage_is_movable_exactly_while_nobody_else_holds_its_memory(make, hold):
    storage = Storage(make())
    assert all(storage.movable for _ in range(5000))  # also once the interpreter has specialised the code
    held = hold(storage.array)
    assert not any(storage.movable for _ in range(5000))
    del held
    assert storage.movable


def test_memory_that_is_not_numpys_stays_where_it_is():
    storage = Storage(np.frombuffer(bytearray(8)))
    assert not storage.movable
