"""Tile fusion: strip-mines neighbouring kernels and runs them all on one strip at a time, so that what one
writes is still in cache when the next reads it. A softmax or an attention becomes one sweep over memory.

    for i<3840: e[i] = exp(x[i])           for s<32:
    for i<3840: y[i] = e[i] / Σ e[i]   →       for i<120: e[i] = exp(x[120s + i])    # e keeps only 120 rows
                                               for i<120: y[120s + i] = e[i] / Σ e[i]
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby

from schuss.compiler.cpu.schedule.layout import set_strides
from schuss.compiler.cpu.schedule.partition import AxisSplit, Members, PartitionedKernel, owners, partitioned
from schuss.compiler.cpu.target import Target
from schuss.compiler.intmath import ceil_div
from schuss.compiler.loopir.dependences import writes
from schuss.compiler.loopir.kernel import Access, Buffer, Kernel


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
    for run in _runs(chain, target):
        unfused = [partitioned(m.kernel, m.vector, (), target) if serial and m.splits else m for m in run]
        if len(run) == 1:
            yield FusionGroup(unfused)
            continue
        sizes = [member.splits[0].axis.extent if serial else member.splits[0].size for member in run]
        units = math.gcd(*sizes)
        length = _strip_length(run, sizes, target, serial)
        strips = [
            _strip(member, whole.cycles, length * size // units, size, target)
            for member, whole, size in zip(run, unfused, sizes, strict=True)
        ]
        for suited, own in groupby(
            zip(unfused, strips, sizes, strict=True), lambda each: each[1] is not None
        ):
            plain, cut, (size, *_) = zip(*own, strict=True)
            if suited and len(cut) > 1:
                yield FusionGroup(list(cut), size)
            else:
                yield from (FusionGroup([member]) for member in plain)


def _runs(chain: Members, target: Target) -> Iterator[Members]:
    """Kernels that can take the same strips. A few that cannot are put off, with all that needs them."""
    pending = deque(chain)
    while pending:
        run, later = [pending.popleft()], list[PartitionedKernel]()
        while pending and len(run[0].splits) == 1 and _can_wait(later, target):
            member = pending.popleft()
            is_free = not any(_must_follow(member.kernel, other.kernel) for other in later)
            (run if is_free and _can_join(run, member, target) else later).append(member)
        pending.extendleft(reversed(later))
        yield run


def _can_wait(later: Members, target: Target) -> bool:
    """What they read stays in memory meanwhile."""
    held = sum(access.bytes for member in later for access in member.kernel.loads)
    return len(later) < target.costs.max_put_off and held <= target.costs.max_put_off_bytes


def _must_follow(second: Kernel, first: Kernel) -> bool:
    def touches(kernel: Kernel, buffers: list[Buffer]) -> bool:
        return any(access.buffer in buffers for access in kernel.accesses)

    return first.checks or second.checks or touches(second, writes(first)) or touches(first, writes(second))


def _can_join(run: Members, member: PartitionedKernel, target: Target) -> bool:
    """Threads must share it alike. Its steps may be coarser, as split-K's are, if one fits the cache."""
    if len(member.splits) != 1:
        return False
    (axis, size), (first_axis, first_size) = member.splits[0], run[0].splits[0]
    if size * first_axis.extent != first_size * axis.extent:
        return False
    both = [*run, member]
    sizes = [each.splits[0].size for each in both]
    return len(set(sizes)) == 1 or _unit_bytes(both, sizes) <= target.l2_bytes


def _privatise(groups: list[FusionGroup], target: Target) -> None:
    """Shrinks each temporary that only one group uses to a single strip, of which each thread has its own."""
    homes: dict[Buffer, tuple[int, int, int] | None] = {}  # the group, the dimension and a strip's length
    for number, group in enumerate(groups):
        for member in group.members:
            for access in member.kernel.accesses:
                strip = _strip_of(access, member.splits[0]) if group.partition else None
                home = strip and (number, *strip)
                homes[access.buffer] = home if homes.get(access.buffer, home) == home else None
    for buffer, home in homes.items():
        if home:
            number, dimension, length = home
            groups[number].private[buffer] = dimension
            buffer.shape = (*buffer.shape[:dimension], length, *buffer.shape[dimension + 1 :])
            set_strides(buffer, buffer.innermost, target)


def _strip_of(access: Access, split: AxisSplit) -> tuple[int, int] | None:
    """The dimension of a temporary that the strips divide among them, and a strip's length there."""
    blocks = owners(access, (split,))
    if access.buffer.slot is not None or blocks is None:
        return None
    ((dimension, _, length, _),) = blocks
    is_whole = access.indices[dimension].bounds == (0, access.buffer.shape[dimension] - 1)
    return (dimension, length) if is_whole else None


def _bytes(member: PartitionedKernel) -> tuple[float, int]:
    """The bytes that it touches for each index of its split axis, and those common to all indices."""
    axis, accesses = member.splits[0].axis, member.kernel.accesses
    varying = sum(access.bytes for access in accesses if axis in access.axes)
    return varying / axis.extent, sum(access.bytes for access in accesses) - varying


def _unit_bytes(members: Members, sizes: list[int]) -> float:
    """The most that one kernel touches in the thinnest strip that all their partitions divide into."""
    most = max(_bytes(member)[0] * size for member, size in zip(members, sizes, strict=True))
    return most / math.gcd(*sizes)


def _strip_length(members: Members, sizes: list[int], target: Target, serial: bool) -> int:
    """As a multiple of the thinnest."""
    partition = math.gcd(*sizes)
    most = max(1, int(target.l2_bytes / target.costs.strips_in_l2 / _unit_bytes(members, sizes)))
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
