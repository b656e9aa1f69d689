"""Relatives of RMSprop and Adam, as PyTorch defines them."""

from collections.abc import Sequence
from typing import Any, Unpack

from schuss import core
from schuss.optim.adaptive import moments
from schuss.optim.group import ParamGroup
from schuss.optim.optimizer import Optimizer, Params, Rate
from schuss.optim.parts import Hints, MovingAverage, Slope, by_position, check_hints

Betas = tuple[float, float]


class _Variant(Optimizer):
    def __init__(self, params: Params, hints: Hints, **settings: Any) -> None:
        check_hints(self, hints)
        super().__init__(params, settings)


class Adadelta(_Variant):
    """`d = g √(u + ε) / √(s + ε)`, then `w ← w − ηd`, where `s` averages `g²` and `u` the earlier `d²`."""

    def __init__(
        self,
        params: Params,
        lr: Rate = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **hints: Unpack[Hints],
    ) -> None:
        super().__init__(params, hints, lr=lr, rho=rho, eps=eps, weight_decay=weight_decay, maximize=maximize)

    def update(self, group: ParamGroup, slopes: Sequence[Slope], everyone: Sequence[Slope]) -> None:
        mean, eps = MovingAverage(group.numbers["rho"]), group.numbers["eps"]
        for _, weight, gradient in slopes:
            square = mean.add(self.slot(weight, "square_avg"), gradient * gradient)
            earlier = self.slot(weight, "acc_delta")
            delta = (earlier + eps).sqrt() / (square + eps).sqrt() * gradient
            mean.add(earlier, delta * delta)
            weight.sub_(delta * group.numbers["lr"])


class Adamax(_Variant):
    """`u ← max(β₂u, |g| + ε)`, then `w ← w − η v̂ / u`."""

    def __init__(
        self,
        params: Params,
        lr: Rate = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **hints: Unpack[Hints],
    ) -> None:
        super().__init__(
            params, hints, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize
        )

    def update(self, group: ParamGroup, slopes: Sequence[Slope], everyone: Sequence[Slope]) -> None:
        first, numbers = MovingAverage(group.numbers["beta1"]), group.numbers
        rates = by_position(numbers["lr"] / first.filled(self.count_step(group, slopes).clamp(min=1)))
        for position, weight, gradient in slopes:
            peak = self.slot(weight, "exp_inf")
            peak.copy_(core.maximum(peak * numbers["beta2"], gradient.abs() + numbers["eps"]))
            weight.sub_(first.add(self.slot(weight, "exp_avg"), gradient) / peak * rates[position])


class NAdam(_Variant):
    """Adam with Nesterov's look-ahead, and a momentum `μₖ = β₁ (1 − 0.96^(k momentum_decay) / 2)`."""

    def __init__(
        self,
        params: Params,
        lr: Rate = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **hints: Unpack[Hints],
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "momentum_decay": momentum_decay}
        decay = {"weight_decay": weight_decay, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, hints, **settings, **decay, maximize=maximize)

    def update(self, group: ParamGroup, slopes: Sequence[Slope], everyone: Sequence[Slope]) -> None:
        (first, second), numbers = moments(group), group.numbers
        steps = self.count_step(group, slopes).clamp(min=1)
        now, ahead = (
            numbers["beta1"] * (1 - 0.96 ** (k * numbers["momentum_decay"]) / 2) for k in (steps, steps + 1)
        )
        filled = by_position(second.filled(steps))
        for position, weight, gradient in slopes:
            mu, product = now[position], self.slot(weight, "mu_product", like=numbers["lr"])
            product.copy_(core.where(steps[position] > 1, product * mu, mu))
            mean = first.add(self.slot(weight, "exp_avg"), gradient)
            square = second.add(self.slot(weight, "exp_avg_sq"), gradient * gradient)
            own, carried = (1 - mu) / (1 - product), ahead[position] / (1 - product * ahead[position])
            scale = (square / filled[position]).sqrt() + numbers["eps"]
            weight.sub_((gradient * own + mean * carried) / scale * numbers["lr"])


class RAdam(_Variant):
    """Adam with a rate that is cut while `s` rests on few steps. The very first are plain momentum steps."""

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **hints: Unpack[Hints],
    ) -> None:
        decay = {"weight_decay": weight_decay, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, hints, lr=lr, betas=betas, eps=eps, **decay, maximize=maximize)

    def update(self, group: ParamGroup, slopes: Sequence[Slope], everyone: Sequence[Slope]) -> None:
        (first, second), numbers = moments(group), group.numbers
        steps = self.count_step(group, slopes).clamp(min=1)
        filled, longest = second.filled(steps), 2 / (1 - numbers["beta2"]) - 1
        length = longest - 2 * steps * (1 - filled) / filled  # of the plain average that `s` is worth
        cut = (
            (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length) * filled
        ).sqrt()
        rate, adapts = numbers["lr"] / first.filled(steps), length > 5
        plain, adaptive = (
            by_position(core.where(adapts, 0, rate)),
            by_position(core.where(adapts, rate * cut, 0)),
        )
        for position, weight, gradient in slopes:
            mean = first.add(self.slot(weight, "exp_avg"), gradient)
            square = second.add(self.slot(weight, "exp_avg_sq"), gradient * gradient)
            weight.sub_(mean * (adaptive[position] / (square.sqrt() + numbers["eps"]) + plain[position]))
