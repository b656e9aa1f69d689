"""Every lock of schuss is made here, so that a forked child never waits for a thread that stayed behind.

A fork does not wait for an ordinary lock, whose holder may be running the user's code: the child finds it
free. It does wait for `compiling` and for our imports: a child could not recover from half of either.
"""

import concurrent.futures.thread  # noqa: F401, so that a fork waits for us before it takes this module's locks
import functools
import os
import sys
import threading
import time
import traceback
import weakref
from itertools import dropwhile
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

T = TypeVar("T")

_locks: set[weakref.ref[Any]] = set()


def lock() -> threading.Lock:
    return _freed_in_children(threading.Lock())


def reentrant_lock() -> "threading.RLock":
    return _freed_in_children(threading.RLock())


class cached_property(functools.cached_property[T]):
    """Without the lock that all instances share in Python 3.11, which also costs more than most values do."""

    if not TYPE_CHECKING:

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            value = instance.__dict__[self.attrname] = self.func(instance)
            return value


def _freed_in_children(new: T) -> T:
    _locks.add(weakref.ref(new, _locks.discard))
    return new


def _imports_for_us(innermost: FrameType) -> bool:
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(innermost))
    callers = dropwhile(lambda name: name != "importlib._bootstrap", modules)
    return any(name.partition(".")[0] == "schuss" for name in callers)


def _wait_for_other_threads() -> None:
    compiling.acquire()
    own = threading.get_ident()
    while any(_imports_for_us(frame) for thread, frame in sys._current_frames().items() if thread != own):
        compiling.release()
        time.sleep(0.001)
        compiling.acquire()


def _free_all() -> None:
    for each in filter(None, [reference() for reference in _locks.copy()]):
        if each.acquire(blocking=False):  # free, or the forking thread's own
            each.release()
        else:
            each._at_fork_reinit()


compiling = reentrant_lock()  # held while a program is compiled or loaded

if sys.platform != "win32":
    os.register_at_fork(after_in_child=_free_all)
    os.register_at_fork(
        before=_wait_for_other_threads, after_in_parent=compiling.release, after_in_child=compiling.release
    )
