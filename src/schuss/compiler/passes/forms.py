"""Primitives that only the compiler's own rewrites make, so that nothing above it needs a rule for them."""

import numpy as np

from schuss.ir.primitives import Array, OpKind, Primitive, Region, Shape, Shaped, Spec

Factors = tuple[tuple[tuple[float, ...], ...], ...]  # small matrices, in the order in which they are applied


def _place_onto(base: Array, x: Array, *, region: Region) -> Array:
    result = base.copy()
    result[region.slices(x.shape)] = x
    return result


def _fetch_add(counters: Array, x: Array, *indices: Array) -> Array:
    counters, fetched = counters.copy(), np.empty_like(x)
    for at in np.ndindex(x.shape):
        place = tuple(index[at] for index in indices)
        fetched[at] = counters[place]
        counters[place] += x[at]
    return fetched


def _segment_sum(x: Array, starts: Array, ends: Array, *order: Array) -> Array:
    terms = x[order]
    return np.stack([terms[start:end].sum(0, x.dtype) for start, end in zip(starts, ends, strict=True)])


def _transform(x: Array, *, along: tuple[tuple[int, Factors], ...], shape: Shape) -> Array:
    for axis, factors in along:
        for matrix in factors:
            rows = (
                sum(factor * x.take(at, axis) for at, factor in enumerate(row) if factor) for row in matrix
            )
            x = np.stack(list(rows), axis)
    return x.reshape(shape)


def _summed_segments(x: Shaped, starts: Shaped, ends: Shaped, *order: Shaped) -> Spec:
    return starts.shape + x.shape[len(order) :], x.dtype


# Holds anything at all. It is the base of a SCATTER_ONTO of which only the written places are read.
UNDEFINED = Primitive(
    "undefined",
    OpKind.SOURCE,
    lambda *, shape, dtype: np.full(shape, -1).astype(dtype),
    lambda *, shape, dtype: (shape, dtype),
)
# `place_onto(base, x)`: `base`, with `x` in `region`.
PLACE_ONTO = Primitive(
    "place_onto", OpKind.MOVEMENT, _place_onto, lambda base, x, region: (base.shape, base.dtype)
)
# `fetch_add(counters, x, *indices)`: each element of `x` in turn is added to the counter that its indices
# name, and the result has what it found there.
FETCH_ADD = Primitive("fetch_add", OpKind.MOVEMENT, _fetch_add, lambda counters, x, *_: (x.shape, x.dtype))
# `segment_sum(x, starts, ends, *order)`: row `r` is the sum of `x[order][starts[r] : ends[r]]`. Every segment
# comes right after the one before.
SEGMENT_SUM = Primitive("segment_sum", OpKind.REDUCTION, _segment_sum, _summed_segments)
# `transform(x)`: the product with a small constant matrix `along` each of a few short axes, reshaped to a
# `shape` that only joins axes. A zero in a matrix skips its term.
TRANSFORM = Primitive("transform", OpKind.MOVEMENT, _transform, lambda x, along, shape: (shape, x.dtype))
# A float's bits, as a signed integer.
BITS = Primitive(
    "bits",
    OpKind.ELEMENTWISE,
    lambda x: x.view(f"i{x.itemsize}"),
    lambda x: (x.shape, np.dtype(f"i{x.dtype.itemsize}")),
)
