"""Keeping a compiled step from one `fit` to the next, for as long as it stands for the same code."""

from schuss import core
from schuss.core.jit.guards.checks import all_alike
from schuss.train.problem import Task
from schuss.train.step.train_step import Workspace
from schuss.train.update_rule import Method


class Prepared:
    """A workspace for the step, and the parts of a run that it was made for. It holds no data."""

    def __init__(self, task: Task, method: Method) -> None:
        self.workspace = Workspace(task, method)
        self._parts = _parts(task, method)

    def holds(self, task: Task, method: Method) -> bool:
        return all_alike(self._parts, _parts(task, method)) and self.workspace.programs.hold()


def _parts(task: Task, method: Method) -> tuple[object, ...]:
    driven = tuple(method.step_schedule.driven) if method.step_schedule else ()
    code = task.model, task.loss, task.transform, core.random.current()
    place = task.device, task.team.ranks, method.precision
    return *code, *place, method.optimizer, method.clip_norm, method.average, method.accumulate > 1, driven


def prepared(task: Task, method: Method) -> Prepared:
    """The one that the optimiser has kept, if it still holds."""
    kept = method.optimizer.cache.entries
    if Prepared not in kept or not kept[Prepared].holds(task, method):
        kept[Prepared] = Prepared(task, method)
    result: Prepared = kept[Prepared]
    return result


def seeded(method: Method, seed: int) -> core.Generator:
    """A program draws from one generator, so each new seed goes into the same one."""
    generator: core.Generator = method.optimizer.cache.entries.setdefault(core.Generator, core.Generator(0))
    return generator.manual_seed(seed)
