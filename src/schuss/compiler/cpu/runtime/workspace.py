"""The memory in which programs with large arenas take turns, so that many cost no more than the largest."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import ClassVar

from schuss.compiler.cpu.executable import CpuExecutable
from schuss.ir.host_memory import require_memory
from schuss.ir.primitives import Array
from schuss.ir.storage import aligned_zeros

LEAST_SHARED_BYTES = 8 << 20


def new_arena(executable: CpuExecutable) -> Array:
    require_memory(executable.arena_bytes, "This step", "Use a smaller batch or a smaller model.")
    return aligned_zeros(executable.arena_bytes)


class Workspace:
    """It has a block for each thread that runs a program at once, and is freed with the last program."""

    _present: ClassVar[weakref.WeakSet["Workspace"]] = weakref.WeakSet()

    def __init__(self) -> None:
        self._idle: list[tuple[Array, CpuExecutable, object]] = []  # each with its last user and ticket

    @classmethod
    def shared(cls) -> "Workspace":
        cls._present.add(workspace := next(iter(cls._present), None) or cls())
        return workspace

    @contextmanager
    def lent(self, executable: CpuExecutable, ticket: object = None) -> Iterator[tuple[Array, bool]]:
        """An arena, and whether it is as the last run with this ticket has left it."""
        arena, last_ticket = self._idle_arena(executable) or (new_arena(executable), None)
        try:
            yield arena, last_ticket is ticket
        finally:
            self._idle.append((arena, executable, ticket))

    def _idle_arena(self, executable: CpuExecutable) -> tuple[Array, object] | None:
        with suppress(IndexError):
            arena, last, ticket = self._idle.pop()
            if arena.size >= executable.arena_bytes:
                for start, stop in () if last is executable else executable.zeros:
                    arena[start:stop] = 0
                return arena, ticket if last is executable else None
        return None
