"""How gradients become new weights: the optimiser, and what goes around it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace

from schuss.nn.utils import clip_grad_norm_
from schuss.optim import SGD, HeavyBall, Momentum, Optimizer, WeightAverage
from schuss.optim.group import ParamGroup
from schuss.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LRScheduler, OneCycleLR, ReduceLROnPlateau
from schuss.train.task import Task

Schedule = LRScheduler | ReduceLROnPlateau | Callable[[int], float] | str


@dataclass(frozen=True)
class Method:
    optimizer: Optimizer
    clip_norm: float | None = None
    average: WeightAverage | None = None
    schedule: LRScheduler | ReduceLROnPlateau | None = None

    def update(self) -> None:
        if self.clip_norm is not None:
            clip_grad_norm_(self.optimizer.parameters(), self.clip_norm)
        _mark(awaiting := self.awaiting, False)  # or the optimiser would refuse to step in a trial
        try:
            self.optimizer.step()
        finally:
            _mark(awaiting, True)
        if self.average is not None:
            self.average.update()

    def forget(self) -> None:
        """Drop what was gathered along a path that has been abandoned."""
        self.optimizer.reset()
        if self.average is not None:
            self.average.reset()

    def undoing(self) -> Callable[[], None]:
        """A function that takes the schedule back to here, and the optimiser too if it has yet to step.

        Otherwise it keeps its moments, since a copy of them would be a cost to every run.
        """
        tensors = (tensor for state in self.optimizer.state.values() for tensor in state.values())
        untrained = not any(tensor.storage.array.any() for tensor in tensors)
        place = self.schedule.state_dict() if self.schedule else {}

        def undo() -> None:
            if self.schedule:
                self.schedule.load_state_dict(place)
            if untrained:
                self.forget()

        return undo

    def averaged(self) -> AbstractContextManager[None]:
        return nullcontext() if self.average is None else self.average.applied()

    # Rates

    @property
    def auto(self) -> bool:
        return any(group.auto for group in self.optimizer.param_groups)

    def checks_steps(self, task: Task) -> bool:
        """Whether an automatic rate comes from checking each step, rather than from trial runs."""
        descends = isinstance(self.optimizer, SGD | HeavyBall | Momentum)
        all_auto = all(group.auto for group in self.optimizer.param_groups)
        return descends and all_auto and self.schedule is None and task.batching().total == 1

    def rates(self) -> list[float]:
        """Each group's rate, before any schedule."""
        if isinstance(self.schedule, LRScheduler):
            return self.schedule.base_lrs
        return [group.numbers["lr"].item() for group in self.optimizer.param_groups]

    def rescale(self, factors: Sequence[float]) -> None:
        if isinstance(self.schedule, LRScheduler):
            self.schedule.rescale(factors)
            return
        for group, rate, factor in zip(self.optimizer.param_groups, self.rates(), factors, strict=True):
            group.set_number("lr", rate * factor)

    @property
    def awaiting(self) -> list[ParamGroup]:
        """The groups whose automatic rate has yet to be chosen. Until then it stands at 1."""
        return [group for group in self.optimizer.param_groups if group.awaits_rate]

    def choose(self, rate: float) -> None:
        self.rescale([rate if group.awaits_rate else 1 for group in self.optimizer.param_groups])
        _mark(self.awaiting, False)

    def rescale_auto(self, factor: float) -> None:
        self.rescale([factor if group.auto else 1 for group in self.optimizer.param_groups])

    @property
    def step_schedule(self) -> LRScheduler | None:
        schedule = self.schedule
        return schedule if isinstance(schedule, LRScheduler) and schedule.interval == "step" else None

    def end_epoch(self, score: float) -> None:
        if isinstance(self.schedule, ReduceLROnPlateau):
            self.schedule.step(score)
        elif self.schedule is not None and self.schedule.interval == "epoch":
            self.schedule.step()

    @contextmanager
    def scheduled(self, schedule: Schedule | None, steps: int) -> Iterator["Method"]:
        """A schedule object carries on from one `fit` to the next. A name or a function spans this one."""
        if schedule is None or isinstance(schedule, LRScheduler | ReduceLROnPlateau):
            if schedule is not None and schedule.groups != self.optimizer.param_groups:
                raise ValueError("The schedule was made for another optimiser, or before a group was added.")
            yield replace(self, schedule=schedule)
            return
        groups = self.optimizer.param_groups
        momenta = [
            (group, name, group.numbers[name].item()) for group in groups if (name := group.momentum_name)
        ]
        made = self._spanning(schedule, steps)
        try:
            yield replace(self, schedule=made)
        finally:
            for group, rate in zip(groups, made.base_lrs, strict=False):
                group.set_number("lr", rate)
            for group, name, momentum in momenta if isinstance(made, OneCycleLR) else []:
                group.set_number(name, momentum)

    def _spanning(self, schedule: Callable[[int], float] | str, steps: int) -> LRScheduler:
        if callable(schedule):
            return LambdaLR(self.optimizer, schedule, interval="step")
        if schedule == "cosine":
            return CosineAnnealingLR(self.optimizer, steps, interval="step")
        if schedule == "one_cycle":
            groups = self.optimizer.param_groups
            has_momentum = all(group.momentum_name and group.numbers[group.momentum_name] for group in groups)
            return OneCycleLR(self.optimizer, self.rates(), steps, cycle_momentum=has_momentum)
        raise ValueError(
            "schedule is one of optim.lr_scheduler, a function from the step to a factor on the rate, "
            f"'cosine' or 'one_cycle', not {schedule!r}."
        )


def _mark(groups: Sequence[ParamGroup], awaiting: bool) -> None:
    for group in groups:
        group.awaits_rate = awaiting
