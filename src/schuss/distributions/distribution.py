"""What all distributions share: shapes, the checks of arguments, and what follows from other methods."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

from schuss import core
from schuss.core import Tensor
from schuss.core.base import Operand, Size
from schuss.core.dispatch import common_shape, insist
from schuss.distributions.constraints import Constraint
from schuss.distributions.utils import broadcast_all

Shape = Sequence[int]


class Distribution:
    """A batch of distributions. A draw has the shape `sample_shape + batch_shape + event_shape`."""

    arg_constraints: Mapping[str, Constraint] = {}  # by the attribute that holds each parameter
    support: Any = None
    has_rsample = False
    has_enumerate_support = False
    _validate_args = True

    def __init__(
        self, batch_shape: Shape = (), event_shape: Shape = (), validate_args: bool | None = None
    ) -> None:
        self._batch_shape, self._event_shape = Size(batch_shape), Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args
        if self._validate_args:
            for name, value in self._given().items():
                self._require(self.arg_constraints[name], value, name)

    def _declare(self, validate_args: bool | None, **parameters: Operand) -> None:
        """The constructor of a distribution of single numbers, whose parameters broadcast to the batch."""
        tensors = broadcast_all(*parameters.values())
        vars(self).update(zip(parameters, tensors, strict=True))
        Distribution.__init__(self, tensors[0].shape, (), validate_args)

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        Distribution._validate_args = value

    def _given(self) -> dict[str, Tensor]:
        """The parameters that are at hand, without those that would have to be computed from them."""
        return {name: x for name in self.arg_constraints if isinstance(x := vars(self).get(name), Tensor)}

    def _require(self, constraint: Constraint, value: Tensor, name: str) -> None:
        with core.no_grad():
            valid = constraint.check(value)
        rule = f"{type(self).__name__}: {name} must hold {constraint!r}"
        if core.tracing.active():
            insist(valid, f"{rule}.".replace("{", "{{").replace("}", "}}"))
        elif not valid.numpy(force=True).all():
            raise ValueError(f"{rule}, but is {value.detach()}.")

    def _validate_sample(self, value: Tensor) -> None:
        events = len(self._event_shape)
        if value.ndim < events or value.shape[value.ndim - events :] != self._event_shape:
            raise ValueError(
                f"A value of shape {value.shape} does not end in the event shape {self._event_shape}."
            )
        common_shape(value.shape, self._extended_shape())
        if (support := self.support) is not None:
            self._require(support, value, "a value")

    def _checked(self, value: Operand) -> Tensor:
        value = core.as_tensor(value)
        if self._validate_args:
            self._validate_sample(value)
        return value

    def _extended_shape(self, sample_shape: Shape = ()) -> Size:
        return Size((*sample_shape, *self._batch_shape, *self._event_shape))

    @property
    def batch_shape(self) -> Size:
        return self._batch_shape

    @property
    def event_shape(self) -> Size:
        return self._event_shape

    def expand(self, batch_shape: Shape) -> Self:
        """The same distributions, broadcast to a larger batch without a copy."""
        wider, axes = copy.copy(self), len(self._batch_shape)
        wider._batch_shape = Size(batch_shape)
        for name, value in self._given().items():
            setattr(wider, name, value.expand((*batch_shape, *value.shape[axes:])))
        for name, part in vars(self).items():
            if isinstance(part, Distribution):
                setattr(wider, name, part.expand((*batch_shape, *part.batch_shape[axes:])))
        return wider

    def _lacks(self, name: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no {name}.")

    @property
    def mean(self) -> Tensor:
        raise self._lacks("formula for its mean")

    @property
    def mode(self) -> Tensor:
        raise self._lacks("formula for its mode")

    @property
    def variance(self) -> Tensor:
        raise self._lacks("formula for its variance")

    @property
    def stddev(self) -> Tensor:
        return self.variance.sqrt()

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        with core.no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        """A draw through which gradients flow to the parameters."""
        raise self._lacks("differentiable draws")

    def sample_n(self, n: int) -> Tensor:
        return self.sample((n,))

    def log_prob(self, value: Tensor) -> Tensor:
        raise self._lacks("log_prob")

    def cdf(self, value: Tensor) -> Tensor:
        raise self._lacks("cdf")

    def icdf(self, value: Tensor) -> Tensor:
        raise self._lacks("icdf")

    def entropy(self) -> Tensor:
        raise self._lacks("formula for its entropy")

    def perplexity(self) -> Tensor:
        return self.entropy().exp()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Every possible value, along a new first axis."""
        values = self._values()
        spread = values.reshape(len(values), *[1] * len(self._batch_shape), *self._event_shape)
        return spread.expand(self._extended_shape((len(values),))) if expand else spread

    def _values(self) -> Tensor:
        raise self._lacks("finite support")

    def __repr__(self) -> str:
        given = {name: x for name, x in vars(self).items() if isinstance(x, Distribution)} | self._given()
        shown = (
            f"{name}: {x.shape if isinstance(x, Tensor) and x.numel() != 1 else x}"
            for name, x in given.items()
        )
        return f"{type(self).__name__}({', '.join(shown)})"
