"""The primitives: each has a NumPy meaning and a rule for its result's shape and type.

Callers bring valid operands. Type promotion, negative axes and error messages belong to the layer above.
Operands that are all on the GPU run the same code, since NumPy hands its functions over to CuPy.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from schuss.ir.arrays import Array as Array
from schuss.ir.arrays import beside, library, on_cuda, to_host
from schuss.ir.sizes import broadcast_shapes

DType = np.dtype[Any]
Shape = tuple[int, ...]
Spec = tuple[Shape, DType]

BOOL = np.dtype(np.bool_)
INT64 = np.dtype(np.int64)

_BRANCHLESS = 1024  # the size of a mask from which `where` is faster in bit operations
# Rounding errors grow with the number of terms that are added one after another. These bound that number.
_SHORT_SUM, _FAN_IN, _SHORT_PRODUCT = 512, 16, 4096
_MANY_TERMS = 1 << 14  # from which on a scatter is faster as a sparse product


class Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...


class OpKind(Enum):
    SOURCE = auto()  # has no operands
    ELEMENTWISE = auto()  # operands share one type, and broadcast against each other
    VIEW = auto()  # only renumbers the elements of its operand
    REDUCTION = auto()
    MOVEMENT = auto()  # copies or adds elements to other positions
    LOOP = auto()  # enters or leaves a loop: see `loops.py`


@dataclass(frozen=True, eq=False, slots=True)
class Primitive:
    """Both `run` and `infer` take the operands by position and the attributes by keyword."""

    name: str
    kind: OpKind
    run: Callable[..., Any]
    infer: Callable[..., Spec]

    def __repr__(self) -> str:
        return self.name


class Region(NamedTuple):
    """Where a block lies in a larger array: its element `i` is at `starts + steps * i`."""

    starts: Shape
    steps: Shape

    def slices(self, shape: Shape) -> tuple[slice, ...]:
        return _slices(self, shape)

    def spans(self, shape: Shape) -> list[list[int]]:
        """Along each axis, the least and the greatest position that a block of `shape` takes."""
        return [sorted((start, start + step * (n - 1))) for start, step, n in zip(*self, shape, strict=True)]


@lru_cache(maxsize=1024)
def _slices(region: Region, shape: Shape) -> tuple[slice, ...]:
    return tuple(
        slice(start, stop if (stop := start + step * length) >= 0 else None, step) if length else slice(0)
        for start, step, length in zip(*region, shape, strict=True)
    )


class Window(NamedTuple):
    """Along `axis`, tap `k` of position `i` is element `step * i + dilation * k`."""

    axis: int
    size: int
    step: int = 1
    dilation: int = 1

    def positions(self, length: int) -> int:
        return (length - self.dilation * (self.size - 1) - 1) // self.step + 1


def _given_shape(x: Shaped, *_: Shaped, shape: Shape, **__: object) -> Spec:
    return tuple(shape), x.dtype


# Elementwise


def _elementwise(name: str, run: Callable[..., Any], result: DType | None = None) -> Primitive:
    def infer(*operands: Shaped, dtype: DType | None = result, **_: object) -> Spec:
        shapes = {operand.shape for operand in operands if operand.shape} or {()}
        shape = shapes.pop() if len(shapes) == 1 else broadcast_shapes(*[x.shape for x in operands])
        return shape, operands[-1].dtype if dtype is None else dtype

    return Primitive(name, OpKind.ELEMENTWISE, run, infer)


def _erf(x: Array) -> Any:
    from scipy.special import erf

    return erf(x)


def _check(x: Array, *, low: int, high: int, message: str) -> Array:
    if x.size and (x.min() < low or x.max() >= high):
        x = to_host(x)
        raise IndexError(message.format(x[(x < low) | (x >= high)][0]))
    return x.copy()


def _where(mask: Array, a: Array, b: Array) -> Array:
    """NumPy's own branches at each element, which a mask like ReLU's makes ten times slower than this."""
    if mask.size < _BRANCHLESS or on_cuda(mask):
        return np.where(mask, a, b)
    bits = np.dtype(f"u{a.itemsize}")
    chosen: Array = (a.view(bits) ^ b.view(bits)) * mask
    chosen ^= b.view(bits)
    return chosen.view(a.dtype)


NEG = _elementwise("neg", np.negative)
ABS = _elementwise("abs", np.abs)
FLOOR = _elementwise("floor", np.floor)
ROUND = _elementwise("round", np.rint)
SQRT = _elementwise("sqrt", np.sqrt)
EXP = _elementwise("exp", np.exp)
EXPM1 = _elementwise("expm1", np.expm1)
LOG = _elementwise("log", np.log)
LOG1P = _elementwise("log1p", np.log1p)
TANH = _elementwise("tanh", np.tanh)
ERF = _elementwise("erf", _erf)
SIN = _elementwise("sin", np.sin)
COS = _elementwise("cos", np.cos)

ADD = _elementwise("add", np.add)
SUB = _elementwise("sub", np.subtract)
MUL = _elementwise("mul", np.multiply)
DIV = _elementwise("div", np.divide)  # floats only
FLOOR_DIV = _elementwise("floor_div", np.floor_divide)  # integers only; by zero gives zero
FMOD = _elementwise("fmod", np.fmod)  # floats only; exact, with the sign of the first operand
POW = _elementwise("pow", np.power)  # floats only
MAXIMUM = _elementwise("maximum", np.maximum)
MINIMUM = _elementwise("minimum", np.minimum)

LESS = _elementwise("less", np.less, BOOL)
LESS_EQUAL = _elementwise("less_equal", np.less_equal, BOOL)
EQUAL = _elementwise("equal", np.equal, BOOL)

AND = _elementwise("and", np.bitwise_and)
OR = _elementwise("or", np.bitwise_or)
XOR = _elementwise("xor", np.bitwise_xor)
SHIFT_RIGHT = _elementwise("shift_right", np.right_shift)  # by less than the type's width

WHERE = _elementwise("where", _where)  # the first operand is boolean
CAST = _elementwise("cast", lambda x, *, dtype: x.astype(dtype))
# Passes integers in [low, high) through. Any other raises `IndexError(message.format(value))`.
CHECK = _elementwise("check", _check)


# Views


def _windowed(x: Shaped, *, windows: tuple[Window, ...]) -> Spec:
    shape = list(x.shape)
    for window in windows:
        shape[window.axis] = window.positions(shape[window.axis])
    return (*shape, *(window.size for window in windows)), x.dtype


def _unfold(x: Array, *, windows: tuple[Window, ...]) -> Array:
    strides = list(x.strides)
    for window in windows:
        strides[window.axis] *= window.step
        strides.append(x.strides[window.axis] * window.dilation)
    windowed: Array = library(x).lib.stride_tricks.as_strided(x, _windowed(x, windows=windows)[0], strides)
    return windowed


RESHAPE = Primitive("reshape", OpKind.VIEW, lambda x, *, shape: x.reshape(shape), _given_shape)
BROADCAST = Primitive("broadcast", OpKind.VIEW, lambda x, *, shape: np.broadcast_to(x, shape), _given_shape)
PERMUTE = Primitive(
    "permute",
    OpKind.VIEW,
    lambda x, *, order: x.transpose(order),
    lambda x, *, order: (tuple(x.shape[axis] for axis in order), x.dtype),
)
SLICE = Primitive(
    "slice", OpKind.VIEW, lambda x, *, region, shape: x[*region.slices(shape), ...], _given_shape
)
# Sliding windows over distinct axes. Each window's taps become a new last axis.
UNFOLD = Primitive("unfold", OpKind.VIEW, _unfold, _windowed)


# Reductions


def _reduction(name: str, run: Callable[..., Any]) -> Primitive:
    """`axes` is sorted, and they leave the shape."""

    def infer(x: Shaped, *, axes: Shape) -> Spec:
        return tuple(length for axis, length in enumerate(x.shape) if axis not in axes), x.dtype

    return Primitive(name, OpKind.REDUCTION, run, infer)


def _sum(x: Array, *, axes: Shape) -> Any:
    """NumPy sums pairwise along the innermost axis only, and adds one term after another along the rest."""
    if type(x) is not np.ndarray:  # a GPU sums in a tree
        return x.sum(axes, x.dtype)
    if (
        not _is_long(x.shape, axes)
        or (x.flags.c_contiguous and axes[0] == x.ndim - len(axes))
        or x.dtype.kind != "f"
    ):
        return np.add.reduce(x, axes, x.dtype)
    for done, axis in enumerate(axes):
        x = _cascade(x, axis - done)
    return x


@lru_cache(maxsize=1024)
def _is_long(shape: Shape, axes: Shape) -> bool:
    return math.prod(shape[axis] for axis in axes) > _SHORT_SUM


def _cascade(x: Array, axis: int) -> Any:
    """Sums of a few terms, then sums of a few of those."""
    length, strides = x.shape[axis], x.strides
    if length <= 2 * _FAN_IN or (
        strides[axis] == x.itemsize == min(strides) and strides.count(x.itemsize) == 1
    ):
        return x.sum(axis)
    groups, rest = divmod(length, _FAN_IN)
    before, after, lead = x.shape[:axis], x.shape[axis + 1 :], (slice(None),) * axis
    total = _cascade(x[*lead, rest:].reshape(*before, _FAN_IN, groups, *after).sum(axis), axis)
    return total + x[*lead, :rest].sum(axis) if rest else total


def _product(x: Array, *, axes: Shape) -> Any:
    is_long = x.dtype.kind == "f" and _is_long(x.shape, axes)
    return x.prod(axes, np.float64).astype(x.dtype) if is_long else x.prod(axes, x.dtype)


def _contracted(a: Shaped, b: Shaped, *, left: Shape, right: Shape, out: Shape) -> Spec:
    lengths = dict(zip(left + right, a.shape + b.shape, strict=True))
    return tuple(lengths[label] for label in out), a.dtype


@lru_cache(maxsize=1024)
def _as_matrices(a: Shape, b: Shape, left: Shape, right: Shape, out: Shape) -> list[tuple[Shape, Shape]]:
    """An order of axes and a shape for each operand, as a stack of matrices, and for their product."""
    lengths = dict(zip(left + right, a + b, strict=True))
    batch = [label for label in out if label in left and label in right]
    rows = [label for label in out if label not in right]
    columns = [label for label in out if label not in left]
    summed = [label for label in left if label not in out]

    def operand(labels: Shape, *groups: list[int]) -> tuple[Shape, Shape]:
        order = tuple(labels.index(label) for group in groups for label in group)
        return order, tuple(math.prod(lengths[label] for label in group) for group in groups)

    product = batch + rows + columns
    result = tuple(map(product.index, out)), tuple(lengths[label] for label in product)
    return [operand(left, batch, rows, summed), operand(right, batch, summed, columns), result]


def _matmul(a: Array, b: Array) -> Array:
    """In halves if it is long, since BLAS may add all of a dot product's terms in one run."""
    if (length := a.shape[-1]) <= _SHORT_PRODUCT:
        return a @ b
    half = length // 2
    return _matmul(a[..., :half], b[..., :half, :]) + _matmul(a[..., half:], b[..., half:, :])


