"""Runs neighbouring kernels strip by strip, so that what one writes is still in cache when the next reads it.

This is what turns the passes of a softmax, a normalisation or an attention into one sweep over memory.
"""

from dataclasses import dataclass, field
from itertools import groupby

from schuss.compiler.cpu.schedule.layout import set_strides
from schuss.compiler.cpu.schedule.partition import Split, Task
from schuss.compiler.cpu.target import Target
from schuss.compiler.intmath import ceil_div
from schuss.compiler.loopir.kernel import Access, Axis, Buffer, Index


@dataclass
class Group:
    """A thread cuts its `share` of the split axis into strips, and runs all the tasks on each strip."""

    tasks: list[Task]
    share: int | None = None  # without one, there are no strips
    private: dict[Buffer, int] = field(default_factory=dict)  # only a strip of these exists; its dimension

    @property
    def cycles(self) -> float:
        strips = self.share / self.tasks[0].splits[0].share if self.share else 1
        return strips * sum(task.cycles for task in self.tasks)

    def __str__(self) -> str:
        tasks = "\n".join(map(str, self.tasks))
        return f"# in strips, up to {self.share} a thread:\n{tasks}\n# end of strips" if self.share else tasks


def in_strips(tasks: list[Task], target: Target, alone: bool) -> list[Group]:
    """`tasks` follow one another without a barrier. If a thread is `alone`, shares only name the axis."""

    def whole(task: Task) -> Task:
        return Task.of(task.kernel, task.vector, (), target) if alone and task.splits else task

    def axis_of(task: Task) -> tuple[int, int] | None:
        return (task.splits[0].axis.extent, task.splits[0].share) if len(task.splits) == 1 else None

    groups = []
    for sharing, members in groupby(tasks, axis_of):
        run = list(members)
        share = sharing[0 if alone else 1] if sharing else 0
        length = _strip_length(run, share, target, alone) if sharing else 0
        pairs = [(whole(task), _stripped(whole(task), task, length, share, target)) for task in run]
        for stripped, part in groupby(pairs, lambda pair: pair[1] is not None):
            plain, cut = zip(*part, strict=True)
            groups += [Group(list(cut), share)] if stripped and len(cut) > 1 else [Group([t]) for t in plain]
    return groups


def keep_private(groups: list[Group], target: Target) -> None:
    """A temporary that only one group uses needs room for one strip in each thread."""
    homes: dict[Buffer, tuple[int, int] | None] = {}  # the group and the dimension, if there is just one
    for number, group in enumerate(groups):
        for task in group.tasks:
            for access in task.kernel.accesses:
                dimension = _strip_dimension(access, task.splits[0].axis) if group.share else None
                home = None if dimension is None else (number, dimension)
                homes[access.buffer] = home if homes.get(access.buffer, home) == home else None
    for buffer, home in homes.items():
        if home:
            group, dimension = groups[home[0]], home[1]
            group.private[buffer] = dimension
            length = group.tasks[0].splits[0].share
            buffer.shape = (*buffer.shape[:dimension], length, *buffer.shape[dimension + 1 :])
            set_strides(buffer, buffer.innermost, target)


def _strip_dimension(access: Access, axis: Axis) -> int | None:
    """Of a temporary, the dimension that `axis` alone runs over, whole."""
    if access.buffer.slot is not None or Index.of(axis) not in access.indices:
        return None
    dimension = access.indices.index(Index.of(axis))
    return dimension if access.buffer.shape[dimension] == axis.extent else None


def _bytes(task: Task) -> tuple[float, int]:
    """That the task touches for each index of its split axis, and for all of them alike."""
    axis, accesses = task.splits[0].axis, task.kernel.accesses
    varying = sum(access.bytes for access in accesses if axis in access.axes)
    return varying / axis.extent, sum(access.bytes for access in accesses) - varying


def _strip_length(tasks: list[Task], share: int, target: Target, alone: bool) -> int:
    most = max(1, int(target.l2_bytes / 2 / max(_bytes(task)[0] for task in tasks)))
    if most >= share:
        return share
    # Strips tile every thread's share exactly, so that only the axis's last one can be shorter.
    lengths = (n for n in range(most, 0, -1) if share % n == 0 or alone)
    return max(lengths, key=lambda n: n * (1 + (n % target.lanes == 0) + (share % n == 0)))


def _stripped(whole: Task, shared: Task, length: int, share: int, target: Target) -> Task | None:
    """The task for one strip, if strips of this length suit it."""
    if length == share:
        return None
    axis = shared.splits[0].axis
    if axis is shared.vector and length % target.lanes:
        return None
    strip = Task.of(shared.kernel, shared.vector, (Split(axis, length),), target)
    strips = ceil_div(share, length)
    each, fixed = _bytes(shared)
    added = strip.cycles * share / length - whole.cycles + fixed * (strips - 1) * target.costs.reread_byte
    return strip if added <= each * share * target.costs.fused_byte else None
