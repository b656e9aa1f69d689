"""Invertible maps with the logarithm of their Jacobian's determinant, for `TransformedDistribution`."""

import copy
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, Self

from schuss import core
from schuss.core import Tensor
from schuss.core.base import Operand
from schuss.core.dispatch import common_shape
from schuss.distributions import constraints
from schuss.distributions.constraints import Constraint
from schuss.distributions.distribution import Shape
from schuss.distributions.utils import sum_last
from schuss.nn.functional import logsigmoid, softplus


class Transform:
    """A subclass defines `_call`, `_inverse` and `log_abs_det_jacobian`.

    With `cache_size=1` the latest result maps back to its very argument, however the inverse would round.
    """

    domain: Constraint = constraints.real
    codomain: Constraint = constraints.real
    bijective = False

    def __init__(self, cache_size: int = 0) -> None:
        if cache_size not in (0, 1):
            raise ValueError(f"cache_size must be 0 or 1, not {cache_size!r}.")
        self._cache_size = cache_size
        self._latest: tuple[Tensor, Tensor] | None = None
        super().__init__()  # a flow's transforms are modules too

    def _call(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _inverse(self, y: Tensor) -> Tensor:
        raise NotImplementedError

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """`log |det dy/dx|`, given `y = self(x)`."""
        raise NotImplementedError(f"{type(self).__name__} has no Jacobian determinant.")

    @property
    def sign(self) -> Operand:
        """1 where the map rises, and -1 where it falls."""
        raise NotImplementedError(f"{type(self).__name__} does not say whether it rises or falls.")

    def _mapped(self, value: Tensor, side: int) -> Tensor:
        """The other side of the pair `(x, y)`."""
        if self._latest is not None and self._latest[side] is value:
            return self._latest[1 - side]
        other = self._inverse(value) if side else self._call(value)
        if self._cache_size:
            self._latest = (other, value) if side else (value, other)
        return other

    def __call__(self, x: Tensor) -> Tensor:
        return self._mapped(x, 0)

    def with_cache(self, cache_size: int = 1) -> Self:
        twin = copy.copy(self)
        twin._cache_size, twin._latest = cache_size, None
        return twin

    @property
    def inv(self) -> "Transform":
        return _InverseTransform(self)

    @property
    def event_dim(self) -> int:
        return self.domain.event_dim

    def forward_shape(self, shape: Shape) -> Shape:
        """Parameters may broadcast the argument to a larger shape."""
        return common_shape(tuple(shape), *(x.shape for x in self._settings() if isinstance(x, Tensor)))

    def _settings(self) -> tuple[Any, ...]:
        return ()

    def __eq__(self, other: object) -> bool:
        if type(self) is not type(other) or type(self).__module__ != __name__:
            return self is other
        pairs = zip(self._settings(), other._settings(), strict=True)
        return all(a is b or bool(core.as_tensor(a == b).all()) for a, b in pairs)

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._settings()))})"


class _InverseTransform(Transform):
    def __init__(self, transform: Transform) -> None:
        super().__init__()
        self._transform, self.bijective = transform, transform.bijective
        self.domain, self.codomain = transform.codomain, transform.domain

    def _call(self, x: Tensor) -> Tensor:
        return self._transform._mapped(x, 1)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self._transform.log_abs_det_jacobian(y, x)

    @property
    def inv(self) -> Transform:
        return self._transform

    @property
    def sign(self) -> Operand:
        return self._transform.sign

    def _settings(self) -> tuple[Any, ...]:
        return (self._transform,)


class _Rising(Transform):
    bijective, sign = True, 1


class ExpTransform(_Rising):
    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.exp()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x


class SigmoidTransform(_Rising):
    codomain = constraints.unit_interval

    @staticmethod
    def _inside(y: Tensor) -> Tensor:
        limits = core.finfo(y.dtype)
        return y.clamp(float(limits.tiny), 1 - float(limits.eps))

    def _call(self, x: Tensor) -> Tensor:
        return self._inside(x.sigmoid())

    def _inverse(self, y: Tensor) -> Tensor:
        return core.logit(self._inside(y))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return logsigmoid(x) + logsigmoid(-x)


