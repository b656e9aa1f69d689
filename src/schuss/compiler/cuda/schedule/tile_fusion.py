"""Strip mining. Where each strip of rows reads only what the same strip of an earlier kernel wrote, one block
can run both kernels, with a barrier between them in place of a launch.

    for i<32: h[i] = f(x[i])    becomes, in block b<8,    for i<4: h[4*b+i] = f(x[4*b+i]); barrier
    for i<32: y[i] = g(h[i])                              for i<4: y[4*b+i] = g(h[4*b+i])
"""

from typing import NamedTuple

import numpy as np

from schuss.compiler.loopir.kernel import PARAMETER, Access, Axis, Expr, Index, Indirect, Kernel, expression

Footprint = list[tuple[int, int]]  # the strip's number has these digits: each is address // stride % count


class Strip(NamedTuple):
    """One strip of a kernel. Without `digits` it is the whole kernel, which every block then repeats."""

    kernel: Kernel
    whole: Kernel
    digits: dict[Expr, int]  # of the strip's number, each with its radix
    lengths: dict[Axis, int]  # along the whole kernel's axes that are cut


def strip_of(kernel: Kernel, count: int) -> Strip | None:
    lengths = _lengths(kernel, count)
    if lengths is None:
        repeatable = not any(s.access.buffer.overwritten or kernel.conflicts(s) for s in kernel.stores)
        return Strip(kernel, kernel, {}, {}) if repeatable else None
    digits, indices = {}, {}
    for number, (axis, length) in enumerate(lengths.items()):
        digit = expression(PARAMETER, (), np.dtype(np.int32), number)
        digits[digit] = axis.extent // length
        which = Index.of(Indirect(digit, digits[digit]))
        indices[axis] = Index.sum([(which, length), (Index.of(Axis(length)), 1)])
    return Strip(kernel.rewritten(indices), kernel, digits, lengths)


def strip_counts(kernel: Kernel, sm_count: int) -> set[int]:
    """One strip for each row, and the most strips that each get an SM."""
    if not kernel.free:
        return set()
    most = next(count for count in range(sm_count, 0, -1) if _lengths(kernel, count) is not None)
    rows = kernel.free[0].extent
    return {most, rows} if rows <= 2 * sm_count else {most}


def _lengths(kernel: Kernel, count: int) -> dict[Axis, int] | None:
    """Equal strips along the leading axes."""
    lengths = {}
    for axis in kernel.free:
        pieces = min(count, axis.extent)
        if pieces == 1 or count % pieces or axis.extent % pieces:
            break
        lengths[axis], count = axis.extent // pieces, count // pieces
    return lengths if count == 1 else None


def footprint(access: Access, strip: Strip) -> Footprint | None:
    """How an address tells which strip touches it, if it does. `access` is the whole kernel's.

    With 32 rows of 10 cut into 8 strips, `10*row + column` gives [(40, 8)]. `10*row + 10` gives None, as it
    reaches into the next strip.
    """
    index = access.indices[0]
    result: Footprint = []
    for axis, length in strip.lengths.items():
        factor = index.factor(axis)
        stride, count = factor * length, axis.extent // length
        if factor <= 0:
            return None
        period = stride * count
        others = tuple((term, f) for term, f in index.terms if term is not axis and f % period)
        least, greatest = Index(others, index.constant % period).bounds
        if least < 0 or greatest + factor * (length - 1) >= stride:
            return None
        if result and result[-1][0] == period:
            count *= result.pop()[1]
        result.append((stride, count))
    return result or None
