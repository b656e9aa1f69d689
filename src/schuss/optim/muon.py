"""Momentum, orthogonalised."""

import math
from collections.abc import Sequence

from schuss.core import Tensor
from schuss.optim.adaptive import adam_update
from schuss.optim.group import ParamGroup
from schuss.optim.optimizer import Optimizer, Params, Rate
from schuss.optim.parts import MovingAverage, Slope


class Muon(Optimizer):
    """Steps along the momentum of each weight matrix, with all its singular values brought near 1.

    A convolution's kernel counts as a matrix with a row per output channel. Vectors, such as biases, have no
    singular values to even out, so they take AdamW's step with `betas`.
    """

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
    ) -> None:
        settings = {"lr": lr, "momentum": momentum, "nesterov": nesterov, "eps": eps, "betas": betas}
        iteration = {"ns_coefficients": ns_coefficients, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
        decay = {"weight_decay": weight_decay, "decoupled_weight_decay": True}
        super().__init__(params, {**settings, **iteration, **decay})

    def _check(self, group: ParamGroup) -> None:
        if group["adjust_lr_fn"] not in (None, "original", "match_rms_adamw"):
            raise ValueError(
                f"adjust_lr_fn must be 'original' or 'match_rms_adamw', not {group['adjust_lr_fn']!r}."
            )
        if len(group["ns_coefficients"]) != 3 or group["ns_steps"] < 1:
            raise ValueError("Muon needs three ns_coefficients, and ns_steps of at least 1.")

    def update(self, group: ParamGroup, slopes: Sequence[Slope], everyone: Sequence[Slope]) -> None:
        if vectors := [slope for slope in slopes if slope.weight.ndim < 2]:
            adam_update(self, group, vectors)
        mean = MovingAverage(group.numbers["momentum"])
        for _, weight, gradient in (slope for slope in slopes if slope.weight.ndim >= 2):
            direction = mean.add(self.slot(weight, "momentum_buffer"), gradient)
            if group["nesterov"]:
                direction = mean.add(direction.clone(), gradient)
            matrix = _orthogonalised(direction.flatten(1), group)
            weight.sub_(matrix.reshape(weight.shape) * (group.numbers["lr"] * _gain(group, *matrix.shape)))


def _orthogonalised(matrix: Tensor, group: ParamGroup) -> Tensor:
    """Newton–Schulz iteration: an odd polynomial of the matrix acts on its singular values alone."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T, group).T  # for the smaller Gram matrix
    linear, cubic, quintic = group["ns_coefficients"]
    matrix = matrix / matrix.square().sum().sqrt().maximum(group.numbers["eps"])
    for _ in range(group["ns_steps"]):
        gram = matrix @ matrix.T
        matrix = linear * matrix + (cubic * gram + quintic * (gram @ gram)) @ matrix
    return matrix


def _gain(group: ParamGroup, rows: int, columns: int) -> float:
    if group["adjust_lr_fn"] == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / columns))
