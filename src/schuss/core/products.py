"""Matrix products and `einsum`. A product of two tensors is one contraction."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from schuss.core.base import Operand, TensorBase
from schuss.core.dispatch import apply, promote
from schuss.core.jit.warmup import accelerated
from schuss.core.shapes import movedim, permute, view
from schuss.ir import primitives as p
from schuss.ir.primitives import Shape

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

__all__ = ["bmm", "dot", "einsum", "matmul", "mm", "outer"]

# Axes are labelled with integers: letters by their code, and broadcast axes from -1 at the last.
_ROW, _INNER, _COLUMN = range(3)


def _broadcast_labels(count: int) -> Shape:
    return tuple(range(-count, 0))


def _keep(x: Tensor, labels: Shape, wanted: Sequence[int]) -> tuple[Tensor, Shape]:
    """Sum over the axes whose labels are not wanted."""
    axes = [axis for axis, label in enumerate(labels) if label not in wanted]
    return x.sum(axes) if axes else x, tuple(label for label in labels if label in wanted)


def _drop_broadcast(x: Tensor, labels: Shape, lengths: dict[int, int]) -> tuple[Tensor, Shape]:
    """Remove the axes of length 1 that stand for longer ones."""
    kept = tuple(
        label for label, length in zip(labels, x.storage.shape, strict=True) if length == lengths[label]
    )
    return x if kept == labels else view(x, [lengths[label] for label in kept]), kept


def contract(a: Tensor, left: Shape, b: Tensor, right: Shape, out: Shape) -> Tensor:
    return apply(p.CONTRACT, a, b, **_renumbered(left, right, out))


@functools.lru_cache(maxsize=1024)
def _renumbered(left: Shape, right: Shape, out: Shape) -> dict[str, Shape]:
    """By first appearance, so that equal products are equal nodes."""
    number = {label: index for index, label in enumerate(dict.fromkeys(left + right))}
    named = {"left": left, "right": right, "out": out}
    return {name: tuple(number[label] for label in labels) for name, labels in named.items()}


def _lengths(terms: Sequence[Shape], shapes: Sequence[Shape]) -> dict[int, int] | None:
    """The length of each label, or None if the shapes disagree."""
    lengths: dict[int, int] = {}
    for labels, shape in zip(terms, shapes, strict=True):
        for label, length in zip(labels, shape, strict=True):
            if lengths.get(label, 1) == 1:
                lengths[label] = length
            elif length not in (1, lengths[label]):
                return None
    return lengths


def _factors(*operands: Operand) -> Sequence[Tensor]:
    tensors = promote(*operands)
    if tensors[0].dtype.kind == "b":
        raise TypeError("Booleans have no matrix product. Call `.float()` first.")
    return tensors


@accelerated
def matmul(a: Operand, b: Operand) -> Tensor:
    """The product over the last axis of `a`. Vectors and batches follow PyTorch's rules."""
    for x in (a, b):
        if isinstance(x, TensorBase) and x.is_sparse and (product := x._product(a, b)) is not None:  # type: ignore[attr-defined]
            return product  # type: ignore[no-any-return]
    a, b = _factors(a, b)
    left, right, out, lengths = _matrix_labels(a.storage.shape, b.storage.shape)
    return contract(*_drop_broadcast(a, left, lengths), *_drop_broadcast(b, right, lengths), out)


@functools.lru_cache(maxsize=1024)
def _matrix_labels(a: Shape, b: Shape) -> tuple[Shape, Shape, Shape, dict[int, int]]:
    rows, columns = (_ROW,) * (len(a) > 1), (_COLUMN,) * (len(b) > 1)
    left = (*_broadcast_labels(len(a) - 2), *rows, _INNER)
    right = (*_broadcast_labels(len(b) - 2), _INNER, *columns)
    fits = a and b and a[-1] == b[right.index(_INNER)]
    lengths = _lengths([left, right], [a, b]) if fits else None
    if lengths is None:
        raise ValueError(f"Shapes {a} and {b} cannot be multiplied as matrices.")
    return left, right, (*_broadcast_labels(max(len(a), len(b)) - 2), *rows, *columns), lengths


mm = bmm = matmul


