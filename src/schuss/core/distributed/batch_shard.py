"""What tensor code needs to know when it sees only one rank's shard of a batch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from schuss.core.distributed.collectives import Ranks
    from schuss.core.tensors import Tensor


@dataclass(frozen=True)
class BatchShard:
    """One rank's rows of a batch. A rank that gets none still computes one, with a `fraction` of 0."""

    ranks: Ranks
    rows: int  # that this rank computes
    first: Tensor  # the place of the first of them in the batch
    total: Tensor  # the rows of the whole batch, in float64
    fraction: Tensor  # the part of those that is this rank's, in float64

    def mean(self, *means: Tensor) -> list[Tensor]:
        """Means over the whole batch, from means over this rank's rows."""
        return self.ranks.sum(each * self.fraction.to(each.dtype) for each in means)

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """The whole batch's mean and variance, from this rank's, in one message.

        The squares are in float64, so that a large mean does not drown the variance.
        """
        own = mean.double()
        whole, square = self.mean(own, variance.double() + own * own)
        return whole.to(mean.dtype), (square - whole * whole).clamp(min=0).to(mean.dtype)


_current: ContextVar[BatchShard | None] = ContextVar("shard", default=None)


def current() -> BatchShard | None:
    return _current.get()


@contextmanager
def within(shard: BatchShard | None) -> Iterator[None]:
    token = _current.set(shard)
    try:
        yield
    finally:
        _current.reset(token)
