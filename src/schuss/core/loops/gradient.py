"""The gradient of a loop's body: a second body, its *mirror*, which walks the tape of the first.

To the tape outside, a body is one joint node. A mirror is a body like any other, so derivatives go to any
order: where it reads a value that has a history, that value becomes one more result of the first body.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from schuss.core.autograd.engine import propagate
from schuss.core.autograd.joint import joint_node, joint_of, result_node
from schuss.core.base import GradEdge, TapeNode
from schuss.core.creation import zeros, zeros_like
from schuss.core.memory.buffers import TensorStorage
from schuss.core.tracing import LEAKED, Sealed

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor


class Passage(Enum):
    """How a value crosses the border of a body. Its gradient crosses in the same way, the other way round."""

    CARRIED = auto()
    BY_ROWS = auto()
    SHARED = auto()  # going in, the same for all steps; coming out, their sum


class Results(NamedTuple):
    """By passage, what a body's function gives for one step, and what the body gives for them all."""

    carries: Sequence[Any] = ()
    stacks: Sequence[Any] = ()  # as in `sums`, None stays None
    sums: Sequence[Any] = ()


Function = Callable[[list["Tensor"], list["Tensor"]], Results]  # of the carries and the rows
# `mirror(joint node, function, carries, xs)` runs `function` as the mirror of the body that has this node.
Mirror = Callable[[TapeNode, Function, list["Tensor"], list["Tensor"]], Results]


class Input(NamedTuple):
    """With its history within the body, and outside."""

    passage: Passage
    inner: GradEdge | None
    outer: GradEdge | None
    storage: TensorStorage


class _Rows(TensorStorage):
    """Stands for a value at every step, as far as its gradient must match it."""

    def __init__(self, row: TensorStorage, length: int) -> None:
        self.shape, self.dtype, self.device = (length, *row.shape), row.dtype, row.device


class BodyTape:
    """The tape of one step. Its nodes are sealed: only a mirror may pass through them.

    The carries come first among `inputs`, and `nexts` has the history of each one's next value.
    """

    def __init__(
        self, recorded: Iterable[TapeNode], inputs: list[Input], nexts: list[GradEdge | None]
    ) -> None:
        self.inputs, self.nexts = inputs, nexts
        # Inner bodies have sealed theirs. The result of an older operation belongs with its joint node.
        made = {node for node in recorded if node.error is None}
        self._nodes = {node for node in made if (joint_of(node) or node) in made}
        self._set_error(LEAKED)

    def owns(self, edge: GradEdge | None) -> bool:
        return isinstance(edge, TapeNode) and (joint_of(edge) or edge) in self._nodes

    def capture(
        self,
        outputs: Iterable[tuple[GradEdge | None, TensorStorage]],
        sources: Sequence[tuple[BodyTape, TapeNode]],
        length: int,
    ) -> None:
        """Add to `inputs` all else with a history that the step has read, or has passed on to `outputs`.

        `sources` are the tapes that it mirrors, each with its joint node.
        """
        read: dict[GradEdge | None, TensorStorage] = {}
        for node in self._operations(self._nodes):
            read.update(zip(node.parents, node.saved[1:], strict=True))
        for edge, storage in (read | dict(outputs)).items():
            if edge is None or self.owns(edge) or _is_inner_leaf(edge):
                continue
            if joint := next((joint for tape, joint in sources if tape.owns(edge)), None):
                rows = _Rows(storage, length)
                stack = result_node(joint, (Passage.BY_ROWS, edge), rows)
                self.inputs.append(Input(Passage.BY_ROWS, edge, stack, rows))
            else:
                self.inputs.append(Input(Passage.SHARED, edge, edge, storage))

    def joint(self, name: str, mirror: Mirror) -> TapeNode | None:
        """Its results' keys are a passage, and a carry's number or else the history of one step's value."""
        parents = [each.outer for each in self.inputs]
        if all(parent is None for parent in parents):
            return None
        return joint_node(
            name, partial(self._backward, mirror), [each.storage for each in self.inputs], parents
        )

    def _backward(
        self, mirror: Mirror, joint: TapeNode, gradients: dict[Any, Tensor], wanted: list[bool]
    ) -> list[Tensor | None]:
        ends, stacks, sums = (
            {key: g for (way, key), g in gradients.items() if way is each} for each in Passage
        )
        reached = self._reached([*stacks, *sums, *map(self.nexts.__getitem__, ends)])
        tape = self._operations(filter(self.owns, reached))
        inners = [each.inner if each.inner in reached else None for each in self.inputs]
        carried = [place for place in range(len(self.nexts)) if inners[place] is not None or place in ends]
        asked = [place for place, inner in enumerate(inners) if inner is not None and wanted[place]]
        by_rows = [place for place in asked if self.inputs[place].passage is Passage.BY_ROWS]
        shared = [place for place in asked if self.inputs[place].passage is Passage.SHARED]
        targets: set[Any] = {inners[place] for place in (*carried, *by_rows, *shared)} - {None}

        def step(carries: list[Tensor], rows: list[Tensor]) -> Results:
            edges = [*map(self.nexts.__getitem__, carried), *stacks, *sums]
            pairs = zip(edges, [*carries, *rows, *sums.values()], strict=True)
            with self._unsealed():
                flow = propagate([(edge, g) for edge, g in pairs if edge is not None], tape, targets, True)
                found: dict[Any, Tensor] = {edge: g for edge, g in flow if edge in targets}
            return Results(
                [found.get(inners[place], zeros_like(g)) for place, g in zip(carried, carries, strict=True)],
                [found.get(inners[place]) for place in by_rows],
                [found.get(inners[place]) for place in shared],
            )

        last = [ends[place] if place in ends else _zeros(self.inputs[place].storage) for place in carried]
        firsts, rows, totals = mirror(joint, step, last, list(stacks.values()))
        parts = dict(zip((*carried, *by_rows, *shared), (*firsts, *rows, *totals), strict=True))
        return [None if inner is None else parts.get(place) for place, inner in enumerate(inners)]

    def _reached(self, waiting: list[GradEdge | None]) -> set[GradEdge]:
        """Where gradients go from these edges, within a step and from a carry on to the step before."""
        onward: dict[Any, list[Any]] = {each.inner: [] for each in self.inputs}
        onward |= {each.inner: [edge] for each, edge in zip(self.inputs, self.nexts, strict=False)}
        reached: set[Any] = set()
        while waiting:
            if (edge := waiting.pop()) is not None and edge not in reached:
                reached.add(edge)
                waiting += onward.get(
                    edge, edge.parents if isinstance(edge, TapeNode) and self.owns(edge) else []
                )
        return reached

    def _operations(self, nodes: Iterable[Any]) -> list[TapeNode]:
        """Oldest first, without those at which the inputs enter."""
        return sorted(set(nodes) - {each.inner for each in self.inputs}, key=operator.attrgetter("serial"))

    def _set_error(self, error: str | None) -> None:
        for node in self._nodes:
            node.error = error

    @contextmanager
    def _unsealed(self) -> Iterator[None]:
        self._set_error(None)
        try:
            yield
        finally:
            self._set_error(LEAKED)


def _is_inner_leaf(edge: GradEdge) -> bool:
    return not isinstance(edge, TapeNode) and isinstance(edge.storage.root or edge.storage, Sealed)


def _zeros(like: TensorStorage) -> Tensor:
    return zeros(like.shape, dtype=like.dtype, device=like.device)
