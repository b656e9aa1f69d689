"""What code generation is given for each function: a canonical kernel, and the loop nest planned for it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from schuss.compiler.loopir.kernel import Access, Axis, Buffer, Kernel, Store

TRANSPOSED_TOGETHER = 4  # elements that one load brings when vectors run across the rows in memory


class CanonicalKernel(NamedTuple):
    """One partition of a kernel, with its loops in the order of their strides and its accesses flat."""

    free: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    stores: tuple[Store, ...]
    contraction: bool
    vector: Axis | None
    serial: tuple[Axis, ...]
    starts: (
        int  # the function's first parameters: the partition's starts, then the steps of the loops around it
    )
    pointers: int  # and its next ones
    rows: tuple[tuple[Buffer, int], ...]  # the length of each buffer's rows, if their padding may be written
    # These two set the order of a sum, so they follow from the whole kernel, not from the partition.
    lanes: int
    accumulators: int
    moving: tuple[tuple[Buffer, int], ...] = ()  # the bytes by which a pointer moves at each step of its loop

    @property
    def kernel(self) -> Kernel:
        return Kernel(self.free, self.reduced, self.stores, self.contraction)


class TilingLevel(NamedTuple):
    """A loop that cuts `axis` into nearly equal lengths of at most `most`, in multiples of `unit`."""

    axis: Axis
    most: int
    unit: int = 1


class Packer(NamedTuple):
    """A copy into scratch memory, made before each run of the loop at `depth`."""

    depth: int
    nest: "LoopNest"
    lasting: bool  # it is made once a call, and is the same for every strip


class Panels(NamedTuple):
    """Each iteration of the loop at `depth` finds `access` in the next panel of scratch memory."""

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
    far_vectors: tuple[Access, int] | None = None  # one that each step prefetches so many bytes on
    gathered: tuple[Access, ...] = ()  # the outermost loop looks up their rows, which are prefetched
    next_rows: dict[Access, int] = field(
        default_factory=dict
    )  # prefetched so many bytes on, for the next step
    packer: Packer | None = None
    panels: Panels | None = None
    scratch_bytes: int = 0

    def __str__(self) -> str:
        loops = ", ".join(f"{level.axis} by {level.most}" for level in self.levels)
        reduction = f"unrolled {self.unrolled}; {self.accumulators} accumulators"
        return f"# loops {loops}; {reduction}; {self.scratch_bytes} bytes packed\n{self.kernel}"


Nests = dict[CanonicalKernel, LoopNest]
