"""Gives a loop's products copies of their invariant operands.

    for t: y[i, j] = Σ_k h[i, k] w[j, k]    →    v[j, k] = w[j, k];  for t: y[i, j] = Σ_k h[i, k] v[j, k]

The copy takes the layout that this product wants, where `w` might be transposed again at every step.
"""

from schuss.compiler.loopir.dependences import writes
from schuss.compiler.loopir.kernel import LOAD, Access, Buffer, Kernel, LoopIndex, load
from schuss.compiler.loopir.loops import insert_before, loops_of
from schuss.compiler.lowering.inplace import copy_kernel


class Invariance:
    """Which loops leave a buffer as it is."""

    def __init__(self, kernels: list[Kernel]) -> None:
        self._written = {
            (loop, buffer) for each in kernels for loop in loops_of(each) for buffer in writes(each)
        }

    def outermost(self, buffer: Buffer, reader: Kernel) -> LoopIndex | None:
        """Of the loops around `reader`."""
        return next((loop for loop in loops_of(reader) if (loop, buffer) not in self._written), None)


def copy_invariant_operands(kernels: list[Kernel]) -> list[Kernel]:
    result: list[Kernel] = []
    invariance = Invariance(kernels)
    copies: dict[tuple[object, ...], Buffer] = {}  # products that sum along the same dimensions share one
    for kernel in kernels:
        factors = kernel.reductions[0].args[0].args if kernel.loop and kernel.contraction else ()
        replaced = {}
        for factor in (factor for factor in factors if factor.op is LOAD):
            old: Access = factor.payload
            loop = invariance.outermost(old.buffer, kernel)
            if loop is None or old.indirects or kernel.loop in old.loop_indices:
                continue
            key = old.buffer, loop, *(index.axes.isdisjoint(kernel.reduced) for index in old.indices)
            if key not in copies:
                copies[key] = Buffer(old.buffer.shape, old.buffer.dtype)
                insert_before(loop, result, [copy_kernel(old.buffer, copies[key])])
            replaced[factor] = load(old._replace(buffer=copies[key]))
        result.append(kernel.rewritten(exprs=replaced) if replaced else kernel)
    return result
