"""The schedule of one `fit`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from schuss.ir.primitives import Array
from schuss.optim import Optimizer
from schuss.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LRScheduler, OneCycleLR, ReduceLROnPlateau
from schuss.train.problem import TrainingProblem
from schuss.train.update_rule import UpdateRule

Schedule = LRScheduler | ReduceLROnPlateau | Callable[[int], float] | str

_WARM_UP = 0.1  # of the run


class WarmUpLinearDecay(LRScheduler):
    """Automatic rates warm up, and then fall in a straight line to zero. Others stay as they are."""

    def __init__(self, optimizer: Optimizer, steps: int) -> None:
        self._steps = steps
        super().__init__(optimizer, interval="step")

    def rates(self, counts: Array, bases: Array) -> Array:
        factors = np.interp((counts + 0.5) / self._steps, [0, _WARM_UP, 1], [0, 1, 0])
        return np.where([group.auto for group in self.groups], factors * bases, bases)


@contextmanager
def scheduled(
    rule: UpdateRule, schedule: Schedule | None, problem: TrainingProblem, epochs: int
) -> Iterator[UpdateRule]:
    """A schedule object carries on from one `fit` to the next. Any other spans this one and is undone."""
    groups = rule.optimizer.param_groups
    if isinstance(schedule, LRScheduler | ReduceLROnPlateau):
        if schedule.groups != groups:
            raise ValueError("The schedule was made for another optimiser, or before a group was added.")
        yield replace(rule, schedule=schedule)
    elif schedule is None and (not rule.auto or rule.backtracks(problem)):
        yield rule
    else:
        momenta = {group: group.numbers[name].item() for group in groups if (name := group.momentum_name)}
        cycles = len(momenta) == len(groups) and all(momenta.values())
        made = _for_whole_run(rule, schedule, max(1, epochs * rule.steps(problem)), cycles)
        try:
            yield replace(rule, schedule=made)
        finally:
            bases = dict(zip(made.groups, made.base_lrs, strict=True))
            for group, name in made.driven:
                group.set_number(name, (bases if name == "lr" else momenta)[group])


def _for_whole_run(rule: UpdateRule, schedule: object, steps: int, cycle_momentum: bool) -> LRScheduler:
    if schedule is None:
        return WarmUpLinearDecay.temporary(rule.optimizer, steps)
    if callable(schedule):
        return LambdaLR.temporary(rule.optimizer, schedule, interval="step")
    if schedule == "cosine":
        return CosineAnnealingLR.temporary(rule.optimizer, steps, interval="step")
    if schedule == "one_cycle":
        return OneCycleLR.temporary(rule.optimizer, rule.rates(), steps, cycle_momentum=cycle_momentum)
    raise ValueError(
        "schedule is one of optim.lr_scheduler, a function from the step to a factor on the rate, "
        f"'cosine' or 'one_cycle', not {schedule!r}."
    )
