"""Keeping a compiled step from one `fit` to the next, for as long as it stands for the same code."""

from schuss import core
from schuss.core import Tensor
from schuss.core.jit.guards.checks import all_alike
from schuss.core.jit.versioned import WatchedDict
from schuss.ir import profiling
from schuss.train.problem import TrainingProblem
from schuss.train.step.epoch_runner import Programs
from schuss.train.update_rule import UpdateRule

PLANNED_STEPS = 4096  # how far ahead a schedule's values are handed to the program


class Workspace:
    """The step's programs, and the tensors through which they talk to Python. It holds no data."""

    def __init__(self, problem: TrainingProblem, rule: UpdateRule) -> None:
        self.gradients: dict[Tensor, Tensor] = WatchedDict()  # if they accumulate: summed over rows
        others = {"optimizer": rule.optimizer, "average": rule.average, "gradients": self.gradients}
        self.programs, self._parts = Programs(problem, rule.precision, **others), _parts(problem, rule)
        self.total = core.zeros((), dtype=core.float64)  # of the loss, over this rank's rows
        if schedule := rule.step_schedule:
            self.plan = core.zeros(PLANNED_STEPS, len(schedule.driven), dtype=core.float64)
            self.place_in_plan = core.zeros((), dtype=core.int64)
        if rule.accumulate > 1:
            self.rows = core.zeros((), dtype=core.float64)

    def is_valid(self, problem: TrainingProblem, rule: UpdateRule) -> bool:
        return all_alike(self._parts, _parts(problem, rule)) and self.programs.are_valid()


def _parts(problem: TrainingProblem, rule: UpdateRule) -> tuple[object, ...]:
    driven = tuple(rule.step_schedule.driven) if rule.step_schedule else ()
    code = problem.model, problem.loss, problem.transform, core.random.current()
    place = problem.device, problem.ranks, rule.precision, profiling.session is None
    return *code, *place, rule.optimizer, rule.clip_norm, rule.average, rule.accumulate > 1, driven


def cached_workspace(problem: TrainingProblem, rule: UpdateRule) -> Workspace:
    """The one that the optimiser has kept, if it is still valid."""
    space: Workspace | None = rule.optimizer.cache.entries.get(Workspace)
    if space is None or not space.is_valid(problem, rule):
        space = rule.optimizer.cache.entries[Workspace] = Workspace(problem, rule)
    return space


def seeded(rule: UpdateRule, seed: int) -> core.Generator:
    """A program draws from one generator, so each new seed goes into the same one."""
    generator: core.Generator = rule.optimizer.cache.entries.setdefault(core.Generator, core.Generator(0))
    return generator.manual_seed(seed)