def _contract(a: Array, b: Array, *, left: Shape, right: Shape, out: Shape) -> Array:
    if len(left) == len(right) == len(out) == 2 and out[0] not in right and out[1] not in left:  # matrices
        return _matmul(a if left[0] == out[0] else a.T, b if right[1] == out[1] else b.T)
    (a_order, a_shape), (b_order, b_shape), (order, shape) = _as_matrices(a.shape, b.shape, left, right, out)
    product = _matmul(a.transpose(a_order).reshape(a_shape), b.transpose(b_order).reshape(b_shape))
    return product.reshape(shape).transpose(order)


SUM = _reduction("sum", _sum)
PROD = _reduction("prod", _product)
MAX = _reduction("max", lambda x, *, axes: x.max(axes))
MIN = _reduction("min", lambda x, *, axes: x.min(axes))
# An einsum of two operands. `left`, `right` and `out` label the axes with integers. A label stands in at
# least two of them, at most once in each, and has one length throughout.
CONTRACT = Primitive("contract", OpKind.REDUCTION, _contract, _contracted)


# Movement


def _place(*parts: Array, regions: tuple[Region, ...], shape: Shape) -> Array:
    result: Array = library(parts[0]).zeros(shape, parts[0].dtype)
    for part, region in zip(parts, regions, strict=True):
        result[region.slices(part.shape)] = part
    return result


