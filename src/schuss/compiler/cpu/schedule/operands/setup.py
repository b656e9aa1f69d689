"""For a program that runs in a series: moves all that depends only on its fixed state into a *setup*.

    s[j] = rsqrt(v[j])                          in the first run only: s[j] = rsqrt(v[j]); u[j, k] = w[j, k]
    y[i, j] = s[j] Σ_k x[i, k] w[j, k]    →     y[i, j] = s[j] Σ_k x[i, k] u[j, k]

The other kernels choose their layouts first, so each product gets its weights as it wants them. The setup is
a loop of one step or none, and what it leaves for the others stays in the arena.
"""

import math
from collections.abc import Container
from dataclasses import replace

from schuss.compiler.cpu.schedule.layout import Vectorised, choose_layouts
from schuss.compiler.cpu.schedule.operands.panels import in_panels
from schuss.compiler.cpu.target import Target
from schuss.compiler.loopir.dependences import reads, writes
from schuss.compiler.loopir.kernel import (
    LOAD,
    Access,
    Buffer,
    Index,
    Kernel,
    LoopIndex,
    Store,
    expression,
    load,
)
from schuss.compiler.lowering.inplace import copy_kernel
from schuss.compiler.unit import CompileUnit
from schuss.ir import primitives as p


class Setup:
    """Takes its kernels out of `kernels`, and leaves the others in `rest`."""

    def __init__(self, kernels: list[Kernel], unit: CompileUnit) -> None:
        self._unit, self._varying = unit, _varying_buffers(kernels, unit.fixed_slots())
        self._kernels = [kernel for kernel in kernels if self._varying.isdisjoint(writes(kernel))]
        self._sources: dict[Buffer, Buffer] = {}  # of the copies, which have no layout yet
        self.rest = [
            self._on_copies(kernel) for kernel in kernels if self._varying.intersection(writes(kernel))
        ]

    def _on_copies(self, kernel: Kernel) -> Kernel:
        """With a copy of each weight that it multiplies by."""
        replaced = {}
        for factor in kernel.reductions[0].args[0].args if kernel.contraction else ():
            source = factor.payload.buffer if factor.op is LOAD else None
            if source and source.slot is not None and self._is_fixed(factor.payload):
                self._sources[copy := Buffer(source.shape, source.dtype)] = source
                replaced[factor] = load(factor.payload._replace(buffer=copy))
        return kernel.rewritten(exprs=replaced) if replaced else kernel

    def _is_fixed(self, access: Access) -> bool:
        """And read whole, or nearly: a copy of a table from which few rows are taken would not pay."""
        is_most = 2 * access.elements > math.prod(access.buffer.shape)
        return (
            is_most and access.buffer not in self._varying and not (access.indirects or access.loop_indices)
        )

    def before(self, rest: list[Vectorised], target: Target) -> list[Vectorised]:
        """The whole program, given the others with their layouts."""
        result, copies = [], []
        for each in rest:
            parts, packers = in_panels(each, self._is_fixed, target)
            result += parts
            copies += [packer.rewritten(access=self._in_source) for packer in packers]
        read = dict.fromkeys(buffer for kernel, _ in result for buffer in reads(kernel))
        copies += [copy_kernel(self._sources[copy], copy) for copy in read if copy in self._sources]
        if not (kernels := self._kernels + copies):
            return result
        loop = LoopIndex(1, count=(count := Buffer((), p.INT64)), setup=True)
        flag = expression(p.CAST, (load(self._flag()),), p.INT64)
        header = Kernel((), (), (Store(Access(count, ()), flag),))
        return choose_layouts([header, *(replace(kernel, loop=loop) for kernel in kernels)], target) + result

    def _in_source(self, access: Access) -> Access:
        return access._replace(buffer=self._sources.get(access.buffer, access.buffer))

    def _flag(self) -> Access:
        constants, slot = self._unit.constants, len(self._unit.graph.inputs)
        table = Buffer(constants.shape, constants.dtype, slot, (1,), size=constants.size)
        return Access(table, (Index((), constants.size - 1),))


def _varying_buffers(kernels: list[Kernel], fixed_slots: Container[int]) -> set[Buffer]:
    """Those whose contents may differ from one run to the next, or within a run."""
    buffers = {access.buffer for kernel in kernels for access in kernel.accesses}
    varying = {b for b in buffers if b.overwritten or (b.slot is not None and b.slot not in fixed_slots)}
    count = -1
    while count != len(varying):  # a later kernel may write to another part of a buffer
        count = len(varying)
        for kernel in kernels:
            if kernel.loop or kernel.checks or not varying.isdisjoint(reads(kernel) + writes(kernel)):
                varying.update(writes(kernel))
    return varying
