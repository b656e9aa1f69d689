"""Loop coalescing: two loops become one where every index runs on from the inner one's end into the outer.

for i<4, j<6: y[6*i+j] = x[6*i+j]    becomes    for k<24: y[k] = x[k]
"""

from collections.abc import Callable, Collection, Iterable

from schuss.compiler.loopir.kernel import IOTA, Axis, Index, Kernel


def coalesce(
    kernel: Kernel,
    pairs: Callable[[tuple[Axis, ...]], Iterable[tuple[Axis, Axis]]],
    vector: Axis | None = None,
    kept: Collection[Axis] = (),
) -> tuple[Kernel, Axis | None]:
    """Tries the `pairs` of an outer and an inner axis, but none in `kept`. The accesses must be flat.

    `vector` may only be the inner axis of a pair. The second result is the axis that it has become.
    """
    indices = [access.indices[0] for access in kernel.accesses]
    indices += [expr.payload for expr in kernel.exprs if expr.op is IOTA]
    for outer, inner in (*pairs(kernel.free), *pairs(kernel.reduced)):
        if outer is vector or outer in kept or inner in kept:
            continue
        if all(index.factor(outer) == index.factor(inner) * inner.extent for index in indices):
            both = Axis(outer.extent * inner.extent)
            kernel = kernel.rewritten({outer: Index(), inner: Index.of(both)})
            return coalesce(kernel, pairs, both if vector is inner else vector, kept)
    return kernel, vector
