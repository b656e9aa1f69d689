"""Tile fusion: strip-mines neighbouring kernels and runs them all on one strip at a time, so that what one
writes is still in cache when the next reads it. A softmax or an attention becomes one sweep over memory.

    for i<3840: e[i] = exp(x[i])           for s<32:
    for i<3840: y[i] = e[i] / Σ e[i]   →       for i<120: e[i] = exp(x[120s + i])    # e keeps only 120 rows
                                               for i<120: y[120s + i] = e[i] / Σ e[i]
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby

from schuss.compiler.cpu.schedule.layout import set_strides
from schuss.compiler.cpu.schedule.partition import AxisSplit, Members, PartitionedKernel, partitioned
from schuss.compiler.cpu.target import Target
from schuss.compiler.intmath import ceil_div
from schuss.compiler.loopir.kernel import Access, Axis, Buffer, Index


@dataclass
class FusionGroup:
    """Kernels that a thread runs in turn on each strip of its partition; or a single kernel, unfused."""

    members: Members
    partition: int | None = None  # a thread's length of the split axis, if that is cut into strips
    private: dict[Buffer, int] = field(default_factory=dict)  # buffers of one strip, and the cut dimension

    @property
    def partitions(self) -> int:
        first = self.members[0]
        return ceil_div(first.splits[0].axis.extent, self.partition) if self.partition else first.partitions

    @property
    def strips(self) -> float:
        return self.partition / self.members[0].splits[0].size if self.partition else 1

    @property
    def cycles(self) -> float:
        return self.strips * sum(member.cycles for member in self.members)

    def __str__(self) -> str:
        members = "\n".join(map(str, self.members))
        return f"# fused, {self.partition} a thread\n{members}\n# end of fused" if self.partition else members


def fuse_tiles(wavefronts: list[Members], target: Target, serial: bool) -> list[list[FusionGroup]]:
    """Each wavefront as fusion groups. In a `serial` program, a kernel's split only names the axis to cut."""
    chains = map(_chains, wavefronts)
    fused = [[group for chain in own for group in _groups(chain, target, serial)] for own in chains]
    _privatise([group for groups in fused for group in groups], target)
    return fused


def _chains(members: Members) -> list[Members]:
    """The sets of kernels that pass data to one another, by union-find on the buffers that they write."""
    leaders = {store.access.buffer: store.access.buffer for each in members for store in each.kernel.stores}

    def leader(buffer: Buffer) -> Buffer:
        while leaders[buffer] is not buffer:
            leaders[buffer] = leaders[leaders[buffer]]
            buffer = leaders[buffer]
        return buffer

    for kernel, *_ in members:
        for access in kernel.accesses:
            if access.buffer in leaders:
                leaders[leader(access.buffer)] = leader(kernel.stores[0].access.buffer)
    chains: dict[Buffer, Members] = {}
    for member in members:
        chains.setdefault(leader(member.kernel.stores[0].access.buffer), []).append(member)
    return list(chains.values())


def _groups(chain: Members, target: Target, serial: bool) -> Iterator[FusionGroup]:
    def split_of(member: PartitionedKernel) -> tuple[int, int] | None:
        return (member.splits[0].axis.extent, member.splits[0].size) if len(member.splits) == 1 else None

    for split, alike in groupby(chain, split_of):
        run = list(alike)
        partition = split[0 if serial else 1] if split else 0
        length = _strip_length(run, partition, target, serial) if split else 0
        unfused = [partitioned(m.kernel, m.vector, (), target) if serial and m.splits else m for m in run]
        strips = [_strip(m, u.cycles, length, partition, target) for m, u in zip(run, unfused, strict=True)]
        for suited, pairs in groupby(zip(unfused, strips, strict=True), lambda pair: pair[1] is not None):
            plain, cut = zip(*pairs, strict=True)
            if suited and len(cut) > 1:
                yield FusionGroup(list(cut), partition)
            else:
                yield from (FusionGroup([member]) for member in plain)


def _privatise(groups: list[FusionGroup], target: Target) -> None:
    """Shrinks each temporary that only one group uses to a single strip, of which each thread has its own."""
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
    """The dimension of a temporary that `axis` alone runs over, whole."""
    if access.buffer.slot is not None or Index.of(axis) not in access.indices:
        return None
    dimension = access.indices.index(Index.of(axis))
    return dimension if access.buffer.shape[dimension] == axis.extent else None


def _bytes(member: PartitionedKernel) -> tuple[float, int]:
    """The bytes that it touches for each index of its split axis, and those common to all indices."""
    axis, accesses = member.splits[0].axis, member.kernel.accesses
    varying = sum(access.bytes for access in accesses if axis in access.axes)
    return varying / axis.extent, sum(access.bytes for access in accesses) - varying


def _strip_length(members: Members, partition: int, target: Target, serial: bool) -> int:
    most = max(1, int(target.l2_bytes / target.costs.strips_in_l2 / max(_bytes(m)[0] for m in members)))
    if most >= partition:
        return partition
    # Strips tile every thread's partition exactly, so that only the axis's last one can be shorter.
    lengths = (n for n in range(most, 0, -1) if partition % n == 0 or serial)
    return max(lengths, key=lambda n: n * (1 + (n % target.lanes == 0) + (partition % n == 0)))


def _strip(
    member: PartitionedKernel, unfused_cycles: float, length: int, partition: int, target: Target
) -> PartitionedKernel | None:
    """The kernel for one strip, if what strips of this length add is less than what the cache saves."""
    if length == partition or ((axis := member.splits[0].axis) is member.vector and length % target.lanes):
        return None
    strip = partitioned(member.kernel, member.vector, (AxisSplit(axis, length),), target)
    each, fixed = _bytes(member)
    rereading = fixed * (ceil_div(partition, length) - 1) * target.costs.reread_byte
    added = strip.cycles * partition / length - unfused_cycles + rereading
    return strip if added <= each * partition * target.costs.fused_byte else None