def dot(a: Tensor, b: Tensor) -> Tensor:
    return einsum("i,i->", a, b) if a.ndim != 1 or b.ndim != 1 else matmul(a, b)


def outer(a: Tensor, b: Tensor) -> Tensor:
    a, b = promote(a, b)
    if (a.ndim, b.ndim) != (1, 1):
        raise ValueError(f"`outer` takes two vectors, not shapes {a.shape} and {b.shape}.")
    return a.unsqueeze(1) * b


def _labels(term: str, broadcast: int) -> Shape:
    before, dots, after = term.partition("...")
    if not all(letter.isalpha() for letter in before + after):
        raise ValueError(f"An einsum term has letters and at most one '...', unlike {term!r}.")
    return (*map(ord, before), *_broadcast_labels(broadcast if dots else 0), *map(ord, after))


def _diagonal(x: Tensor, labels: Shape) -> tuple[Tensor, Shape]:
    """Where a label repeats, a view of the elements whose positions agree."""
    for axis in reversed(range(len(labels))):
        if (first := labels.index(labels[axis])) != axis:
            length, pairs = x.shape[first], movedim(x, (first, axis), (-2, -1))
            x = movedim(view(pairs, *pairs.shape[:-2], length * length)[..., :: length + 1], -1, first)
    return x, tuple(dict.fromkeys(labels))


class _Formula(NamedTuple):
    terms: list[Shape]
    out: Shape
    lengths: dict[int, int]
    is_one_contraction: bool


@functools.lru_cache(maxsize=1024)
def _parsed(equation: str, *shapes: Shape) -> _Formula:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    written = inputs.split(",")
    terms = [_labels(term, len(shape) - len(term) + 3) for term, shape in zip(written, shapes, strict=False)]
    fits = len(written) == len(shapes) and list(map(len, terms)) == list(map(len, shapes))
    lengths = _lengths(terms, shapes) if fits else None
    if lengths is None:
        raise ValueError(f"Shapes {' and '.join(map(str, shapes))} do not fit {equation!r}.")
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    out = _labels(output, sum(label < 0 for label in lengths))
    if len(set(out)) < len(out) or not lengths.keys() >= set(out):
        raise ValueError(f"Each letter of the result of {equation!r} must come once, and from an operand.")
    direct = len(terms) == 2 and all(
        len(set(own)) == len(own) and set(own) <= {*other, *out} and shape == tuple(map(lengths.get, own))
        for own, other, shape in zip(terms, terms[::-1], shapes, strict=True)
    )
    return _Formula(terms, out, lengths, direct)


def _cheapest_pair(terms: list[Shape], lengths: dict[int, int]) -> tuple[int, int]:
    """The two operands whose product takes the fewest multiplications. Outer products come last."""

    def cost(pair: tuple[int, int]) -> tuple[bool, int]:
        left, right = (set(terms[at]) for at in pair)
        return left.isdisjoint(right), math.prod(lengths[label] for label in left | right)

    return min(itertools.combinations(range(len(terms)), 2), key=cost)


def einsum(equation: str, *operands: Operand | Sequence[Operand]) -> Tensor:
    """Sum products of the operands, as in `einsum("bij,bjk->bik", a, b)`. The cheapest pair comes first."""
    given: Any = operands[0] if len(operands) == 1 and isinstance(operands[0], Sequence) else operands
    tensors = _factors(*given)
    terms, out, lengths, is_one_contraction = _parsed(equation, *[x.storage.shape for x in tensors])
    if is_one_contraction:
        return contract(tensors[0], terms[0], tensors[1], terms[1], out)
    rest = [_drop_broadcast(*_diagonal(*term), lengths) for term in zip(tensors, terms, strict=True)]
    while len(rest) > 1:
        first, second = _cheapest_pair([labels for _, labels in rest], lengths)
        (b, right), (a, left) = rest.pop(second), rest.pop(first)
        later = out + tuple(label for _, labels in rest for label in labels)
        (a, left), (b, right) = _keep(a, left, right + later), _keep(b, right, left + later)
        result = tuple(label for label in dict.fromkeys(later) if label in left + right)
        rest.insert(first, (contract(a, left, b, right, result), result))
    a, left = _keep(*rest[0], out)
    return permute(a, [left.index(label) for label in out])
