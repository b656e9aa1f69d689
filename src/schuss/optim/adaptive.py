"""Methods that divide the step by the recent size of the gradient."""

from collections.abc import Sequence
from typing import Unpack

from schuss import core
from schuss.core import Tensor
from schuss.optim.group import ParamGroup
from schuss.optim.optimizer import Optimizer, Params, Rate
from schuss.optim.parts import Hints, MovingAverage, Slope, by_position, check_hints, square_norm


class _Adaptive(Optimizer):
    def _mean_square_norm(self, group: ParamGroup, mean: MovingAverage, everyone: Sequence[Slope]) -> Tensor:
        """The one scalar of the `normwise` forms. A group's first parameter holds it."""
        newest = square_norm(slope.gradient for slope in everyone)
        return mean.add(self.slot(group["params"][0], "square_norm_avg", like=newest), newest)

    def _check(self, group: ParamGroup) -> None:
        for option in ("centered", "amsgrad"):
            if group["normwise"] and group.get(option):
                raise ValueError(f"{option}=True works weight by weight, so it excludes normwise=True.")


class RMSprop(_Adaptive):
    """`s ← αs + (1 − α)g²`, then `w ← w − ηg / (√s + ε)`.

    With `normwise`, one `s` follows `‖g‖²` over all weights, and `w ← w − ηg / √(s + ε)`.
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        normwise: bool = False,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        **hints: Unpack[Hints],
    ) -> None:
        check_hints(self, hints)
        settings = {"lr": lr, "alpha": alpha, "eps": eps, "momentum": momentum, "centered": centered}
        decay = {"weight_decay": weight_decay, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, {**settings, **decay, "normwise": normwise, "maximize": maximize})

    def update(self, group: ParamGroup, slopes: Sequence[Slope], everyone: Sequence[Slope]) -> None:
        mean, eps = MovingAverage(group.numbers["alpha"]), group.numbers["eps"]
        scale = (self._mean_square_norm(group, mean, everyone) + eps).rsqrt() if group["normwise"] else None
        for _, weight, gradient in slopes:
            if scale is None:
                square = mean.add(self.slot(weight, "square_avg"), gradient * gradient)
                if group["centered"]:
                    square = square - mean.add(self.slot(weight, "grad_avg"), gradient).square()
                direction = gradient / (square.sqrt() + eps)
            else:
                direction = gradient * scale
            if "momentum" in group.switched_on:
                velocity = self.slot(weight, "momentum_buffer").mul_(group.numbers["momentum"])
                direction = velocity.add_(direction)
            weight.sub_(direction * group.numbers["lr"])


class Adam(_Adaptive):
    """`w ← w − η v̂ / (√ŝ + ε)`, where `v̂` and `ŝ` average `g` and `g²`, corrected for their start at 0.

    With `normwise`, one `ŝ` follows `‖g‖²` over all weights, and `w ← w − η v̂ / √(ŝ + ε)`.
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        normwise: bool = False,
        maximize: bool = False,
        fused: bool = False,
        decoupled_weight_decay: bool = False,
        **hints: Unpack[Hints],
    ) -> None:
        check_hints(self, hints)
        settings = {"lr": lr, "betas": betas, "eps": eps, "amsgrad": amsgrad}
        decay = {"weight_decay": weight_decay, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, {**settings, **decay, "normwise": normwise, "maximize": maximize})
        self.fused = fused

    def update(self, group: ParamGroup, slopes: Sequence[Slope], everyone: Sequence[Slope]) -> None:
        if not group["normwise"]:
            adam_update(self, group, slopes)
            return
        first, second, steps = *moments(group), self.count_step(group, slopes)
        square = self._mean_square_norm(group, second, everyone) / second.filled(steps.max())
        scale = (square + group.numbers["eps"]).rsqrt()
        rates = by_position(group.numbers["lr"] / first.filled(steps) * scale)
        for position, weight, gradient in slopes:
            weight.sub_(first.add(self.slot(weight, "exp_avg"), gradient) * rates[position])


class AdamW(Adam):
    """Adam with decoupled weight decay: each step first multiplies the weights by `1 − ηλ`."""

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        normwise: bool = False,
        maximize: bool = False,
        fused: bool = False,
        **hints: Unpack[Hints],
    ) -> None:
        check_hints(self, hints)
        options = {"normwise": normwise, "maximize": maximize, "fused": fused, "decoupled_weight_decay": True}
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)


def adam_update(
    optimizer: Optimizer, group: ParamGroup, slopes: Sequence[Slope], raw_eps: bool = False
) -> None:
    """With `raw_eps`, `ε` is added to `√s` before its correction, as in scikit-learn."""
    first, second = moments(group)
    steps = optimizer.count_step(group, slopes).clamp(min=1)  # one that never stepped must not divide by 0
    # The corrections go into the scalars, which leaves each weight one root and one division.
    root = second.filled(steps).sqrt()
    rates = by_position(group.numbers["lr"] * root / first.filled(steps))
    floors = by_position(group.numbers["eps"] * (core.ones_like(root) if raw_eps else root))
    amsgrad = group.get("amsgrad")
    for position, weight, gradient in slopes:
        mean = first.add(optimizer.slot(weight, "exp_avg"), gradient)
        square = second.add(optimizer.slot(weight, "exp_avg_sq"), gradient * gradient)
        if amsgrad:
            peak = optimizer.slot(weight, "max_exp_avg_sq")
            square = peak.copy_(core.maximum(peak, square))
        weight.sub_(mean / (square.sqrt() + floors[position]) * rates[position])


def moments(group: ParamGroup) -> tuple[MovingAverage, MovingAverage]:
    return MovingAverage(group.numbers["beta1"]), MovingAverage(group.numbers["beta2"])
