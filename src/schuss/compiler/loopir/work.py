"""Describes kernels for a profile."""

import math
from collections.abc import Sequence

from schuss.compiler.loopir.dependences import reads, writes
from schuss.compiler.loopir.kernel import Axis, Buffer, Kernel, extents
from schuss.ir.graph import Node
from schuss.ir.primitives import OpKind
from schuss.ir.profiling import Origin, Work


def work_of(kernels: Sequence[Kernel], inputs: Sequence[Node]) -> dict[Kernel, Work]:
    """A copy that the compiler has added takes the origin of the next kernel that reads it."""
    result: dict[Kernel, Work] = {}
    readers: dict[Buffer, tuple[Origin, ...]] = {}
    for kernel in reversed(kernels):
        origins = kernel.origins or next((readers[b][:1] for b in writes(kernel) if readers.get(b)), ())
        if origins and origins[0].phase == "update":  # it belongs to the layer that read the weight first
            owners = (inputs[b.slot].origin for b in writes(kernel) if b.state and b.slot is not None)
            if owner := next((each for each in owners if each and each.phase == "forward"), None):
                origins = (owner._replace(phase="update"), *origins[1:])
        readers |= dict.fromkeys(reads(kernel), origins)
        loops = _product(kernel.free) + (f" over {_product(kernel.reduced)}" if kernel.reduced else "")
        result[kernel] = Work(origins, loops, _flops(kernel), sum(access.bytes for access in kernel.accesses))
    return result


def _product(axes: tuple[Axis, ...]) -> str:
    return "x".join(map(str, extents(axes))) or "1"


def _flops(kernel: Kernel) -> int:
    """A function such as `exp` counts as one, and a product's epilogue as none."""
    if kernel.contraction:
        terms = 2 if kernel.reductions[0].args[0].op.name == "dot" else 1  # of a pair of bfloat16
        return 2 * terms * kernel.points
    computed = (expr for expr in kernel.exprs if expr.dtype.kind == "f" and expr.op.kind is not OpKind.SOURCE)
    spans = (expr.axes.union(expr.args[0].axes) for expr in computed)
    return sum(min(math.prod(extents(axes)), kernel.points) for axes in spans)
