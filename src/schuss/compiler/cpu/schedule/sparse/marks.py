"""Finds the factors whose zeros are worth skipping, and marks them."""

import math

from schuss.compiler.cpu.schedule.layout import Vectorised
from schuss.compiler.cpu.schedule.register_tile import best_tile
from schuss.compiler.cpu.schedule.sparse.tiles import is_sparse, product_term
from schuss.compiler.cpu.target import Target
from schuss.compiler.loopir.access import operands, write_conflict
from schuss.compiler.loopir.kernel import LOAD, Buffer, Expr, Kernel, expression, extents
from schuss.ir import primitives as p


def mark_sparse_factors(kernels: list[Kernel], target: Target) -> list[Kernel]:
    """Before layouts are chosen, since only the broadcast operand's zeros can be skipped."""
    sparse: dict[Buffer, bool] = {}
    for kernel in kernels:
        rectified = _rectified(kernel, sparse)
        for (buffer, *_), value, combine in kernel.stores:
            sparse[buffer] = sparse.get(buffer, buffer.slot is None) and value in rectified and not combine

    def marked(kernel: Kernel) -> Kernel:
        factors = term.args if (term := product_term(kernel)) else ()
        found = [n for n, each in enumerate(factors) if each.op is LOAD and sparse.get(each.payload.buffer)]
        return _with_marks(kernel, tuple(n for n in found if _pays(kernel, n, target)))

    return list(map(marked, kernels))


def settle_marks(kernels: list[Vectorised]) -> list[Vectorised]:
    """Drops those that the layout has no use for. The rest set the order of sums, in every partition."""
    return [
        Vectorised(kernel if is_sparse(kernel, vector) else _with_marks(kernel, ()), vector)
        for kernel, vector in kernels
    ]


def _with_marks(kernel: Kernel, positions: tuple[int, ...]) -> Kernel:
    if not (term := product_term(kernel)) or term.payload == (positions or None):
        return kernel
    return kernel.rewritten(exprs={term: expression(p.MUL, term.args, term.dtype, positions or None)})


def _pays(kernel: Kernel, position: int, target: Target) -> bool:
    factors = kernel.reductions[0].args[0].args
    own, other = factors[position], factors[1 - position]
    columns = [axis for axis in kernel.free if axis in other.axes - own.axes]
    vector = max(columns, key=lambda axis: axis.extent, default=None)
    if not (pair := operands(kernel, vector)) or write_conflict(kernel, vector).serial:
        return False
    if any(access.indirects or math.prod(extents(access.axes)) > access.elements for access in pair):
        return False  # it has windows, and is Winograd's
    dense, sparse = (best_tile(_with_marks(kernel, at), vector, target, [], {}) for at in ((), (position,)))
    return sparse.cycles * target.costs.min_sparse_gain <= dense.cycles


def _rectified(kernel: Kernel, sparse: dict[Buffer, bool]) -> set[Expr]:
    """The expressions that are zero, or false, wherever some value has the wrong sign."""
    found: set[Expr] = set()
    for expr in kernel.exprs:
        zeros = [arg.op is p.CONSTANT and arg.payload == 0 for arg in expr.args]
        among = [arg in found for arg in expr.args]
        if expr.op is LOAD:
            holds = sparse.get(expr.payload.buffer, False)
        elif expr.op in (p.MAXIMUM, p.LESS):
            holds = any(zeros) and expr.args[0].dtype.kind == "f" and not any(map(_is_shifted, expr.args))
        elif expr.op is p.WHERE:
            _, then, otherwise = expr.args  # the gradient, or a clamp or a mask with one value
            holds = (
                (among[0] and zeros[2]) or (among[1] and not otherwise.axes) or (among[2] and not then.axes)
            )
        elif expr.op is p.DIV:
            holds = among[0]
        else:
            holds = expr.op in (p.MUL, p.AND, p.MINIMUM, p.CAST) and any(among)
        if holds:
            found.add(expr)
    return found


def _is_shifted(expr: Expr) -> bool:
    """As in hardswish's `relu(x + 3)`, which is seldom zero."""
    return expr.op in (p.ADD, p.SUB) and not all(arg.axes for arg in expr.args)
