"""Keeps a Ctrl-C that lands in a finaliser, where Python would print it and carry on.

Programs, LLVM's objects, threads and temporary files all have finalisers, which run at any time.
"""

import _thread
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any


class _Hook:
    def __init__(self, earlier: Callable[[Any], object]) -> None:
        self._earlier = earlier

    def __call__(self, unraisable: Any) -> None:
        if issubclass(unraisable.exc_type, KeyboardInterrupt):
            with suppress(RuntimeError):  # no thread starts once Python is shutting down
                # From another thread, or it would land in this hook.
                _thread.start_new_thread(_thread.interrupt_main, ())
                return
        self._earlier(unraisable)


def keep_interrupts() -> None:
    """From now on, such a Ctrl-C is sent again. Other errors go to the hook that was there."""
    if not isinstance(sys.unraisablehook, _Hook):
        sys.unraisablehook = _Hook(sys.unraisablehook)
