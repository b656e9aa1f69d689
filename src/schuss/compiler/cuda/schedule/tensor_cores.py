"""Maps a float32 contraction to tensor cores, which round both factors to bfloat16.

In one instruction a warp multiplies 16 rows of 16 terms by 8 columns. Which rows, columns and terms those are
is up to us. So the warp stands for 8 by 8 by 4 threads of an ordinary mapping, each with a tile of adjacent
points, and its real threads load just what those would: a convolution needs no other case than a product.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from schuss.compiler.cuda.cost_model import CudaCostModel
from schuss.compiler.cuda.schedule.mapping import Mapping, first_warp
from schuss.compiler.intmath import ceil_div
from schuss.compiler.loopir.kernel import Kernel, extents
from schuss.ir.primitives import Shape


class Side(IntEnum):
    """What an axis is to the product."""

    BATCH = 0
    ROWS = 1  # only the first factor varies with it
    COLUMNS = 2
    TERMS = 3


WARP_SHAPE = 1, 8, 8, 4  # by side: the threads that a warp stands for
FRAGMENT = 1, 2, 1, 4  # and the points of each one's tile that an instruction takes


def sides_of(kernel: Kernel, costs: CudaCostModel) -> tuple[Side, ...] | None:
    """Each axis's side, if this is a product of matrices. A sum of squares, say, is not to be rounded."""
    if not kernel.contraction or kernel.reductions[0].dtype != np.float32:
        return None
    left, right = (factor.axes for factor in kernel.reductions[0].args[0].args)
    only = dict.fromkeys(left - right, Side.ROWS) | dict.fromkeys(right - left, Side.COLUMNS)
    sides = tuple(only.get(axis, Side.BATCH) for axis in kernel.free) + (Side.TERMS,) * len(kernel.reduced)
    _, *lengths = _by_side(sides, extents(kernel.free + kernel.reduced))
    return sides if min(lengths) >= costs.min_tensor_core_side else None


def _by_side(sides: tuple[Side, ...], sizes: Shape) -> Shape:
    return tuple(math.prod(n for n, own in zip(sizes, sides, strict=True) if own is side) for side in Side)


@dataclass(frozen=True)
class TensorCoreMapping(Mapping):
    """Its `threads` are those that the warps stand for."""

    sides: tuple[Side, ...]

    @cached_property
    def thread_grid(self) -> Shape:
        return _by_side(self.sides, self.threads)

    @cached_property
    def warp_grid(self) -> Shape:
        return tuple(map(ceil_div, self.thread_grid, WARP_SHAPE))

    @cached_property
    def fragments(self) -> Shape:
        """By side: how many cover a tile. Zeros fill the last."""
        return tuple(map(ceil_div, _by_side(self.sides, self.tiles), FRAGMENT))

    @property
    def warps(self) -> int:
        return math.prod(self.warp_grid)

    @property
    def reduction_threads(self) -> int:
        """A warp adds up its own."""
        return self.warp_grid[Side.TERMS]

    @property
    def sums(self) -> int:
        return 4 * math.prod(self.fragments[: Side.TERMS])

    @property
    def uses_shared(self) -> bool:
        return True

    @property
    def operations(self) -> int:
        conversions = self.loaded // 2
        return conversions + self.signature.costs.tensor_core_instruction * math.prod(self.fragments)

    @property
    def lanes(self) -> Shape:
        axes = range(len(self.sides))[::-1]
        by_side = [
            first_warp(self.threads, [axis for axis in axes if self.sides[axis] is side], WARP_SHAPE[side])
            for side in Side
        ]
        return tuple(map(max, *by_side))

    def __str__(self) -> str:
        return f"{super().__str__()}, on tensor cores"
