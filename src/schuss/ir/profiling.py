"""What the layers below share with `schuss.profile`: where an operation came from, and what kernels took."""

from collections.abc import Callable, Iterable
from typing import NamedTuple


class Origin(NamedTuple):
    layer: str  # a module's path, or the user's line
    kind: str  # the class of the module or optimiser, or the library's function
    phase: str  # forward, backward or update


class Work(NamedTuple):
    """What one run of a kernel does. `bytes` counts each element that it touches once."""

    origins: tuple[Origin, ...]  # its main operation's comes first
    loops: str
    flops: int = 0
    bytes: int = 0


# Gives each kernel's runs and seconds since it was last asked.
Meter = Callable[[], Iterable[tuple[Work, int, float]]]


class Session(NamedTuple):
    locate: Callable[[], Origin]  # of the tensor code that this thread is in
    meters: dict[Meter, None]  # a program that runs adds its own


session: Session | None = None  # while a profile is on. Programs bind anew when that changes.
