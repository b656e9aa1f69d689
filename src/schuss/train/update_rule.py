"""How gradients become new weights: the optimiser, and what goes around it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from schuss.core import Tensor
from schuss.core.base import raw_array
from schuss.ir.arrays import to_host
from schuss.nn.utils import clip_grad_norm_
from schuss.optim import LBFGS, SGD, HeavyBall, Momentum, Optimizer, WeightAverage
from schuss.optim.group import ParamGroup
from schuss.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from schuss.train.problem import TrainingProblem


@dataclass(frozen=True)
class UpdateRule:
    optimizer: Optimizer
    clip_norm: float | None = None
    average: WeightAverage | None = None
    schedule: LRScheduler | ReduceLROnPlateau | None = None
    accumulate: int = 1  # batches for each update
    precision: str = "float32"

    def steps(self, problem: TrainingProblem) -> int:
        """The updates in an epoch."""
        return -(-problem.batches() // self.accumulate)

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

    def reset(self) -> None:
        """Clear the optimiser's moments and the average, as after a rollback."""
        self.optimizer.reset()
        if self.average is not None:
            self.average.reset()

    def move(self, device: str) -> None:
        """The optimiser's weights, and all that it keeps for each."""
        averages = self.average.averages if self.average else ()
        for tensor in (*self.optimizer.parameters(), *self.moments(), *averages):
            tensor.convert_(device)

    def moments(self) -> list[Tensor]:
        return [tensor for state in self.optimizer.state.values() for tensor in state.values()]

    def memory(self) -> list[Tensor]:
        """The moments, the step counts and the average."""
        averages = [] if self.average is None else [*self.average.averages, self.average.mass]
        return [*self.moments(), *(group.steps for group in self.optimizer.param_groups), *averages]

    @property
    def untrained(self) -> bool:
        # On the host, since CuPy takes seconds to compile its first reduction.
        return not any(to_host(raw_array(tensor)).any() for tensor in self.moments())

    def schedule_rewinder(self) -> Callable[[], None]:
        """A function that takes the schedule back to where it is now."""
        if self.schedule is None:
            return lambda: None
        return partial(self.schedule.load_state_dict, self.schedule.state_dict())

    # Rates

    @property
    def auto(self) -> bool:
        return any(group.auto for group in self.optimizer.param_groups)

    @property
    def retries_steps(self) -> bool:
        """Whether steps may be taken back, or the loss computed many times for one."""
        return self.auto or isinstance(self.optimizer, LBFGS)

    @property
    def follows_gradient(self) -> bool:
        return isinstance(self.optimizer, SGD | HeavyBall | Momentum)

    def backtracks(self, problem: TrainingProblem) -> bool:
        """Whether an automatic rate comes from checking each step, rather than from trial runs."""
        all_auto = all(group.auto for group in self.optimizer.param_groups)
        return self.follows_gradient and all_auto and self.schedule is None and self.steps(problem) == 1

    def rates(self) -> list[float]:
        """Each group's rate, before any schedule."""
        bases, groups = {}, self.optimizer.param_groups
        if isinstance(self.schedule, LRScheduler):
            bases = dict(zip(self.schedule.groups, self.schedule.base_lrs, strict=True))
        return [bases[group] if group in bases else group.numbers["lr"].item() for group in groups]

    def rescale(self, factors: Sequence[float]) -> None:
        by_group = dict(zip(self.optimizer.param_groups, factors, strict=True))
        if isinstance(self.schedule, LRScheduler):  # which knows no group that a callback has added
            self.schedule.rescale([by_group.pop(group, 1) for group in self.schedule.groups])
        for group, factor in by_group.items():
            group.set_number("lr", group.numbers["lr"].item() * factor)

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


def _mark(groups: Sequence[ParamGroup], awaiting: bool) -> None:
    for group in groups:
        group.awaits_rate = awaiting
