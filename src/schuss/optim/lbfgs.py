"""The limited-memory quasi-Newton method."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from schuss import core
from schuss.core import Tensor, tracing
from schuss.core.jit.versioned import Bookkeeping
from schuss.ir.primitives import Array
from schuss.optim import wolfe
from schuss.optim.group import ParamGroup
from schuss.optim.optimizer import Optimizer, Params
from schuss.optim.parts import flattened, unflatten_into


class Outcome(NamedTuple):
    """How the last `step` ended."""

    iterations: int
    loss: float  # with the penalty, at the last point measured
    converged: bool  # False if `max_iter` or `max_eval` cut it short, or the loss or gradient is not finite


class LBFGS(Optimizer):
    """Steps along `−H⁻¹g`, with the Hessian `H` estimated from how recent steps changed the gradient.

    How often a step evaluates the loss depends on the values it sees. So the closure is what gets compiled,
    and the search around it runs in Python, in float64.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
        *,
        weight_decay: float = 0,
    ) -> None:
        max_eval = max_iter * 5 // 4 if max_eval is None else max_eval
        limits = {"max_iter": max_iter, "max_eval": max_eval, "history_size": history_size}
        tolerances = {"tolerance_grad": tolerance_grad, "tolerance_change": tolerance_change}
        settings = {"lr": lr, "line_search_fn": line_search_fn, "weight_decay": weight_decay}
        super().__init__(params, {**settings, **limits, **tolerances})
        self._memory = _Memory()

    @property
    def outcome(self) -> Outcome | None:
        return self.cache.entries.get(Outcome)

    def _check(self, group: ParamGroup) -> None:
        if self.param_groups:
            raise ValueError("LBFGS treats all parameters as one vector, so it takes one group.")
        if group.auto:
            raise ValueError('LBFGS finds its step by a line search, so it does not take lr="auto".')
        if group["line_search_fn"] not in (None, "strong_wolfe"):
            raise ValueError(
                f"line_search_fn must be None or 'strong_wolfe', not {group['line_search_fn']!r}."
            )
        if min(group["max_iter"], group["max_eval"], group["history_size"]) < 1:
            raise ValueError("max_iter, max_eval and history_size must be at least 1.")

    def step(self, closure: Callable[[], Tensor] | None = None, *, search: bool = False) -> Tensor:
        """Take up to `max_iter` iterations, and return the loss before them.

        `closure` clears the gradients, computes the loss, calls `backward` and returns the loss.
        `search` turns the line search on, whatever `line_search_fn` says.
        """
        if closure is None or tracing.active():
            raise TypeError(
                "LBFGS.step needs a closure, and cannot be compiled, since it branches on the loss. "
                "Compile the closure instead: optimizer.step(schuss.compile(closure))."
            )
        closure = core.enable_grad()(closure)
        loss, function = closure(), _Function(self, closure)
        self._memory.keep_only_for([weight.requires_grad for weight in self.parameters()])
        self.cache.entries[Outcome] = self._iterate(function, function.measured(loss), search)
        return loss

    def _iterate(self, function: "_Function", start: tuple[float, Array], search: bool) -> Outcome:
        group, (value, gradient) = self.param_groups[0], start
        tolerance, done = group["tolerance_change"], 0
        while group["tolerance_grad"] < np.abs(gradient).max() < math.inf:
            if done == group["max_iter"] or (done and function.evaluations >= group["max_eval"]):
                return Outcome(done, value, converged=False)
            step = group["lr"] * (1 if self._memory.last else self.first_step(gradient))
            direction = self._memory.direction(gradient, group["history_size"])
            origin = wolfe.LinePoint(0, value, float(gradient @ direction), gradient)
            if origin.slope > -tolerance:
                break
            done += 1
            probe, finest = function.along(direction), tolerance / np.abs(direction).max()
            if search or group["line_search_fn"]:
                point = wolfe.search(probe, origin, step, group["max_eval"] - function.evaluations, finest)
            else:
                point = probe(step) if done < group["max_iter"] else origin._replace(step=step)
            function.move(point.step)
            self._memory.last = point.step * direction, gradient
            measured = point.gradient is not gradient
            if measured and (point.step <= finest or abs(point.value - value) < tolerance):
                return Outcome(done, point.value, converged=True)
            value, gradient = point.value, point.gradient
        return Outcome(done, value, converged=math.isfinite(value) and bool(np.isfinite(gradient).all()))

    def first_step(self, gradient: Array) -> float:
        """How far to try along the very first gradient, before anything is known of the curvature."""
        return min(1, 1 / float(np.abs(gradient).sum()))

    def reset(self) -> None:
        self._memory = _Memory()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "memory": copy.deepcopy(vars(self._memory))}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        memory = _Memory(**copy.deepcopy(state_dict["memory"]))
        super().load_state_dict(state_dict)
        self._memory = memory


@dataclass
class _Memory(Bookkeeping):
    last: tuple[Array, Array] | None = None  # the last move, and the gradient before it
    pairs: list[tuple[Array, Array, float]] = field(default_factory=list)  # s, y and s·y
    trained: list[bool] = field(default_factory=list)  # which weights these vectors are made of

    def keep_only_for(self, trained: list[bool]) -> None:
        if trained != self.trained:
            self.last, self.pairs, self.trained = None, [], trained

    def direction(self, gradient: Array, size: int) -> Array:
        """`−H⁻¹g` by the two-loop recursion, once the last move has been learned from."""
        if self.last is not None:
            move, change = self.last[0], gradient - self.last[1]
            if (product := float(move @ change)) > 1e-10:  # else H would not stay positive definite
                self.pairs = [*self.pairs, (move, change, product)][-size:]
            self.last = np.zeros_like(move), gradient
        direction, shares = -gradient, []
        for move, change, product in reversed(self.pairs):
            shares.append(move @ direction / product)
            direction -= shares[-1] * change
        if self.pairs:
            _, change, product = self.pairs[-1]
            direction *= product / (change @ change)
        for move, change, product in self.pairs:
            direction += (shares.pop() - change @ direction / product) * move
        return direction


class _Function:
    """The closure as a function of one flat vector, which holds every weight that is not frozen."""

    def __init__(self, optimizer: LBFGS, closure: Callable[[], Tensor]) -> None:
        self.evaluations = 0
        self._optimizer, self._closure = optimizer, closure
        self._weights = [weight for weight in optimizer.parameters() if weight.requires_grad]

    def measured(self, loss: Tensor) -> tuple[float, Array]:
        self.evaluations += 1
        with core.no_grad():
            value = float(loss) + self._optimizer.penalty().item()
            slopes = self._optimizer.all_slopes()
        found = {slope.weight: slope.gradient for slope in slopes}
        gradient = flattened(
            [found[each] if each in found else core.zeros_like(each) for each in self._weights]
        )
        return value if math.isfinite(value) else math.inf, gradient

    def along(self, direction: Array) -> Callable[[float], wolfe.LinePoint]:
        """Choose the line from the present weights on which `move` and the returned probe lie."""
        self._line = flattened(self._weights), direction

        def probe(step: float) -> wolfe.LinePoint:
            self.move(step)
            value, gradient = self.measured(self._closure())
            with np.errstate(all="ignore"):
                return wolfe.LinePoint(step, value, float(gradient @ direction), gradient)

        return probe

    def move(self, step: float) -> None:
        start, direction = self._line
        unflatten_into(self._weights, start + step * direction)
