"""A compiled step, in the form that the cache keeps."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

# Besides the slots of the inputs, the constants and the outputs.
ARENA, FAILURES, LAPS = -1, -2, -3
LAP_WORDS = 3
ALL_REDUCE = "nccl"
WORKSPACE_BYTES = 32 << 20  # for cuBLAS, which would otherwise allocate while the graph runs


class Lap(IntEnum):
    """The rows of `LAPS`, in timed code. Each sums nanoseconds, laps, and runs of a launch's kernels."""

    LAST_READING = 0
    BETWEEN_STEPS = 1
    EMPTY = 2  # tells what reading the clock costs
    FIRST_LAUNCH = 3


class Gemm(NamedTuple):
    """A `batch` of products `c = a @ b`, of an `m` by `k` and a `k` by `n` matrix, in cuBLAS's terms.

    So a matrix's columns are contiguous, or its rows if it is `transposed`, and those lie `pitch` apart.
    """

    itemsize: int
    batch: int
    m: int
    n: int
    k: int
    transposed: tuple[bool, ...]  # these three have entries for a, b and c
    pitches: tuple[int, ...]
    strides: tuple[int, ...]  # from one product to the next


class CudaCall(NamedTuple):
    function: str | None  # None for cuBLAS, and ALL_REDUCE for NCCL
    sizes: Sequence[Any]  # the number of blocks, the fields of a `Gemm`, or a message's length and type
    pointers: list[tuple[int, int]]  # each is so many bytes into a slot
    steps: Sequence[int] = ()  # of the loops around it


class CudaExecutable(NamedTuple):
    code: bytes  # PTX
    arena_bytes: int
    calls: list[CudaCall]
    checks: list[str]
    repeats: bool  # its calls take a number of runs, and its one launch makes them all