def _col2im(x: Array, *, windows: tuple[Window, ...], shape: Shape) -> Array:
    result: Array = library(x).zeros(shape, x.dtype)
    target = _unfold(result, windows=windows)
    for tap in np.ndindex(*(window.size for window in windows)):  # within one tap, no element repeats
        target[..., *tap] += x[..., *tap]
    return result


def _gathered(x: Shaped, *indices: Shaped) -> Spec:
    return indices[0].shape + x.shape[len(indices) :], x.dtype


def put(target: Array, indices: tuple[Array, ...], values: Array) -> None:
    """`target[indices] = values`. Where an index repeats, the last value stays."""
    if on_cuda(target):  # there any one of them would, so all of them become the last
        cupy, count = library(target), indices[0].size
        last = cupy.zeros(target.shape[: len(indices)], np.uint64)
        cupy.maximum.at(last, indices, cupy.arange(count, dtype=np.uint64).reshape(indices[0].shape))
        values = values.reshape(count, *target.shape[len(indices) :])[last[indices].astype(INT64)]
    target[indices] = values


def _accumulator(x: Array, rows: Array) -> DType:
    """The type in which to add the elements of `x` to their rows."""
    if on_cuda(x):  # which cannot add every type of integer atomically. Sums that wrap around serve for all.
        return x.dtype if x.dtype.kind == "f" else np.dtype(np.uint64)
    count = rows.size - _SHORT_SUM  # if a row is that crowded, it fills a run of the sorted ones
    if x.dtype.kind != "f" or count <= 0:
        return x.dtype
    ordered = np.sort(rows, None)
    return np.dtype(np.float64) if (ordered[:count] == ordered[-count:]).any() else x.dtype


