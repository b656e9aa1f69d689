"""Copies an input into another layout, where a convolution would otherwise gather each element many times.

    y[n, i] = Σ_k x[n, i + k] w[k]    →    c[n, i] = x[n, i];    y[n, i] = Σ_k c[n, i + k] w[k]

The copy is offered before layouts are chosen, and taken back if it gets the layout that the input has.
"""

import math

from schuss.compiler.cpu.cost_model import CpuCostModel
from schuss.compiler.cpu.schedule.layout import Vectorised
from schuss.compiler.loopir.dependences import reads
from schuss.compiler.loopir.kernel import LOAD, Access, Buffer, Kernel, extents, load
from schuss.compiler.lowering.inplace import copy_kernel


class InputCopies:
    def __init__(self, costs: CpuCostModel) -> None:
        self._costs = costs
        self._sources: dict[Buffer, Buffer] = {}

    def offered(self, kernels: list[Kernel]) -> list[Kernel]:
        result, copies = [], dict[Buffer, Buffer]()
        for kernel in kernels:
            replaced = {}
            for factor in kernel.reductions[0].args[0].args if kernel.contraction and not kernel.loop else ():
                if factor.op is LOAD and self._may_pay(factor.payload, kernel):
                    if (source := factor.payload.buffer) not in copies:
                        copies[source] = Buffer(source.shape, source.dtype)
                        result.append(copy_kernel(source, copies[source]))
                    replaced[factor] = load(factor.payload._replace(buffer=copies[source]))
            result.append(kernel.rewritten(exprs=replaced) if replaced else kernel)
        self._sources = {copy: source for source, copy in copies.items()}
        return result

    def settled(self, kernels: list[Vectorised]) -> list[Vectorised]:
        idle = {copy: source for copy, source in self._sources.items() if copy.innermost == source.innermost}

        def original(access: Access) -> Access:
            return access._replace(buffer=idle.get(access.buffer, access.buffer))

        return [
            Vectorised(kernel.rewritten(access=original) if idle.keys() & reads(kernel) else kernel, vector)
            for kernel, vector in kernels
            if kernel.stores[0].access.buffer not in idle
        ]

    def _may_pay(self, access: Access, kernel: Kernel) -> bool:
        """A plain product packs its operand once anyway. One with windows or groups cannot."""
        buffer, size = access.buffer, math.prod(access.buffer.shape)
        if buffer.strides is None or buffer.overwritten or access.indirects:
            return False
        first, second = kernel.reductions[0].args[0].args
        has_windows = math.prod(extents(access.axes)) > size
        is_grouped = not (first.axes & second.axes).isdisjoint(kernel.free)
        return (has_windows or is_grouped) and kernel.points >= self._costs.min_copy_uses * size
