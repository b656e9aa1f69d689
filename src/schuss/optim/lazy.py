"""Adaptive methods whose step costs only the rows that a gradient touches."""

from collections.abc import Sequence
from typing import Unpack

from schuss.core import Tensor, tracing
from schuss.optim.adaptive import moments
from schuss.optim.group import ParamGroup
from schuss.optim.optimizer import Optimizer, Params, Rate
from schuss.optim.parts import Hints, Slope, by_position, check_hints, moved_rows, touched_rows


class Adagrad(Optimizer):
    """`s ← s + g²`, then `w ← w − ηₖ g / (√s + ε)`, where `ηₖ = η / (1 + (k − 1) lr_decay)`."""

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        fused: bool = False,
        **hints: Unpack[Hints],
    ) -> None:
        check_hints(self, hints)
        settings = {"lr": lr, "lr_decay": lr_decay, "initial_accumulator_value": initial_accumulator_value}
        super().__init__(params, {**settings, "eps": eps, "weight_decay": weight_decay, "maximize": maximize})
        self.fused = fused

    def _check(self, group: ParamGroup) -> None:
        if not (start := group["initial_accumulator_value"]) >= 0:
            raise ValueError(f"initial_accumulator_value must be at least 0, not {start!r}.")

    def update(self, group: ParamGroup, slopes: Sequence[Slope], everyone: Sequence[Slope]) -> None:
        earlier = (self.count_step(group, slopes) - 1).clamp(min=0)
        rates = by_position(group.numbers["lr"] / (1 + earlier * group.numbers["lr_decay"]))
        for position, weight, gradient in slopes:
            with moved_rows(gradient, weight, self._sum(group, weight)) as (g, w, total):
                w.sub_(g / (total.add_(g * g).sqrt() + group.numbers["eps"]) * rates[position])

    def _sum(self, group: ParamGroup, weight: Tensor) -> Tensor:
        if "sum" not in self.state[weight]:
            with tracing.suspended():
                self.slot(weight, "sum").fill_(group["initial_accumulator_value"])
        return self.slot(weight, "sum")

    def reset(self) -> None:
        super().reset()
        for group in self.param_groups:
            for weight in filter(self.state.get, group["params"]):
                self.slot(weight, "sum").fill_(group["initial_accumulator_value"])


class SparseAdam(Optimizer):
    """Adam on the rows that a step has looked up. The others keep their averages, and do not move.

    As in PyTorch, `ε` is added to `√s` before its correction.
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "maximize": maximize})

    def update(self, group: ParamGroup, slopes: Sequence[Slope], everyone: Sequence[Slope]) -> None:
        first, second = moments(group)
        steps = self.count_step(group, slopes).clamp(min=1)
        rates = by_position(group.numbers["lr"] * second.filled(steps).sqrt() / first.filled(steps))
        for position, weight, gradient in slopes:
            averages = self.slot(weight, "exp_avg"), self.slot(weight, "exp_avg_sq")
            with touched_rows(gradient, weight, *averages) as (g, w, mean, square):
                scale = second.add(square, g * g).sqrt() + group.numbers["eps"]
                w.sub_(first.add(mean, g) / scale * rates[position])
