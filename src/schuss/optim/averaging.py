"""A running average of the weights."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from schuss import core
from schuss.core import Tensor, tracing


class WeightAverage(core.Watched):
    """The mean of the weights over all updates, each counting `decay` times as much as the next.

    `decay=1` is the plain mean. Call `update` after the optimiser's step, compiled or not.
    """

    def __init__(self, params: Iterable[Tensor], decay: float = 0.999) -> None:
        if isinstance(decay, bool) or not 0 <= decay <= 1:
            raise ValueError(f"An average's decay must be a number between 0 and 1, not {decay!r}.")
        self.decay = decay
        self.params = [weight for weight in params if weight.requires_grad]
        self.averages = [weight.detach().clone() for weight in self.params]
        self.mass = core.zeros((), dtype=core.float64)  # 1 + decay + decay² + …, a term per update

    def update(self) -> None:
        with core.no_grad():
            share = 1 / self.mass.mul_(self.decay).add_(1)
            for average, weight in zip(self.averages, self.params, strict=True):
                with tracing.suspended():
                    average.convert_(weight.device)
                average.add_((weight - average) * share)

    def apply(self) -> None:
        """Replace the weights by their averages."""
        _copy(self.averages, self.params)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Replace the weights by their averages, until the block ends."""
        own = [weight.detach().clone() for weight in self.params]
        try:
            self.apply()
            yield
        finally:
            _copy(own, self.params)

    def reset(self) -> None:
        self.mass.zero_()
        _copy(self.params, self.averages)

    def state_dict(self) -> dict[str, Any]:
        return {"mass": self.mass.clone(), "averages": [average.clone() for average in self.averages]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        saved, own = ([each.shape for each in side] for side in (state_dict["averages"], self.averages))
        if saved != own:
            raise ValueError(f"The saved averages have shapes {saved}, and these {own}. Nothing was loaded.")
        _copy([state_dict["mass"], *state_dict["averages"]], [self.mass, *self.averages])


def _copy(sources: list[Tensor], targets: list[Tensor]) -> None:
    with core.no_grad():
        for source, target in zip(sources, targets, strict=True):
            target.copy_(source)
