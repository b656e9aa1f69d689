"""Puts the kernels in an order in which they can overwrite the state that they update.

for i: new_w[i] = w[i] - g[i]    becomes    reduce i: out = sum(w[i])
reduce i: out = sum(w[i])                   for i: w[i] = w[i] - g[i]
"""

from collections import defaultdict

from schuss.compiler.loopir.dependences import DependenceGraph, reads
from schuss.compiler.loopir.kernel import Access, Buffer, Kernel, Store, load
from schuss.compiler.lowering.lower import build_kernel


def update_in_place(kernels: list[Kernel], updates: dict[Buffer, Buffer]) -> list[Kernel]:
    """An update waits for every reader of the old value, and for every check, so that a failed step changes
    nothing. Where its kernel cannot wait, the new value goes to a temporary and is copied afterwards.
    """
    kernels, order = list(kernels), DependenceGraph()
    readers: dict[Buffer, list[int]] = defaultdict(list)
    for number, kernel in enumerate(kernels):
        order.add_kernel(number, kernel)
        for buffer in reads(kernel):
            readers[buffer].append(number)

    checks = [number for number, kernel in enumerate(kernels) if kernel.checks]
    for last_all_reduce in [number for number in checks if kernels[number].all_reduce][-1:]:
        for check in checks:  # it is the last chance to tell the other ranks of a failure
            order.delay(last_all_reduce, [check])
    for old, new in updates.items():
        for writer in order.writers[new]:  # one, or none for an empty array
            pointwise = _reads_only_what_it_writes(kernels[writer], old, new)
            if pointwise and order.delay(writer, readers[old] + checks):
                new.alias_of = (old, lambda at: at)
            else:
                order.add(len(kernels), [writer, *readers[old], *checks])
                kernels.append(copy_kernel(new, old))
    return [kernels[number] for number in order.sorted()]


def _reads_only_what_it_writes(kernel: Kernel, old: Buffer, new: Buffer) -> bool:
    written = next(store.access.indices for store in kernel.stores if store.access.buffer is new)
    return all(access.indices == written for access in kernel.loads if access.buffer is old)


def copy_kernel(source: Buffer, target: Buffer) -> Kernel:
    return build_kernel(source.shape, (), lambda at, _: Store(Access(target, at), load(Access(source, at))))


def resolved(access: Access) -> Access:
    """As an access to the buffer that has the memory."""
    if not access.buffer.alias_of:
        return access
    holder, where = access.buffer.alias_of
    return Access(holder, where(access.indices))
