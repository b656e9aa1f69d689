"""Runs neighbouring kernels strip by strip, so that what one writes is still in cache when the next reads it.

This is what turns the passes of a softmax, a normalisation or an attention into one sweep over memory.
"""

from dataclasses import dataclass, field
from itertools import groupby

from schuss.compiler.cpu.schedule.layout import set_strides
from schuss.compiler.cpu.schedule.partition import AxisSplit, PartitionedKernel
from schuss.compiler.cpu.target import Target
from schuss.compiler.intmath import ceil_div
from schuss.compiler.loopir.kernel import Access, Axis, Buffer, Index


@dataclass
class FusionGroup:
    """A thread cuts its `share` of the split axis into strips, and runs all the tasks on each strip."""

    members: list[PartitionedKernel]
    partition: int | None = None  # without one, there are no strips
    private: dict[Buffer, int] = field(default_factory=dict)  # only a strip of these exists; its dimension

    @property
    def cycles(self) -> float:
        strips = self.partition / self.members[0].splits[0].size if self.partition else 1
        return strips * sum(member.cycles for member in self.members)

    def __str__(self) -> str:
        members = "\n".join(map(str, self.members))
        return (
            f"# in strips, up to {self.partition} a thread:\n{members}\n# end of strips"
            if self.partition
            else members
        )


def fuse_tiles(members: list[PartitionedKernel], target: Target, alone: bool) -> list[FusionGroup]:
    """`tasks` follow one another without a barrier. If a thread is `alone`, shares only name the axis."""

    def whole(member: PartitionedKernel) -> PartitionedKernel:
        return (
            PartitionedKernel.of(member.kernel, member.vector, (), target)
            if alone and member.splits
            else member
        )

    def axis_of(member: PartitionedKernel) -> tuple[int, int] | None:
        return (member.splits[0].axis.extent, member.splits[0].size) if len(member.splits) == 1 else None

    groups = []
    for split, alike in groupby(members, axis_of):
        run = list(alike)
        partition = split[0 if alone else 1] if split else 0
        length = _strip_length(run, partition, target, alone) if split else 0
        pairs = [
            (whole(member), _strip_mined(whole(member), member, length, partition, target)) for member in run
        ]
        for strip_mined, part in groupby(pairs, lambda pair: pair[1] is not None):
            plain, cut = zip(*part, strict=True)
            groups += (
                [FusionGroup(list(cut), partition)]
                if strip_mined and len(cut) > 1
                else [FusionGroup([t]) for t in plain]
            )
    return groups


def privatise(groups: list[FusionGroup], target: Target) -> None:
    """A temporary that only one group uses needs room for one strip in each thread."""
    homes: dict[Buffer, tuple[int, int] | None] = {}  # the group and the dimension, if there is just one
    for number, group in enumerate(groups):
        for member in group.members:
            for access in member.kernel.accesses:
                dimension = _strip_dimension(access, member.splits[0].axis) if group.partition else None
                home = None if dimension is None else (number, dimension)
                homes[access.buffer] = home if homes.get(access.buffer, home) == home else None
    for buffer, home in homes.items():
        if home:
            group, dimension = groups[home[0]], home[1]
            group.private[buffer] = dimension
            length = group.members[0].splits[0].size
            buffer.shape = (*buffer.shape[:dimension], length, *buffer.shape[dimension + 1 :])
            set_strides(buffer, buffer.innermost, target)


def _strip_dimension(access: Access, axis: Axis) -> int | None:
    """Of a temporary, the dimension that `axis` alone runs over, whole."""
    if access.buffer.slot is not None or Index.of(axis) not in access.indices:
        return None
    dimension = access.indices.index(Index.of(axis))
    return dimension if access.buffer.shape[dimension] == axis.extent else None


def _bytes(member: PartitionedKernel) -> tuple[float, int]:
    """That the task touches for each index of its split axis, and for all of them alike."""
    axis, accesses = member.splits[0].axis, member.kernel.accesses
    varying = sum(access.bytes for access in accesses if axis in access.axes)
    return varying / axis.extent, sum(access.bytes for access in accesses) - varying


def _strip_length(members: list[PartitionedKernel], partition: int, target: Target, alone: bool) -> int:
    most = max(1, int(target.l2_bytes / 2 / max(_bytes(member)[0] for member in members)))
    if most >= partition:
        return partition
    # Strips tile every thread's share exactly, so that only the axis's last one can be shorter.
    lengths = (n for n in range(most, 0, -1) if partition % n == 0 or alone)
    return max(lengths, key=lambda n: n * (1 + (n % target.lanes == 0) + (partition % n == 0)))


def _strip_mined(
    whole: PartitionedKernel, partitioned: PartitionedKernel, length: int, partition: int, target: Target
) -> PartitionedKernel | None:
    """The task for one strip, if strips of this length suit it."""
    if length == partition:
        return None
    axis = partitioned.splits[0].axis
    if axis is partitioned.vector and length % target.lanes:
        return None
    strip = PartitionedKernel.of(partitioned.kernel, partitioned.vector, (AxisSplit(axis, length),), target)
    strips = ceil_div(partition, length)
    each, fixed = _bytes(partitioned)
    added = strip.cycles * partition / length - whole.cycles + fixed * (strips - 1) * target.costs.reread_byte
    return strip if added <= each * partition * target.costs.fused_byte else None
