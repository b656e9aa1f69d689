"""Methods whose step is a weighted sum of gradients."""

from collections.abc import Sequence
from typing import Unpack

from schuss import core
from schuss.core import Tensor
from schuss.optim.group import ParamGroup
from schuss.optim.optimizer import Optimizer, Params, Rate
from schuss.optim.parts import Hints, MovingAverage, Slope, by_position, check_hints, moved_rows


class SGD(Optimizer):
    """`v ← μv + g`, then `w ← w − ηv`, or with Nesterov's look-ahead `w ← w − η(g + μv)`."""

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        fused: bool = False,
        decoupled_weight_decay: bool = False,
        **hints: Unpack[Hints],
    ) -> None:
        check_hints(self, hints)
        settings = {"lr": lr, "momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        decay = {"weight_decay": weight_decay, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, {**settings, **decay, "maximize": maximize})
        self.fused = fused

    def _check(self, group: ParamGroup) -> None:
        if group["nesterov"] and (group["momentum"] == 0 or group["dampening"] != 0):
            raise ValueError("nesterov=True needs a momentum above 0, and no dampening.")

    def update(self, group: ParamGroup, slopes: Sequence[Slope], everyone: Sequence[Slope]) -> None:
        rate, momentum = group.numbers["lr"], group.numbers["momentum"]
        shares = None
        if {"momentum", "dampening"} <= group.switched_on:
            damped = self.count_step(group, slopes) > 1
            shares = by_position(1 - core.where(damped, group.numbers["dampening"], 0))
        for position, weight, gradient in slopes:
            if "momentum" in group.switched_on:
                velocity = self.slot(weight, "momentum_buffer").mul_(momentum)
                velocity.add_(gradient if shares is None else gradient * shares[position])
                weight.sub_((gradient + velocity * momentum if group["nesterov"] else velocity) * rate)
            elif type(gradient) is Tensor:
                weight.sub_(gradient * rate)
            else:
                with moved_rows(gradient, weight) as (g, w):
                    w.sub_(g * rate)


class _Inertial(Optimizer):
    def __init__(
        self,
        params: Params,
        lr: Rate,
        beta: float = 0.9,
        weight_decay: float = 0,
        *,
        decoupled_weight_decay: bool = False,
    ) -> None:
        decay = {"weight_decay": weight_decay, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, {"lr": lr, "beta": beta, **decay})


class HeavyBall(_Inertial):
    """`wₖ₊₁ = wₖ − ηₖ gₖ + βₖ (wₖ − wₖ₋₁)`. Unlike in `SGD`, a new rate does not rescale past gradients."""

    def update(self, group: ParamGroup, slopes: Sequence[Slope], everyone: Sequence[Slope]) -> None:
        for _, weight, gradient in slopes:
            displacement = self.slot(weight, "displacement").mul_(group.numbers["beta"])
            weight.add_(displacement.sub_(gradient * group.numbers["lr"]))


class Momentum(_Inertial):
    """`v ← βv + (1 − β)g`, then `w ← w − ηv`."""

    def update(self, group: ParamGroup, slopes: Sequence[Slope], everyone: Sequence[Slope]) -> None:
        mean = MovingAverage(group.numbers["beta"])
        for _, weight, gradient in slopes:
            weight.sub_(mean.add(self.slot(weight, "velocity"), gradient) * group.numbers["lr"])
