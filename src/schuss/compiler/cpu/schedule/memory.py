"""Lays out a program's arena: the temporaries that partitions share, and those that each has to itself.

    h[i<64, j] = f(x[i, j]);  y[i<64, j] = g(h[i, j]), in 4 partitions    →    each has its own h[16, j]

Memory is reused. If buffers of all shapes took turns in one region, a thread would write to lines that
another holds in its cache, even where they exchange no data.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from schuss.compiler.cpu.schedule.barriers import Superstep
from schuss.compiler.cpu.schedule.dedup import Calls
from schuss.compiler.cpu.schedule.layout import set_strides
from schuss.compiler.cpu.schedule.loop_nest import Nests
from schuss.compiler.cpu.schedule.partition import Blocks, Members, owners
from schuss.compiler.cpu.target import Target
from schuss.compiler.intmath import round_up
from schuss.compiler.loopir.kernel import Buffer, Kernel
from schuss.compiler.loopir.loops import lifetimes_over_loops
from schuss.compiler.lowering.memory_plan import first_fit
from schuss.ir.storage import CACHE_LINE

Locals = dict[Buffer, tuple[Blocks, ...]]  # each partition has its block of these in its own memory


class Arena(NamedTuple):
    """The record of failed checks, then the shared temporaries, then each partition's own. All in bytes."""

    shared: dict[Buffer, int]
    shared_size: int
    own: dict[Buffer, int]  # from the start of a partition's part
    own_size: int
    scratch: dict[Kernel, list[Buffer]]  # among `own`: where each of a kernel's calls packs its operand
    local: Locals  # among `own`

    def zeros(self, threads: int) -> list[tuple[int, int]]:
        """The spans that the program expects to find zero: the record, and the buffers that have halos."""
        starts = [self.shared_size + number * self.own_size for number in range(threads)]
        places = [
            *self.shared.items(),
            *((buffer, start + at) for buffer, at in self.own.items() for start in starts),
        ]
        halos = {(at, at + _room(buffer)) for buffer, at in places if buffer.written_regions}
        return [(0, min(self.shared.values(), default=self.shared_size)), *sorted(halos)]

    def __str__(self) -> str:
        return f"{self.shared_size} bytes shared: {self.shared}\n{self.own_size} a partition: {self.own}"


def localise(members: Members, supersteps: list[Superstep], threads: int, target: Target) -> Locals:
    """Gives the strides of one block to each temporary of which no partition touches another's block.

    `members` have their partitions still, where those in `supersteps` may be cut into strips.
    """
    private = {buffer for superstep in supersteps for group in superstep.groups for buffer in group.private}
    homes: dict[Buffer, tuple[Blocks, ...] | None] = {}
    for kernel, _, splits, _ in members:
        for access in kernel.accesses:
            if access.buffer.slot is None and access.buffer.padded and access.buffer not in private:
                blocks = owners(access, splits)
                homes[access.buffer] = blocks if homes.get(access.buffer, blocks) == blocks else None
    local: Locals = {}
    for buffer, blocks in homes.items():
        if not blocks or any(each.start for each in blocks):
            continue
        lengths = {each.dimension: each.length for each in blocks}
        block = replace(buffer, shape=tuple(lengths.get(d, n) for d, n in enumerate(buffer.shape)))
        set_strides(block, buffer.innermost, target)
        if threads * block.size <= target.costs.max_local_growth * buffer.size:
            buffer.strides, buffer.size, local[buffer] = block.strides, block.size, blocks
            buffer.written_regions = buffer.written_regions and (buffer.written_regions, blocks)
    return local


def plan_arena(supersteps: list[Superstep], local: Locals, calls: Calls, nests: Nests, checks: int) -> Arena:
    """A shared buffer's lifetime is counted in supersteps, and that of a partition's own in kernels."""
    groups = [group for superstep in supersteps for group in superstep.groups]
    private = {buffer for group in groups for buffer in group.private}

    def temporaries(members: Members) -> list[Buffer]:
        buffers = (access.buffer for member in members for access in member.kernel.accesses)
        return [buffer for buffer in buffers if buffer.slot is None]

    sizes = {kernel: [nests[call.canonical].scratch_bytes for call in own] for kernel, own in calls.items()}
    scratch = {kernel: [Buffer((n,), np.dtype("u1"), size=n) for n in own] for kernel, own in sizes.items()}
    own_uses, loops = [], []
    for group in groups:  # these serve every strip, so they live as long as the group
        lasting = [buffer for member in group.members for buffer in scratch[member.kernel]]
        lasting += [buffer for buffer in temporaries(group.members) if buffer in local]
        for member in group.members:
            own_uses.append(lasting + [buffer for buffer in temporaries([member]) if buffer in private])
            loops.append(member.kernel.loop)
    shared_uses = [
        [b for b in temporaries(s.members) if b not in private and b not in local] for s in supersteps
    ]
    shared_uses = lifetimes_over_loops(shared_uses, [superstep.loop for superstep in supersteps])
    counts = {each.count for loop in loops if loop for each in loop.nest}  # which are shared
    own_uses = [[b for b in uses if b not in counts] for uses in lifetimes_over_loops(own_uses, loops)]
    record = round_up(8 * (1 + 2 * checks), CACHE_LINE)
    return Arena(*first_fit(shared_uses, record, _room), *first_fit(own_uses, 0, _room), scratch, local)


def _room(buffer: Buffer) -> int:
    """Its size, as an odd number of lines: between buffers whole pages apart, loads would wait on stores."""
    return round_up(buffer.size * buffer.dtype.itemsize, CACHE_LINE) | CACHE_LINE
