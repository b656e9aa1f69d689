"""The trace of an eager `vmap`, whose batched nodes run on arrays when their values are asked for."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from schuss.core.base import wrap
from schuss.core.dispatch import apply, clone
from schuss.core.memory.buffers import Overwritten, TensorStorage
from schuss.core.modes import modes, no_grad
from schuss.core.tracing import Trace, suspended
from schuss.ir import primitives as p
from schuss.ir.arrays import assign
from schuss.ir.batching import in_order
from schuss.ir.graph import Node
from schuss.ir.primitives import OpKind

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor


class DeferredTrace(Trace):
    """Its tape outlasts it, and so do its values if `keeps`, for a backward pass that needs them."""

    purpose = "vectorised"

    def __init__(self) -> None:
        super().__init__()
        self.keeps = False
        self._values: dict[Node, Tensor] = {}
        self._versions: dict[Node, tuple[TensorStorage, int]] = {}

    def __exit__(self, *_: object) -> None:
        modes.trace = self._outer
        self.tape.clear()
        for storage, node in self.graph.states.items():
            assert isinstance(storage, TensorStorage)
            self._versions[node] = storage, storage.version

    def run(self, results: Sequence[Node]) -> list[Tensor]:
        """The results, in memory of their own, after the checks and before the writes to other tensors."""
        checks = [node for node in self.graph.nodes if node.op is p.CHECK and node.step is None]
        with no_grad():
            values = list(map(clone, self.values([*results, *self.written.values()], checks)))
            for storage, value in zip(self.written, values[len(results) :], strict=True):
                if self.keeps:
                    self._values[self.graph.state(storage)] = clone(wrap(storage))
                assign(storage.array, value.storage.array)
        return values[: len(results)]

    def values(self, nodes: Sequence[Node], effects: Sequence[Node] = ()) -> list[Tensor]:
        order = in_order([*nodes, *effects], lambda node: node.args, self._values)
        known = ChainMap({}, self._values)
        readers = Counter([*nodes, *(arg for node in order for arg in node.args)])
        with suspended(), no_grad():
            for node in order:
                if node.op is p.INPUT:
                    storage, version = self._versions[node]
                    known[node] = wrap(
                        storage if storage.version == version else Overwritten(storage, "vmap")
                    )
                    continue
                known[node] = apply(node.op, *map(known.__getitem__, node.args), **node.attrs)
                if self.keeps and node.op.kind is not OpKind.VIEW:  # which may show what changes later
                    self._values[node] = known[node]
                for arg in node.args:
                    readers[arg] -= 1
                    if not readers[arg]:
                        known.pop(arg, None)  # from the first map alone
        return [known[node] for node in nodes]
