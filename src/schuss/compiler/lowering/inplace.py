"""Puts the kernels in an order in which they can overwrite the state that they update.

    for i: new_w[i] = w[i] - g[i]    becomes    reduce i: out = sum(w[i])
    reduce i: out = sum(w[i])                   for i: w[i] = w[i] - g[i]

A write to a part of an array likewise goes to the array itself, if all else that reads it can come first:

    for i: new_w[i] = w[i]           becomes    reduce i: out = sum(w[i])
    for k: new_w[rows[k]] = x[k]                for k: w[rows[k]] = x[k]
    reduce i: out = sum(w[i])
"""

from collections import defaultdict

from schuss.compiler.loopir.dependences import DependenceGraph, reads
from schuss.compiler.loopir.kernel import Access, Buffer, Kernel, Store, load
from schuss.compiler.loopir.loops import Repeated
from schuss.compiler.lowering.lower import build_kernel


def update_in_place(kernels: list[Kernel], updates: dict[Buffer, Buffer]) -> list[Kernel]:
    """An update waits for every reader of the old value, and for every check, so that a failed step changes
    nothing. Where its kernel cannot wait, the new value goes to a temporary and is copied afterwards.
    """
    plan = _Overwriting(kernels, updates)
    for last_all_reduce in [number for number in plan.checks if kernels[number].all_reduce][-1:]:
        for check in plan.checks:  # it is the last chance to tell the other ranks of a failure
            plan.order.delay(last_all_reduce, [check])
    for new, writers in plan.writers.items():
        if new.copy_of is not None and not isinstance(kernels[writers[0]], Repeated):
            plan.elide_copy(new.copy_of, new, *writers)
    for old, new in updates.items():
        for writer in plan.writers.get(new, ()):  # one, or none for an empty array
            plan.update(old, new, writer)
    return [plan.kernels[number] for number in plan.order.sorted() if number not in plan.dropped]


class _Overwriting:
    """Kernels go by their numbers. A buffer's *home* is the one whose memory it has taken over."""

    def __init__(self, kernels: list[Kernel], updates: dict[Buffer, Buffer]) -> None:
        self.kernels, self.updates, self.order = list(kernels), updates, DependenceGraph()
        self.checks = [number for number, kernel in enumerate(kernels) if kernel.checks]
        self.readers: dict[Buffer, list[int]] = defaultdict(list)
        self.writers: dict[Buffer, list[int]] = defaultdict(list)
        self.homes: dict[Buffer, Buffer] = {}
        self.tenants: dict[Buffer, Buffer] = {}  # by home, the last buffer to have moved in
        self.dropped: set[int] = set()
        for number, kernel in enumerate(kernels):
            self.order.add_kernel(number, kernel)
            for buffer in reads(kernel):
                self.readers[[buffer, *buffer.holders][-1]].append(number)
            for buffer in dict.fromkeys(store.access.buffer for store in kernel.stores):
                self.writers[buffer].append(number)

    def elide_copy(self, old: Buffer, new: Buffer, copy: int, patch: int) -> None:
        home = self.homes.get(old, old)
        is_own = home.slot is None and bool(self.order.writers.get(home))  # and not from around a loop
        is_free = is_own and not (home.alias_of or home.written_regions)
        if not (is_free or home in self.updates) or self.tenants.get(home, home) is not old:
            return
        waits = self.readers[old] + (self.checks if home.state else [])
        if patch not in self.readers[old] and self.order.delay(patch, waits):
            new.alias_of, home.in_parts, home.reused = (home, lambda at: at), False, not home.state
            self.homes[new], self.tenants[home] = home, new
            self.dropped.add(copy)

    def update(self, old: Buffer, new: Buffer, writer: int) -> None:
        kernel, tenant = self.kernels[writer], self.tenants.get(old, old)
        waits = self.readers[tenant] + self.writers.get(tenant, []) + self.checks
        written = next(store.access.indices for store in kernel.stores if store.access.buffer is new)
        pointwise = all(access.indices == written for access in kernel.loads if access.buffer is tenant)
        if tenant is not old and kernel.stores == (
            Store(Access(new, written), load(Access(tenant, written))),
        ):
            self.dropped.add(writer)
        elif pointwise and self.order.delay(writer, waits):
            new.alias_of = (old, lambda at: at)
        else:
            self.order.add(len(self.kernels), [writer, *waits])
            self.kernels.append(copy_kernel(new, old))


def copy_kernel(source: Buffer, target: Buffer) -> Kernel:
    return build_kernel(source.shape, (), lambda at, _: Store(Access(target, at), load(Access(source, at))))


def resolved(access: Access) -> Access:
    """As an access to the buffer that has the memory."""
    if not access.buffer.alias_of:
        return access
    holder, where = access.buffer.alias_of
    return resolved(Access(holder, where(access.indices)))
