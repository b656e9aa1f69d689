"""Finds the matrix products that are large enough for cuBLAS to be quicker than a fused kernel.

for i, j reduce k: y[i, j] = tanh(sum(a[i, k] * b[k, j]))    becomes    t = a @ b, in cuBLAS
                                                                        for i, j: y[i, j] = tanh(t[i, j])
"""

from dataclasses import replace

from schuss.compiler.cuda.cost_model import CudaCostModel
from schuss.compiler.cuda.executable import Gemm
from schuss.compiler.cuda.schedule.normalize import canonical
from schuss.compiler.loopir.kernel import LOAD, Access, Axis, Buffer, Index, Kernel, Store, extents, load
from schuss.compiler.loopir.loops import loops_of


def isolate_gemm(kernel: Kernel, costs: CudaCostModel) -> list[Kernel]:
    """A product that cuBLAS is to take comes back alone, followed by its epilogue."""
    if not _is_large(kernel, costs) or as_gemm(kernel, costs):
        return [kernel]
    (total,) = kernel.reductions
    buffer = Buffer(extents(kernel.free), total.dtype)
    result = Access(buffer, tuple(map(Index.of, kernel.free)))
    bare = canonical(replace(kernel, stores=(Store(result, total),)))
    if not as_gemm(bare, costs):
        return [kernel]
    return [
        bare,
        canonical(replace(kernel, reduced=(), contraction=False).rewritten(exprs={total: load(result)})),
    ]


def as_gemm(kernel: Kernel, costs: CudaCostModel) -> tuple[Gemm, list[Access]] | None:
    """The call, and its three matrices."""
    (store, *others), free = kernel.stores, kernel.free
    if not _is_large(kernel, costs) or others or store.combine:
        return None
    # State is written only if no check has failed, which cuBLAS cannot know.
    if store.access.buffer.state or kernel.reductions != [store.value] or store.value.dtype.kind != "f":
        return None
    factors = store.value.args[0].args
    if len(kernel.reduced) != 1 or len(free) not in (2, 3) or any(x.op is not LOAD for x in factors):
        return None
    (*batch, n, m), (k,) = free, kernel.reduced
    a, b = sorted((factor.payload for factor in factors), key=lambda access: m not in access.axes)
    if n in a.axes or m in b.axes or min(m.extent, n.extent) < costs.min_cublas_side:
        return None
    accesses = [a, b, store.access]
    forms = [_form(access, *axes) for access, axes in zip(accesses, [(m, k), (k, n), (m, n)], strict=True)]
    strides = tuple(access.indices[0].factor(batch[0] if batch else None) for access in accesses)
    transposed, pitches = zip(*forms, strict=True)
    if 0 in pitches or transposed[2] or min(strides) < 0:
        return None
    count = batch[0].extent if batch else 1
    itemsize = store.value.dtype.itemsize
    return Gemm(itemsize, count, m.extent, n.extent, k.extent, transposed, pitches, strides), accesses


def _is_large(kernel: Kernel, costs: CudaCostModel) -> bool:
    """And sure to run: cuBLAS cannot skip the steps past a loop's count."""
    counted = any(loop.count for loop in loops_of(kernel))
    return kernel.contraction and kernel.points >= costs.min_cublas_products and not counted


def _form(access: Access, rows: Axis, columns: Axis) -> tuple[bool, int]:
    """Whether the matrix is transposed, and its pitch, which is 0 if cuBLAS has no name for its layout."""
    index = access.indices[0]
    for transposed, (along, across) in enumerate([(rows, columns), (columns, rows)]):
        if index.factor(along) == 1 and index.factor(across) >= along.extent and not index.indirects:
            return bool(transposed), index.factor(across)
    return False, 0
