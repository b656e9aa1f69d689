"""The processes that train one model together, and how they agree between steps."""

import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from schuss.compiler.cpu.runtime import settings
from schuss.core import Tensor
from schuss.core.distributed.collectives import Ranks
from schuss.ir.arrays import assign, on_cuda, to_host
from schuss.ir.storage import Storage

T = TypeVar("T")

_GRACE_SECONDS = 2  # how long a rank that has failed waits for the others to fail too

SAME_OR_SHARDED = "Load and shuffle alike on all ranks, or pass sharded=True if each brings its own rows."


class ProcessGroup:
    """One process, or the ranks of a communicator. Every rank must make the same calls."""

    def __init__(self, comm: Any = None, parent: Any = None, sharded: bool = False) -> None:
        """`parent` is the user's communicator, and `comm` a duplicate that only this group talks on."""
        self._comm, self._parent = comm, parent
        self.ranks: Ranks | None = None  # for sums within a step, once `connect` has said where
        self.sharded = sharded  # whether each rank has rows of its own
        self.rank: int = 0 if comm is None else comm.rank
        self.size: int = 1 if comm is None else comm.size

    @property
    def is_root(self) -> bool:
        return self.rank == 0

    def connect(self, device: str) -> None:
        if self._comm is not None:
            self.require_same({"device": device})
            self.ranks = Ranks.of(self._parent, device)

    def allgather(self, value: T) -> list[T]:
        """Each rank's value."""
        return [value] if self._comm is None else self._comm.allgather(value)

    def by_shard(self, value: T) -> list[T]:
        """For a value that describes this rank's data, one for each distinct part of the data."""
        return self.allgather(value) if self.sharded else [value]

    def sum(self, value: float) -> float:
        """Added in the order of the ranks, so that all get the same bits."""
        return value if self._comm is None else sum(self.allgather(value))

    def any(self, value: bool) -> bool:
        return value if self._comm is None else any(self.allgather(value))

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        return self.run_on_root(lambda: value)

    def run_on_root(self, action: Callable[[], T]) -> T:
        """Rank 0 alone acts. All get its result, or its error."""
        if self._comm is None:
            return action()
        result: Any = None
        error = None
        if self.is_root:
            try:
                result = action()
            except Exception as caught:
                error = caught
        result, copy_of_error = self.allgather((result, error))[0]
        if copy_of_error is not None:
            raise error or copy_of_error
        return result  # type: ignore[no-any-return]

    def broadcast_tensors(self, tensors: Iterable[Tensor | Storage]) -> None:
        """Overwrite each with rank 0's."""
        if self._comm is None:
            return
        storages = dict.fromkeys(each.storage if isinstance(each, Tensor) else each for each in tensors)
        for array in (each.array for each in storages if on_cuda(each.array) or each.array.flags.writeable):
            dense = np.asarray(to_host(array), order="C")
            self._comm.Bcast(dense)
            if not self.is_root and dense is not array:
                assign(array, dense)

    def require_same(self, facts: Mapping[str, str], advice: str = "Give every rank the same.") -> None:
        first, *others = self.allgather(facts)
        for rank, theirs in enumerate(others, 1):
            for name in {**first, **theirs}:
                if (ours := first.get(name, "")) != theirs.get(name, ""):
                    one, other = first_difference(ours, theirs.get(name, ""))
                    raise ValueError(
                        f"The ranks differ in their {name}: rank 0 has {one}, and rank {rank} has {other}. "
                        + advice
                    )


SINGLE_PROCESS = ProcessGroup()


def first_difference(one: str, other: str) -> tuple[str, str]:
    """The first line in which two descriptions differ, from each."""
    lines = zip([*one.splitlines(), "nothing"], [*other.splitlines(), "nothing"], strict=False)
    return next(((a.strip(), b.strip()) for a, b in lines if a != b), (one, other))


@contextmanager
def joined(comm: Any, sharded: bool) -> Iterator[ProcessGroup]:
    """An error that every rank meets is raised on each. Any other ends the job, since the rest would wait."""
    if comm is None:
        if sharded:
            raise ValueError("sharded=True says that each rank has rows of its own, so it needs comm.")
        yield SINGLE_PROCESS
        return
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not isinstance(comm, mpi.Intracomm) or not comm:
        raise TypeError(f"comm must be an mpi4py communicator, such as MPI.COMM_WORLD, not {comm!r}.")
    if comm.size == 1:
        yield SINGLE_PROCESS
        return
    talk, failures = comm.Dup(), comm.Dup()
    try:
        world = ProcessGroup(talk, comm, sharded)
        with settings.sharing_cores(_neighbours(world, mpi.Get_processor_name())):
            yield world
    except BaseException:
        _abort_unless_all_fail(failures)
        raise
    finally:
        talk.Free()
        failures.Free()


def _neighbours(world: ProcessGroup, host: str) -> int:
    """How many ranks may run on this one's cores. A launcher may have given each its own."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    return sum(name == host and bool(theirs & cores) for name, theirs in world.allgather((host, cores)))


def _abort_unless_all_fail(comm: Any) -> None:
    report, all_failed = traceback.format_exc(), False
    try:
        arrivals, deadline = comm.Ibarrier(), time.monotonic() + _GRACE_SECONDS
        while not (all_failed := arrivals.Test()) and time.monotonic() < deadline:
            time.sleep(0.001)
    finally:
        if not all_failed:
            _abort(comm, report)


def _abort(comm: Any, report: str) -> None:
    try:
        print(f"Rank {comm.rank} failed, which ends the job.\n{report}", end="", file=sys.stderr, flush=True)
        sys.stdout.flush()
    finally:
        comm.Abort(1)
