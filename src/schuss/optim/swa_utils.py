"""Weight averaging in PyTorch's form, which keeps a second model. `fit(average=)` needs none."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from schuss import core, nn
from schuss.core import Tensor
from schuss.nn import options
from schuss.nn.normalization import _BatchNorm
from schuss.optim.lr_scheduler import LRScheduler
from schuss.optim.optimizer import Optimizer

__all__ = ["SWALR", "AveragedModel", "get_ema_avg_fn", "get_ema_multi_avg_fn", "update_bn"]

Average = Callable[
    [Tensor, Tensor, Tensor], Tensor
]  # of the average so far, a new value, and the count so far
AverageAll = Callable[[list[Tensor], list[Tensor], Tensor], None]  # the same for lists, in place


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    options.share("get_ema_avg_fn", "decay", decay)
    return lambda average, new, count: decay * average + (1 - decay) * new


def get_ema_multi_avg_fn(decay: float = 0.999) -> AverageAll:
    return _for_each(get_ema_avg_fn(decay))


def _mean(average: Tensor, new: Tensor, count: Tensor) -> Tensor:
    return average + (new - average) / (count + 1)


def _for_each(function: Average) -> AverageAll:
    def update(averages: list[Tensor], news: list[Tensor], count: Tensor) -> None:
        for average, new in zip(averages, news, strict=True):
            average.copy_(function(average, new, count))

    return update


class AveragedModel(nn.Module):
    """A copy of `model`, as `module`, which holds the mean of the weights given to `update_parameters`."""

    n_averaged: Tensor

    def __init__(
        self,
        model: nn.Module,
        device: str | None = None,
        avg_fn: Average | None = None,
        multi_avg_fn: AverageAll | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        self.module = copy.deepcopy(model).to(device)
        self.register_buffer("n_averaged", core.tensor(0))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @core.no_grad()
    def update_parameters(self, model: nn.Module) -> None:
        """Buffers are averaged under `use_buffers`, and otherwise copied."""
        ours, theirs = ([*each.parameters(), *each.buffers()] for each in (self.module, model))
        averaged = len(ours) if self.use_buffers else len(list(model.parameters()))
        if not self.n_averaged:
            averaged = 0
        update = self.multi_avg_fn or _for_each(self.avg_fn or _mean)
        update(ours[:averaged], theirs[:averaged], self.n_averaged)
        for own, other in zip(ours[averaged:], theirs[averaged:], strict=True):
            own.copy_(other)
        self.n_averaged.add_(1)


@core.no_grad()
def update_bn(loader: Iterable[Any], model: nn.Module, device: str | None = None) -> None:
    """Set each batch norm's statistics to their mean over the batches."""
    momenta = {layer: layer.momentum for layer in model.modules() if isinstance(layer, _BatchNorm)}
    was_training = model.training
    for layer in momenta:
        layer.reset_running_stats()
        layer.momentum = None
    try:
        for batch in loader if momenta else ():
            model.train()((batch[0] if isinstance(batch, list | tuple) else batch).to(device))
    finally:
        for layer, momentum in momenta.items():
            layer.momentum = momentum
        model.train(was_training)


class SWALR(LRScheduler):
    """Takes the rate from its present value to `swa_lr` in `anneal_epochs` counts, and keeps it there."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | Sequence[float],
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        self.swa_lr = swa_lr
        self.anneal_epochs = options.count(self, "anneal_epochs", anneal_epochs, least=0)
        self.anneal_strategy = options.choice(self, "anneal_strategy", anneal_strategy, ("cos", "linear"))
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        before, now = self._left(self._step_count - 2), self._left(self._step_count - 1)
        pairs = zip(self._present_rates(), self._per_group("swa_lr", self.swa_lr), strict=True)
        return [end + (rate - end) * (before and now / before) for rate, end in pairs]

    def _left(self, count: int) -> float:
        """The share of the way that is yet to go."""
        share = min(max(count / self.anneal_epochs, 0), 1) if self.anneal_epochs else 1
        return (1 + math.cos(math.pi * share)) / 2 if self.anneal_strategy == "cos" else 1 - share
