"""The conditions under which a trace still stands for the code that was traced.

They are learned from the trace itself. `shadow` follows its bytecode, `reads` and `contents` say what each
instruction can see, `ledger` puts a guard on each such thing, and `checks` makes one function of the guards.
What no guard can cover makes the trace *opaque*. `backstop` is for what nothing has seen.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from schuss.core.jit.guards import checks
from schuss.core.jit.guards.variables import Variable, assign
from schuss.core.jit.versioned import observing

if TYPE_CHECKING:
    from schuss.core.jit.guards.ledger import Ledger

R = TypeVar("R")

_PATIENCE, _SECOND_CHANCE = 10, 16


class Guards:
    """On the Python state that one run of some code read or wrote, as it was before that run."""

    def __init__(self, ledger: "Ledger", roots: Mapping[str, Any]) -> None:
        self._roots = roots  # kept alive, since some are known by their ids
        self._guards, self._outputs = ledger.guards, ledger.outputs
        self.opaque, self.varies, self.asks_types = ledger.opaque, ledger.varies, ledger.asks_types
        self.ran_foreign_code, self.compared_bytes = (
            bool(ledger.ran) or ledger.ran_unobserved,
            ledger.compared_bytes,
        )
        self.changed = checks.compiled(self._guards.values())
        overwritten = ledger.overwritten() if ledger.ran and self.changed() else {}
        self.initialises = any(map(ledger.is_input, overwritten))  # whether the next run may differ
        self.written = [variable for variable, _ in overwritten.values()]
        self._undoing = [] if ledger.opaque else list(overwritten.values())  # or the two would part ways

    def undo(self) -> None:
        """Take back what the run did to Python state, as what it did to tensors will not happen, or stay."""
        assign(self._undoing)

    def ignore_outputs(self) -> None:
        """What the code has written without reading it cannot affect it."""
        if self._outputs:
            inputs = (guard for key, guard in self._guards.items() if key not in self._outputs)
            self.changed = checks.compiled(inputs)

    def outputs(self) -> list[tuple[Variable, Any]]:
        """Those variables, with their present values."""
        return [(variable, variable.get()) for variable in self._outputs.values()]

    def cover(self, owner: object) -> bool:
        """Whether the code reads an attribute of this object."""
        namespace = vars(owner)
        return any(guard.operands[0] is namespace for guard in self._guards.values())


def observed(run: Callable[[], R], roots: Mapping[str, Any]) -> tuple[R, Guards]:
    """Call `run`, which is schuss's own code and works on `roots`. Their keys name them in messages.

    If it fails, its writes to tensors are lost, so those to Python state are taken back too.
    """
    from schuss.core.jit.guards import ledger, reads, shadow  # here, to keep `import schuss` quick

    token = observing.set(found := ledger.Ledger())
    try:
        with shadow.Observer(reads.Reads(found), roots):
            result = run()
    except BaseException:
        Guards(found, roots).undo()
        raise
    finally:
        observing.reset(token)
    return result, Guards(found, roots)


def claim_outputs(accepts: Callable[[Any, Any], bool]) -> list[Variable]:
    """Within `observed`: the variables that were written and not read before, if `accepts(old, new)`.

    They lose their guards, so it is for the caller to write them again.
    """
    ledger: Ledger = observing.get()
    return ledger.claim_outputs(accepts)


@contextmanager
def unobserved(
    holder: Any = None, summary: Callable[[Any], object] | None = None, name: str = ""
) -> Iterator[None]:
    """Within `observed`: the block is not followed, and `summary(holder)` stands for all that it reads."""
    if (ledger := observing.get(None)) is None:
        yield
        return
    if summary is not None:
        ledger.meet(holder, f"the settings of {name}")
        ledger.guard_summary(holder, summary)
        ledger.ran_unobserved = True
    follower = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(follower)


def unobserved_unless_extended(*kinds: type) -> AbstractContextManager[None]:
    """For a block that calls only methods of these classes. Following a block halves its speed."""
    ledger = observing.get(None)
    return nullcontext() if ledger is None or ledger.extends(kinds) else unobserved()


def varies(cause: str) -> None:
    """Within `observed`: unobserved code does something that comes out differently at each run."""
    if (ledger := observing.get(None)) is not None:
        ledger.give_up(cause, varies=True)


def worth_observing(failures: int) -> bool:
    """After many traces in a row that could not be kept, only a few look whether the code has settled."""
    return failures <= _PATIENCE or not failures % _SECOND_CHANCE
