"""A compiled step, in the form that the cache keeps."""

from typing import NamedTuple

from schuss.ir.primitives import Shape


class CpuExecutable(NamedTuple):
    code: bytes  # a marshalled list of object files
    arena_bytes: int
    threads: int
    moves: list[tuple[int, Shape, int]]  # an input's slot, and the strides and size that it must take
    checks: list[str]
    zeros: list[tuple[int, int]]  # the spans of the arena that must be zero at the start
    cycles: float = 0  # that a step would take on one thread, by the cost model