class SoftplusTransform(_Rising):
    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return softplus(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return y + (-(-y).expm1()).log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return logsigmoid(x)


class TanhTransform(_Rising):
    """A large argument rounds to ±1, whose inverse is infinite. Pass `cache_size=1` to score a draw."""

    codomain = constraints.interval(-1, 1)

    def _call(self, x: Tensor) -> Tensor:
        return x.tanh()

    def _inverse(self, y: Tensor) -> Tensor:
        return core.atanh(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return 2 * (math.log(2) - x - softplus(-2 * x))


class PowerTransform(Transform):
    domain = codomain = constraints.positive
    bijective = True

    def __init__(self, exponent: Operand, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.exponent = core.as_tensor(exponent)

    def _call(self, x: Tensor) -> Tensor:
        return x**self.exponent

    def _inverse(self, y: Tensor) -> Tensor:
        return y ** (1 / self.exponent)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (self.exponent * y / x).abs().log()

    @property
    def sign(self) -> Operand:
        return self.exponent.sign()

    def _settings(self) -> tuple[Any, ...]:
        return (self.exponent,)


class AffineTransform(Transform):
    """`loc + scale * x`, on events of `event_dim` axes."""

    bijective = True

    def __init__(self, loc: Operand, scale: Operand, event_dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.loc, self.scale = loc, scale
        self.domain = self.codomain = constraints.independent(constraints.real, event_dim)

    def _call(self, x: Tensor) -> Tensor:
        return x * self.scale + self.loc

    def _inverse(self, y: Tensor) -> Tensor:
        return (y - self.loc) / self.scale

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        logs = core.as_tensor(self.scale, x.dtype).abs().log()
        return sum_last(logs.expand(common_shape(logs.shape, x.shape)), self.event_dim)

    @property
    def sign(self) -> Operand:
        return core.as_tensor(self.scale).sign()

    def _settings(self) -> tuple[Any, ...]:
        return self.loc, self.scale, self.event_dim


class AbsTransform(Transform):
    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.abs()

    def _inverse(self, y: Tensor) -> Tensor:
        return y


class SoftmaxTransform(Transform):
    domain, codomain = constraints.real_vector, constraints.simplex

    def _call(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()


class ComposeTransform(Transform):
    """The parts in turn. Each adds up its Jacobian over the event axes that it does not itself know of."""

    def __init__(self, parts: Sequence[Transform], cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.parts = list(parts)
        self.bijective = all(part.bijective for part in parts)
        needed = growth = 0
        for part in parts:
            needed = max(needed, part.domain.event_dim - growth)
            growth += part.codomain.event_dim - part.domain.event_dim
        first, last = (parts[0].domain, parts[-1].codomain) if parts else (constraints.real,) * 2
        self.domain = constraints.independent(first, needed - first.event_dim)
        self.codomain = constraints.independent(last, needed + growth - last.event_dim)

    def _call(self, x: Tensor) -> Tensor:
        return reduce(lambda value, part: part(value), self.parts, x)

    def _inverse(self, y: Tensor) -> Tensor:
        return reduce(lambda value, part: part.inv(value), reversed(self.parts), y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        terms, axes = [], self.event_dim
        for place, part in enumerate(self.parts, 1):
            after = y if place == len(self.parts) else part(x)
            terms.append(sum_last(part.log_abs_det_jacobian(x, after), axes - part.domain.event_dim))
            x, axes = after, axes + part.codomain.event_dim - part.domain.event_dim
        return reduce(core.add, terms) if terms else core.zeros_like(x)

    @property
    def sign(self) -> Operand:
        return reduce(core.mul, (part.sign for part in self.parts), core.tensor(1))

    def forward_shape(self, shape: Shape) -> Shape:
        return reduce(lambda shape, part: part.forward_shape(shape), self.parts, shape)

    def _settings(self) -> tuple[Any, ...]:
        return (self.parts,)


class IndependentTransform(ComposeTransform):
    """Takes more axes as part of the event."""

    def __init__(
        self, base_transform: Transform, reinterpreted_batch_ndims: int, cache_size: int = 0
    ) -> None:
        super().__init__([base_transform], cache_size)
        self.base_transform, self.reinterpreted_batch_ndims = base_transform, reinterpreted_batch_ndims
        self.domain = constraints.independent(self.domain, reinterpreted_batch_ndims)
        self.codomain = constraints.independent(self.codomain, reinterpreted_batch_ndims)

    def _settings(self) -> tuple[Any, ...]:
        return self.base_transform, self.reinterpreted_batch_ndims


class ReshapeTransform(Transform):
    bijective = True

    def __init__(self, in_shape: Shape, out_shape: Shape, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        if math.prod(in_shape) != math.prod(out_shape):
            raise ValueError(f"Events of shape {tuple(in_shape)} cannot be reshaped to {tuple(out_shape)}.")
        self.in_shape, self.out_shape = tuple(in_shape), tuple(out_shape)
        self.domain, self.codomain = (
            constraints.independent(constraints.real, len(s)) for s in (in_shape, out_shape)
        )

    def _call(self, x: Tensor) -> Tensor:
        return x.reshape(self.forward_shape(x.shape))

    def _inverse(self, y: Tensor) -> Tensor:
        return y.reshape((*y.shape[: y.ndim - len(self.out_shape)], *self.in_shape))

    @property
    def inv(self) -> Transform:
        return ReshapeTransform(self.out_shape, self.in_shape)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_zeros(x.shape[: x.ndim - len(self.in_shape)])

    def forward_shape(self, shape: Shape) -> Shape:
        return (*shape[: len(shape) - len(self.in_shape)], *self.out_shape)

    def _settings(self) -> tuple[Any, ...]:
        return self.in_shape, self.out_shape


identity_transform = ComposeTransform([])