def _add_rows(x: Array, rows: Array, length: int) -> Array:
    """As a sparse product, which adds in the same order as `np.add.at`, but whole rows at a time."""
    from scipy.sparse import csc_array

    count = rows.size
    ones = csc_array((np.ones(count, x.dtype), rows.ravel(), np.arange(count + 1)), (length, count))
    total: Array = ones @ x.reshape(count, -1)
    return total


def _scatter(x: Array, *indices: Array, shape: Shape, add: bool) -> Array:
    dtype, lengths = _accumulator(x, indices[0]) if add else x.dtype, shape[: len(indices)]
    if add and x.size >= _MANY_TERMS and dtype.kind == "f" and not on_cuda(x):
        total = _add_rows(
            x.astype(dtype, copy=False), np.ravel_multi_index(indices, lengths), math.prod(lengths)
        )
        return total.reshape(shape).astype(x.dtype, copy=False)
    result: Array = library(x).zeros(shape, dtype)
    if add:
        library(x).add.at(result, indices, x.astype(dtype, copy=False))
    else:
        put(result, indices, x)
    return result.astype(x.dtype, copy=False)


def distinct(indices: Sequence[Array], shape: Shape) -> tuple[list[Array], Array]:
    """The places that `indices` name, in order and each once; and for each index, its number among them."""
    lengths = shape[: len(indices)]
    keys, numbers = np.unique(np.ravel_multi_index(list(map(to_host, indices)), lengths), return_inverse=True)
    places = [beside(place, indices[0]) for place in np.unravel_index(keys, lengths)]
    return places, beside(numbers.reshape(indices[0].shape), indices[0])


def _scatter_onto(base: Array, x: Array, *indices: Array, axes: Shape, combine: Primitive | None) -> Array:
    result, (x, *places) = to_host(base).copy(), map(to_host, (x, *indices))
    target = np.moveaxis(result, axes, range(len(axes)))
    if combine is None:
        target[*places] = x
    else:
        combine.run.at(target, tuple(places), x)  # type: ignore[attr-defined]
    return beside(result, base)


# Zeros of `shape`, with each operand written to its own region: padding, joining, and SLICE's transpose.
# Regions do not overlap.
PLACE = Primitive("place", OpKind.MOVEMENT, _place, _given_shape)
# UNFOLD's transpose, which users know as `fold`: each window's taps are added back where they came from.
COL2IM = Primitive("col2im", OpKind.MOVEMENT, _col2im, _given_shape)
# `x[indices]` over the leading axes. The indices are int64, of one shape, and trusted to lie in
# [0, length): whatever comes from a user goes through CHECK first.
GATHER = Primitive("gather", OpKind.MOVEMENT, lambda x, *indices: x[indices], _gathered)
# GATHER's transpose. Where an index repeats, the values are added if `add`; otherwise the last one stays.
SCATTER = Primitive("scatter", OpKind.MOVEMENT, _scatter, _given_shape)
# `scatter_onto(base, x, *indices)`: `base`, with `x` combined into the places that the indices name along
# `axes`. `x` has the indices' axes and then the rest of `base`'s. `combine` is MAXIMUM, MINIMUM or MUL. Only
# the compiler has other axes than the first, and None, which overwrites with any one of a place's values.
SCATTER_ONTO = Primitive(
    "scatter_onto", OpKind.MOVEMENT, _scatter_onto, lambda base, *_, **__: (base.shape, base.dtype)
)


# Sources

CONSTANT = Primitive(
    "constant",
    OpKind.SOURCE,
    lambda *, value, dtype: np.array(value, dtype),
    lambda *, value, dtype: ((), dtype),
)
ARANGE = Primitive(
    "arange",
    OpKind.SOURCE,
    lambda *, length, dtype: np.arange(length, dtype=dtype),
    lambda *, length, dtype: ((length,), dtype),
)
# The graph's input number `slot`, which has a value only when a program runs.
INPUT = Primitive("input", OpKind.SOURCE, NotImplemented, lambda *, slot, shape, dtype: (shape, dtype))
