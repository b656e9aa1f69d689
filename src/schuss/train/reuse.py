"""Keeping a compiled step from one `fit` to the next, for as long as it stands for the same code."""

from schuss import core
from schuss.compiler.source import Source
from schuss.core.cells import TraceError
from schuss.core.guards import Guards
from schuss.core.probes import identity
from schuss.train.method import Method
from schuss.train.steps import Workspace
from schuss.train.task import Task

_SECOND_LOOKS = 20  # it may have been another thread that drew, but then not during every short trace


class Prepared:
    """A workspace for the step, and the conditions under which its programs are right. It holds no data."""

    def __init__(self, task: Task, method: Method) -> None:
        self.workspace = Workspace(task, method)
        self._parts = _parts(task, method)
        self._code = _guards(task)
        self._settings: Guards | None = None

    def seal(self, task: Task, method: Method) -> None:
        """Call this once the step has been traced, which is when the optimiser makes its state."""
        if self._settings is not None:
            return
        if self._code.drew_at_random() and all(_draws_at_random(task) for _ in range(_SECOND_LOOKS)):
            raise TraceError(
                "The model, the loss or the transform draws from NumPy's or Python's random numbers. It runs "
                "once, to be compiled, so every step would get the same draw. Use schuss.rand or randn."
            )
        if (change := self._code.changed(thorough=True)) and computation(task) != computation(task):
            raise TraceError(
                f"The model, the loss or the transform changes `{change}`, and computes something else each "
                "time. It runs once, to be compiled, so that would stand still. Keep the value in a buffer."
            )
        self._repeatable = not (self._code.unrepeatable or change)
        self._settings = Guards({"optimizer": method.optimizer, "average": method.average})

    def holds(self, task: Task, method: Method) -> bool:
        return (
            self._settings is not None
            and self._repeatable
            and list(map(identity, self._parts)) == list(map(identity, _parts(task, method)))
            and not (self._code.changed() or self._settings.changed())
        )


def _guards(task: Task) -> Guards:
    return Guards({"model": task.model, "loss": task.loss, "transform": task.transform})


def _draws_at_random(task: Task) -> bool:
    guards = _guards(task)
    task.graph()
    return guards.drew_at_random()


def computation(task: Task) -> object:
    source = Source(task.graph())
    return source.structure, source.constants.tobytes()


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
