"""Kernels that repeat. While they are fused and ordered, a loop stands among them as one kernel. After that
they form one list, in which each knows its loop and those of a loop are neighbours.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import TypeVar

from schuss.compiler.loopir.kernel import Access, Buffer, Kernel, LoopIndex
from schuss.ir.locks import cached_property

T = TypeVar("T")


@dataclass(frozen=True, eq=False, kw_only=True)
class Repeated(Kernel):
    """A whole loop, seen from outside: it makes every access of its body."""

    index: LoopIndex
    body: list[Kernel]
    carries: dict[Buffer, Buffer] = field(default_factory=dict)  # each with the temporary of its next value
    stacks: list[Buffer] = field(default_factory=list)

    def with_body(self, body: list[Kernel]) -> "Repeated":
        return replace(self, body=body, stores=tuple(store for kernel in body for store in kernel.stores))

    @cached_property
    def loads(self) -> list[Access]:
        """It takes over each carry's first value, even if its body reads none of that."""
        given = [Access(buffer, ()) for buffer in (self.index.count, *self.carries) if buffer]
        return given + [access for kernel in self.body for access in kernel.loads]

    def __str__(self) -> str:
        return "\n    ".join([f"{self.index.header}:", *"\n".join(map(str, self.body)).splitlines()])


def loops_of(kernel: Kernel) -> list[LoopIndex]:
    """Outermost first."""
    return kernel.loop.nest if kernel.loop else []


def insert_before(loop: LoopIndex, kernels: list[Kernel], new: Iterable[Kernel]) -> None:
    """Into a list that ends within the loop, or just before it."""
    start = len(kernels)
    while start and loop in loops_of(kernels[start - 1]):
        start -= 1
    kernels[start:start] = (replace(kernel, loop=loop.outer) for kernel in new)


def flattened_loops(kernels: Sequence[Kernel], loop: LoopIndex | None = None) -> Iterator[Kernel]:
    for kernel in kernels:
        if isinstance(kernel, Repeated):
            yield from flattened_loops(kernel.body, kernel.index)
        else:
            yield replace(kernel, loop=loop) if loop else kernel


def by_inner_loop(
    items: Sequence[T], loop_of: Callable[[T], LoopIndex | None], within: LoopIndex | None = None
) -> Iterator[tuple[LoopIndex | None, list[T]]]:
    """The items of the loop `within`, in runs: those of one inner loop, or with None those of none."""

    def inner(item: T) -> LoopIndex | None:
        loop = loop_of(item)
        return next((each for each in loop.nest if each.outer is within), None) if loop else None

    return ((loop, list(run)) for loop, run in groupby(items, inner))


def lifetimes_over_loops(
    uses: Sequence[list[Buffer]], loops: Sequence[LoopIndex | None]
) -> list[list[Buffer]]:
    """From the buffers in use at each moment, and its loop: what a loop shares lives for all its steps."""
    spans: dict[LoopIndex, range] = {}
    times: dict[Buffer, list[int]] = {}
    for time, (buffers, innermost) in enumerate(zip(uses, loops, strict=True)):
        for loop in innermost.nest if innermost else ():
            spans[loop] = range(spans[loop].start if loop in spans else time, time + 1)
        for buffer in buffers:
            times.setdefault(buffer, []).append(time)
    result = [list(buffers) for buffers in uses]
    for loop, span in spans.items():
        used = dict.fromkeys(buffer for time in span for buffer in uses[time])
        shared = [buffer for buffer in used if times[buffer][0] not in span or times[buffer][-1] not in span]
        for time in (span[0], -1 if loop.setup else span[-1]):
            result[time] += [*shared, *([loop.count] if loop.count else [])]
    return result
