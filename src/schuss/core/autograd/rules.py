"""The gradient of every primitive, in ordinary tensor operations.

A rule has the form that `custom_gradient` describes: it takes the output's gradient `g`, the output `y`,
the operands and the attributes. The backward pass undoes broadcasting and casts.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from schuss.core.arithmetic import cos, exp, isnan, log, mul, sign, sin, where
from schuss.core.creation import arange, zeros_like
from schuss.core.dispatch import COPY, apply
from schuss.core.products import contract
from schuss.core.reductions import kept
from schuss.core.shapes import expand, fold, inverse, permute, unfold, view
from schuss.ir import primitives as p
from schuss.ir.primitives import Primitive, Region, Shape

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor


class SliceGradient(NamedTuple):
    """A gradient that is zero outside a region. The slices of one tensor are placed together."""

    values: Tensor
    region: Region


def _power(g: Tensor, y: Tensor, x: Tensor, power: Tensor) -> Any:
    return (
        lambda: g * power * x ** where(power == 0, 1, power - 1),
        lambda: g * y * log(where((x == 0) & (power >= 0), 1, x)),
    )


def _unless(beaten: Tensor, tied: Tensor, g: Tensor) -> Tensor:
    return where(beaten, 0, where(tied, g * 0.5, g))


def _extreme(g: Tensor, y: Tensor, x: Tensor, axes: Shape) -> Tensor:
    found = (x == kept(y, x.shape, axes)) | isnan(x)
    return where(found, kept(g / found.sum(axes, dtype=g.dtype), x.shape, axes), 0)


def _product(g: Tensor, y: Tensor, x: Tensor, axes: Shape) -> Tensor:
    """Each element's gradient is the product of the others. Zeros cannot be divided out, so they go apart."""
    is_zero = x == 0
    factors, zeros = where(is_zero, 1, x), where(is_zero, x, 0)
    other_zeros = is_zero.sum(axes, keepdim=True) - is_zero
    lone_zero = zeros.sum(axes, keepdim=True) - zeros  # 0, but with a derivative
    return kept(g * factors.prod(axes), x.shape, axes) / factors * _vanishing(other_zeros, lone_zero)


def _vanishing(other_zeros: Tensor, lone_zero: Tensor) -> Tensor:
    return where(other_zeros == 0, 1, where(other_zeros == 1, lone_zero, 0))


def _contraction(g: Tensor, y: Tensor, a: Tensor, b: Tensor, left: Shape, right: Shape, out: Shape) -> Any:
    def gradient(own: Shape, other: Tensor, labels: Shape) -> Tensor:
        if _gradient_has_the_rows(own, labels, out):
            return contract(g, out, other, labels, own)
        return contract(other, labels, g, out, own)

    return lambda: gradient(left, b, right), lambda: gradient(right, a, left)


@functools.lru_cache(maxsize=1024)
def _gradient_has_the_rows(own: Shape, other: Shape, out: Shape) -> bool:
    """The operand that supplies the rows goes first, so that the product needs no transposing."""
    return not own or next((label for label in own if (label in out) != (label in other)), own[0]) in out


def _placement(g: Tensor, y: Tensor, *parts: Tensor, regions: tuple[Region, ...], shape: Shape) -> Any:
    pairs = zip(parts, regions, strict=True)
    return tuple(apply(p.SLICE, g, region=region, shape=part.shape) for part, region in pairs)


def _scattering(g: Tensor, y: Tensor, x: Tensor, *indices: Tensor, shape: Shape, add: bool) -> Tensor:
    gradient = apply(p.GATHER, g, *indices)
    if add:
        return gradient
    # Of the values that were written to one place, only the last one reached the output.
    turns = view(arange(indices[0].numel()), indices[0].shape)
    last = apply(p.SCATTER, turns, *indices, shape=shape[: len(indices)], add=False)
    stayed = apply(p.GATHER, last, *indices) == turns
    return where(view(stayed, stayed.shape + (1,) * (x.ndim - stayed.ndim)), gradient, 0)


