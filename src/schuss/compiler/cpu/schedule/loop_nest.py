"""What code generation is given for each function: a canonical kernel, and the loop nest planned for it."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from schuss.compiler.intmath import round_up
from schuss.compiler.loopir.kernel import Access, Axis, Buffer, Kernel, Store
from schuss.ir.storage import CACHE_LINE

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
    """A copy into scratch memory, or a scan for masks, made before each run of the loop at `depth`."""

    depth: int
    nest: "LoopNest"
    lasting: bool  # it is made once a call, and is the same for every strip


class Panels(NamedTuple):
    """Each iteration of the loop at `depth` finds `access` in the next panel of scratch memory."""

    depth: int
    access: Access
    size: int  # in bytes


class Scratch(NamedTuple):
    """In each run of the loop at `depth`, `access` starts so many bytes into scratch memory."""

    depth: int
    access: Access
    start: int


class Masks(NamedTuple):
    """A tile sums only those terms along `axis` whose bits are set in either."""

    axis: Axis
    nonzero: Access  # in its row of the broadcast operand
    unsafe: Access  # to skip, since the panel is not finite


class NextBlock(NamedTuple):
    """The tiles of each run of the loop at `depth` prefetch the rows that the next run reads."""

    depth: int
    source: Access
    rows: int
    stride: int  # in bytes
    height: int  # of the piece that each tile takes, in rows
    width: int  # in bytes
    across: int  # pieces in a row


@dataclass(frozen=True)
class LoopNest:
    kernel: Kernel  # every access has one index, its address
    vector: Axis | None
    lanes: int
    levels: list[TilingLevel]  # outermost first; within the last is one tile
    rows: dict[Buffer, int]  # the length of each buffer's rows, if their padding may be written
    unrolled: dict[Axis, int] = field(default_factory=dict)  # the reduced axes, outermost first
    accumulators: int = 1  # partial results that each reduction keeps, so as not to wait on one
    prefetched: tuple[Access, ...] = ()  # for the epilogue, while the reduction runs
    prefetch_distance: tuple[Axis, int] | None = None  # to the tile whose epilogue that is, if a later one
    far_rows: Access | None = None  # an operand that each step finds in a new line, and so is prefetched
    far_vectors: tuple[Access, int] | None = None  # one that each step prefetches so many bytes on
    next_block: NextBlock | None = None
    gathered: tuple[Access, ...] = ()  # the outermost loop looks up their rows, which are prefetched
    next_rows: dict[Access, int] = field(
        default_factory=dict
    )  # prefetched so many bytes on, for the next step
    queued_lines: int = 0  # that each tile prefetches for later kernels
    packers: tuple[Packer, ...] = ()
    panels: tuple[Panels, ...] = ()
    partial_sums: Access | None = None  # of the earlier blocks, if one of the levels cuts a reduced axis
    masks: Masks | None = None  # of a sparse product
    scratch: tuple[Scratch, ...] = ()
    scratch_bytes: int = 0

    def lengths(self, depth: int) -> dict[Axis, int]:
        """The most of each axis that one run of the loop at `depth` covers."""
        whole = {axis: axis.extent for axis in self.kernel.free + self.kernel.reduced}
        return whole | {axis: min(most, axis.extent) for axis, most, _ in self.levels[:depth]}

    def with_scratch(self, depth: int, access: Access, size: int) -> "LoopNest":
        scratch = (*self.scratch, Scratch(depth, access, self.scratch_bytes))
        return replace(self, scratch=scratch, scratch_bytes=self.scratch_bytes + round_up(size, CACHE_LINE))

    def __str__(self) -> str:
        loops = ", ".join(f"{level.axis} by {level.most}" for level in self.levels)
        reduction = f"unrolled {self.unrolled}; {self.accumulators} accumulators"
        return f"# loops {loops}; {reduction}; {self.scratch_bytes} bytes packed\n{self.kernel}"


Nests = dict[CanonicalKernel, LoopNest]
