"""Keeping a compiled step from one `fit` to the next, for as long as it stands for the same code."""

from schuss import core
from schuss.core.jit.guards.checks import all_alike
from schuss.train.problem import TrainingProblem
from schuss.train.step.train_step import Workspace
from schuss.train.update_rule import UpdateRule


class CachedStep:
    """A workspace for the step, and the parts of a run that it was made for. It holds no data."""

    def __init__(self, problem: TrainingProblem, rule: UpdateRule) -> None:
        self.workspace = Workspace(problem, rule)
        self._parts = _parts(problem, rule)

    def is_valid(self, problem: TrainingProblem, rule: UpdateRule) -> bool:
        return all_alike(self._parts, _parts(problem, rule)) and self.workspace.programs.are_valid()


def _parts(problem: TrainingProblem, rule: UpdateRule) -> tuple[object, ...]:
    driven = tuple(rule.step_schedule.driven) if rule.step_schedule else ()
    code = problem.model, problem.loss, problem.transform, core.random.current()
    place = problem.device, problem.world.ranks, rule.precision
    return *code, *place, rule.optimizer, rule.clip_norm, rule.average, rule.accumulate > 1, driven


def cached_step(problem: TrainingProblem, rule: UpdateRule) -> CachedStep:
    """The one that the optimiser has kept, if it still holds."""
    kept = rule.optimizer.cache.entries
    if CachedStep not in kept or not kept[CachedStep].is_valid(problem, rule):
        kept[CachedStep] = CachedStep(problem, rule)
    result: CachedStep = kept[CachedStep]
    return result


def seeded(rule: UpdateRule, seed: int) -> core.Generator:
    """A program draws from one generator, so each new seed goes into the same one."""
    generator: core.Generator = rule.optimizer.cache.entries.setdefault(core.Generator, core.Generator(0))
    return generator.manual_seed(seed)