def _combining(
    g: Tensor, y: Tensor, base: Tensor, x: Tensor, *at: Tensor, axes: Shape, combine: Primitive
) -> Any:
    """`_extreme` and `_product`, over each element of `base` and all the values that meet it."""

    def totals(own: Tensor, terms: Tensor) -> Tensor:
        return own.to(g.dtype) + apply(p.SCATTER, terms.to(g.dtype), *at, shape=base.storage.shape, add=True)

    def spread(results: Tensor) -> Tensor:
        return apply(p.GATHER, results, *at)

    if combine is not p.MUL:
        stayed, won = (base == y) | isnan(base), (x == spread(y)) | isnan(x)
        share = g / totals(stayed, won)
        return where(stayed, share, 0), where(won, spread(share), 0)

    def others(own: Tensor, product: Tensor, count: Tensor, zeros: Tensor) -> Tensor:
        other_zeros, lone_zero = count - (own == 0).to(g.dtype), zeros - where(own == 0, own, 0)
        return product / where(own == 0, 1, own) * _vanishing(other_zeros, lone_zero)

    factors, zeros = [where(v == 0, 1, v) for v in (base, x)], [where(v == 0, v, 0) for v in (base, x)]
    product = g * apply(p.SCATTER_ONTO, *factors, *at, axes=axes, combine=combine)
    results = product, totals(base == 0, x == 0), totals(*zeros)
    return others(base, *results), others(x, *map(spread, results))


RULES: dict[Primitive, Callable[..., Any]] = {
    COPY: lambda g, y, x: g,
    p.CAST: lambda g, y, x, dtype: g,
    p.NEG: lambda g, y, x: -g,
    p.ABS: lambda g, y, x: g * sign(x),
    p.FLOOR: lambda g, y, x: zeros_like(g),
    p.ROUND: lambda g, y, x: zeros_like(g),
    p.SQRT: lambda g, y, x: g / (y + y),
    p.EXP: lambda g, y, x: g * y,
    p.EXPM1: lambda g, y, x: g * (y + 1),
    p.LOG: lambda g, y, x: g / x,
    p.LOG1P: lambda g, y, x: g / (x + 1),
    p.TANH: lambda g, y, x: g * (1 - y * y),
    p.ERF: lambda g, y, x: g * mul(exp(-(x * x)), 2 / math.sqrt(math.pi)),
    p.SIN: lambda g, y, x: g * cos(x),
    p.COS: lambda g, y, x: -g * sin(x),
    p.ADD: lambda g, y, a, b: (g, g),
    p.SUB: lambda g, y, a, b: (g, lambda: -g),
    p.MUL: lambda g, y, a, b: (lambda: g * b, lambda: g * a),
    p.DIV: lambda g, y, a, b: (lambda: g / b, lambda: -(g / b) * (a / b)),
    p.FMOD: lambda g, y, a, b: (g, lambda: g * ((y - a) / b).round()),
    p.POW: _power,
    p.MAXIMUM: lambda g, y, a, b: (lambda: _unless(a < b, a == b, g), lambda: _unless(b < a, a == b, g)),
    p.MINIMUM: lambda g, y, a, b: (lambda: _unless(b < a, a == b, g), lambda: _unless(a < b, a == b, g)),
    p.WHERE: lambda g, y, mask, a, b: (None, lambda: where(mask, g, 0), lambda: where(mask, 0, g)),
    p.RESHAPE: lambda g, y, x, shape: view(g, x.shape),
    p.BROADCAST: lambda g, y, x, shape: g,
    p.PERMUTE: lambda g, y, x, order: permute(g, inverse(order)),
    p.SLICE: lambda g, y, x, region, shape: SliceGradient(g, region),
    p.UNFOLD: lambda g, y, x, windows: fold(g, windows, x.shape),
    p.SUM: lambda g, y, x, axes: expand(kept(g, x.shape, axes) if g.ndim else g, x.shape),
    p.PROD: _product,
    p.MAX: _extreme,
    p.MIN: _extreme,
    p.CONTRACT: _contraction,
    p.PLACE: _placement,
    p.COL2IM: lambda g, y, x, windows, shape: unfold(g, windows),
    p.GATHER: lambda g, y, x, *indices: apply(p.SCATTER, g, *indices, shape=x.shape, add=True),
    p.SCATTER: _scattering,
    p.SCATTER_ONTO: _combining,
}
