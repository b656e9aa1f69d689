"""Keeps a Ctrl-C that lands in a finaliser, where Python would print it and carry on.

Programs, LLVM's objects, threads and temporary files all have finalisers, which run at any time.
"""

import _thread
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any


def keep_interrupts() -> None:
    """From now on, such a Ctrl-C is sent again. Other errors go to the hook that was there."""
    if not isinstance(sys.unraisablehook, _Hook):
        sys.unraisablehook = _Hook(sys.unraisablehook)


class _Hook:
    def __init__(self, earlier: Callable[[Any], object]) -> None:
        self._earlier = earlier

    def __call__(self, unraisable: Any) -> None:
        if issubclass(unraisable.exc_type, KeyboardInterrupt) and not sys.is_finalizing():
            _thread.start_new_thread(_interrupt_after, (sys._getframe(),))
        else:
            self._earlier(unraisable)


def _interrupt_after(hook: FrameType) -> None:
    """One that landed in the hook would be lost for good."""
    while hook in sys._current_frames().values():
        time.sleep(0.001)
    _thread.interrupt_main()
