"""The backward pass."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from schuss.core.autograd.hooks import accumulated, hooked
from schuss.core.autograd.joint import SOLE, JointOp, ResultGradient, require_whole_gradient
from schuss.core.autograd.rules import RULES, SliceGradient
from schuss.core.base import DISCARDED, CustomOp, GradEdge, Operand, TapeNode, TensorBase, grad_edge
from schuss.core.creation import zeros_like
from schuss.core.dispatch import apply, as_type, cast, ensure_tensor, move
from schuss.core.memory.buffers import TensorStorage
from schuss.core.memory.inplace import WRITE
from schuss.core.modes import GradMode, modes
from schuss.core.shapes import expand, reshaped
from schuss.ir import primitives as p
from schuss.ir.primitives import Shape

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

Gradients: TypeAlias = "Operand | Sequence[Operand | None] | None"  # of the outputs, one each or one for all

_FREED = (
    "This part of the graph was freed by an earlier backward pass. Pass `retain_graph=True` to that one, "
    "or `detach()` what is carried over from one step to the next."
)


def tape_of(outputs: Iterable[Tensor], since: int = 0) -> list[TapeNode]:
    """The nodes that lead to `outputs`, oldest first, without those whose serial is below `since`."""
    found: set[TapeNode] = set()
    waiting = [grad_edge(output) for output in outputs]
    while waiting:
        node = waiting.pop()
        if isinstance(node, TapeNode) and node not in found and node.serial >= since:
            found.add(node)
            waiting += node.parents
    return sorted(found, key=operator.attrgetter("serial"))


class _Sum:
    """The gradient that has reached one tensor so far."""

    __slots__ = ("dense", "owned", "shape", "slices")

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.dense: Tensor | None = None
        self.owned = False  # whether nothing else holds `dense`, so that it may be changed in place
        self.slices: list[SliceGradient] = []

    def add(self, part: Tensor) -> None:
        self.dense = part if self.dense is None else self.dense + part

    def total(self) -> Tensor:
        if self.owned and self.dense is not None:
            for values, region in self.slices:
                apply(p.SLICE, self.dense, region=region, shape=values.shape).add_(values)
        elif self.slices:
            for group in [self.slices] if _apart(self.slices) else [[each] for each in self.slices]:
                parts, regions = zip(*group, strict=True)
                self.add(apply(p.PLACE, *parts, regions=regions, shape=self.shape))
        assert self.dense is not None
        return self.dense


def _apart(slices: list[SliceGradient]) -> bool:
    """Whether the slices follow one another along some axis, as the pieces of a split do."""
    by_axis = zip(*(region.spans(values.shape) for values, region in slices), strict=True)
    return any(all(a[1] < b[0] for a, b in itertools.pairwise(sorted(spans))) for spans in by_axis)


def _fitted(gradient: Any, storage: TensorStorage, node: TapeNode) -> Tensor:
    """Undo the broadcasting and the changes of type and device that an operand went through."""
    g = gradient if type(gradient) is TensorBase.public else ensure_tensor(gradient)
    if g.storage.shape != storage.shape:
        axes = _broadcast_axes(storage.shape, g.storage.shape)
        if axes is None:
            raise ValueError(
                f"The rule of `{node.op.name}` gave a gradient of shape {g.shape} "
                f"for an input of shape {storage.shape}."
            )
        g = reshaped(apply(p.SUM, g, axes=axes), storage.shape)
    if g.storage.dtype != storage.dtype or g.storage.device != storage.device:
        g = move(cast(g, storage.dtype), storage.device)
    return g


@functools.lru_cache(maxsize=1024)
def _broadcast_axes(shape: Shape, wider: Shape) -> Shape | None:
    """The axes of `wider` along which `shape` is repeated, if it broadcasts to it."""
    extra = len(wider) - len(shape)
    own = (1,) * extra + shape
    if extra < 0 or any(a not in (1, b) for a, b in zip(own, wider, strict=True)):
        return None
    return tuple(axis for axis, length in enumerate(wider) if length != own[axis] or axis < extra)


def _seed(output: Tensor, gradient: Operand | None) -> tuple[GradEdge, Tensor]:
    if (source := grad_edge(output)) is None:
        raise RuntimeError(
            "This tensor does not depend on any that requires a gradient. Was it computed under `no_grad`, "
            "from detached or frozen tensors, or through NumPy?"
        )
    if gradient is None:
        if math.prod(output.shape) != 1:
            raise RuntimeError(
                f"A gradient needs a scalar to start from, but the shape is {output.shape}. "
                "Take the sum or mean, or pass the gradient of this tensor."
            )
        gradient = 1
    return source, expand(move(as_type(gradient, output.dtype), output.device), output.shape)


def _seeds(outputs: list[Tensor], gradients: Gradients) -> list[tuple[GradEdge, Tensor]]:
    given = gradients if isinstance(gradients, Sequence) else [gradients] * len(outputs)
    return [_seed(output, gradient) for output, gradient in zip(outputs, given, strict=True)]


def _listed(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, TensorBase) else list(tensors)


def _sources(inputs: Tensor | Iterable[Tensor]) -> Iterator[tuple[GradEdge, Tensor]]:
    for x in _listed(inputs):
        if (source := grad_edge(x)) is None:
            raise RuntimeError(
                "One of `inputs` does not require a gradient. Call `requires_grad_()` before using it."
            )
        require_whole_gradient(source)
        yield source, x


def propagate(
    seeds: Iterable[tuple[GradEdge, Tensor]],
    tape: list[TapeNode],
    wanted: Collection[GradEdge] | None,
    retain_graph: bool,
) -> Iterator[tuple[GradEdge, Tensor]]:
    """Yield the gradient of each node and leaf. If `wanted` is given, only what leads to those is run."""
    needed = None if wanted is None else set(wanted)
    if needed is not None:
        for node in tape:
            if not needed.isdisjoint(node.parents) or (node.error and node not in needed):
                needed.add(node)

    sums: dict[Any, _Sum] = {}
    results: dict[Any, dict[Hashable, Tensor]] = {}  # by joint node
    for source, seed in seeds:
        sums.setdefault(source, _Sum(seed.storage.shape)).add(seed)
    for node in reversed(tape):
        op = node.op
        if node in sums:
            received = sums.pop(node)
            g = received.total()
            if node._hooks:
                g = hooked(node, g)
            yield node, g
            if needed is not None and needed.isdisjoint(node.parents) and node in (wanted or ()):
                continue
            if op is WRITE:
                g = g if received.owned and not node._hooks and node not in (wanted or ()) else g.clone()
        elif node not in results:
            continue
        if node.error:
            raise RuntimeError(node.error)
        if type(op) is JointOp:
            asked = [parent is not None and (needed is None or parent in needed) for parent in node.parents]
            parts = op.rule(node, results.pop(node, None) or {SOLE: g}, asked)
        elif op is p.ADD:  # the commonest rule needs no values, and making them is most of its cost
            parts = g, g
        else:
            parts = (op.rule if isinstance(op, CustomOp) else RULES[op])(g, *node.values(), **node.attrs)
        if type(parts) is not tuple and type(parts) is not list:
            parts = (parts,)
        for parent, storage, part in zip(node.parents, node.saved[1:], parts, strict=False):
            if parent is None or part is None or (needed is not None and parent not in needed):
                continue
            if type(part) is ResultGradient:
                known = results.setdefault(parent, {})
                known[part.key] = known[part.key] + part.values if part.key in known else part.values
                continue
            if (total := sums.get(parent)) is None:
                total = sums[parent] = _Sum(storage.shape)
            if callable(part):
                part = part()
            if type(part) is SliceGradient:
                total.slices.append(part)
                continue
            total.add(_fitted(part, storage, node))
            if op is WRITE and not modes.grad:
                total.owned = True
        if not retain_graph:
            node.release(_FREED)
    for leaf, gradient in sums.items():
        yield leaf, gradient.total()


def _after_leaf_hooks(source: GradEdge, g: Tensor) -> Tensor:
    """Not in `propagate`, which also walks parts of a tape, whose leaves have more to come."""
    return hooked(source, g) if source._hooks and not isinstance(source, TapeNode) else g


def _is_discarded(x: Tensor) -> bool:
    return x._grad is DISCARDED if modes.trace is None else modes.trace.finds_discarded(x)


@functools.cache
def _keep_freed_memory() -> None:
    """An eager step frees all its temporaries, and faulting them in again can take a quarter of the next.

    Once glibc has seen a block freed, it keeps twice that size rather than return it to the system.
    """
    np.empty(31 << 20, np.uint8)  # the most that it heeds


def backward(
    output: Tensor | Sequence[Tensor],
    gradient: Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensor | Iterable[Tensor] | None = None,
    *,
    grad_tensors: Gradients = None,
) -> None:
    """Add the gradient of this tensor to `.grad` of every leaf that it depends on, or else of `inputs`.

    The graph is freed unless `retain_graph`. With `create_graph`, the gradients have gradients themselves.
    """
    if modes.trace is None:
        _keep_freed_memory()
    retain = create_graph if retain_graph is None else retain_graph
    outputs, chosen = _listed(output), None if inputs is None else dict(_sources(inputs))
    with GradMode(create_graph):
        seeds = _seeds(outputs, gradient if grad_tensors is None else grad_tensors)
        for source, g in propagate(seeds, tape_of(outputs), chosen, retain):
            g = _after_leaf_hooks(source, g)
            owner = (source.retained and source.retained()) if isinstance(source, TapeNode) else source
            if chosen is not None:
                owner = chosen.get(source)
            # It may have been frozen since the forward pass. A sum with a discarded gradient is unknown.
            if isinstance(owner, TensorBase) and owner.requires_grad and not _is_discarded(owner):
                if (earlier := owner.grad) is None:
                    is_ours = g.storage.fresh and owner is source and not (create_graph or owner._hooks)
                    owner.grad = g if is_ours else g.clone()
                    if is_ours:
                        g.storage.fresh = False
                elif create_graph or owner is not source:
                    owner.grad = earlier + g
                else:
                    earlier.add_(g)
                if owner._hooks:
                    accumulated(owner)


def zero_grad(tensors: Iterable[Tensor], set_to_none: bool = True) -> None:
    for x in tensors:
        if set_to_none:
            x.grad = None
        elif _is_discarded(x):
            x.grad = zeros_like(x)
        elif x.grad is not None:
            x.grad = (x.grad.detach() if x.grad.requires_grad else x.grad).zero_()


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Iterable[Tensor],
    grad_outputs: Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool = False,
    *,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradient of `outputs` with respect to each of `inputs`. No `.grad` is read or changed.

    An input that the outputs do not depend on is an error, or gets None if `allow_unused`, or zeros if
    `materialize_grads`. As in PyTorch, `only_inputs` has no effect.
    """
    outputs, pairs = _listed(outputs), list(_sources(inputs))
    sources = [source for source, _ in pairs]
    since = min((source.serial if isinstance(source, TapeNode) else 0 for source in sources), default=0)
    retain, wanted = create_graph if retain_graph is None else retain_graph, set(sources)
    with GradMode(create_graph):
        flow = propagate(_seeds(outputs, grad_outputs), tape_of(outputs, since), wanted, retain)
        found = {source: _after_leaf_hooks(source, g).clone() for source, g in flow if source in wanted}
    if materialize_grads:
        found |= {source: zeros_like(x) for source, x in pairs if source not in found}
    if len(found) < len(wanted) and not allow_unused:
        raise RuntimeError(
            "The outputs do not depend on one of `inputs`. Pass `allow_unused=True` to get None."
        )
    return tuple(map(found.get, sources))
