"""A loop nest: one share of a kernel, with every choice made that its code depends on."""

from dataclasses import dataclass, field
from typing import NamedTuple

from schuss.compiler.loopir.kernel import Access, Axis, Buffer, Kernel

TRANSPOSED_TOGETHER = 4  # elements that one load brings when vectors run across the rows in memory


class TilingLevel(NamedTuple):
    """A loop that cuts `axis` into nearly equal pieces of at most `most`, in multiples of `unit`."""

    axis: Axis
    most: int
    unit: int = 1


class Packer(NamedTuple):
    """A copy into scratch memory, made before each run of the loop at `depth`."""

    depth: int
    nest: "LoopNest"
    lasting: bool  # it is made once a call, and is the same for every share


class Panels(NamedTuple):
    """Each piece of the loop at `depth` finds `access` in the next panel of scratch memory."""

    depth: int
    access: Access
    size: int  # in bytes


@dataclass(frozen=True)
class LoopNest:
    kernel: Kernel  # every access has one index, its address
    vector: Axis | None
    lanes: int
    levels: list[TilingLevel]  # over the free axes, outermost first; within the last is one tile
    rows: dict[Buffer, int]  # the length of each buffer's rows, if their padding may be written
    unrolled: dict[Axis, int] = field(default_factory=dict)  # the reduced axes, outermost first
    accumulators: int = 1  # partial results that each reduction keeps, so as not to wait on one
    prefetched: tuple[Access, ...] = ()  # for the epilogue, while the reduction runs
    far_rows: Access | None = None  # an operand that each step finds in a new line, and so is prefetched
    gathered: Access | None = None  # the outermost loop looks up its rows, which are prefetched
    packer: Packer | None = None
    panels: Panels | None = None
    scratch_bytes: int = 0
