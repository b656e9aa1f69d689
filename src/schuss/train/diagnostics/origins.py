"""Tells from the call stack which layer, or which line of the user's, is being traced."""

import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from schuss.core.autograd import engine
from schuss.ir.profiling import Origin
from schuss.nn import functional
from schuss.nn.calling import ByKeyword
from schuss.optim import Optimizer

_LIBRARIES = "schuss", "torch", "contextlib", "functools"
_ENTRIES = "__call__", "_call_impl", "_step"  # the libraries' methods through which layers and optimisers run


class Locator:
    """It keeps the models that it has met, since their layers are known by their ids."""

    def __init__(self) -> None:
        self._paths: dict[int, tuple[Any, dict[int, str]]] = {}
        self._prefixes: dict[int, str] = {}  # that tell the layers of several models apart

    def __call__(self) -> Origin:
        modules: list[Any] = []  # innermost first
        line, kind, phase = "", "", "forward"
        for frame in _frames():
            code, home = frame.f_code, frame.f_globals.get("__name__") or ""
            is_users = home.partition(".")[0] not in _LIBRARIES
            if is_users:
                line = line or f"{Path(code.co_filename).name}:{frame.f_lineno}"
            elif not line and home.startswith("schuss.nn.") and code.co_name in vars(functional):
                kind = code.co_name
            if code is engine.propagate.__code__ or code is engine.backward.__code__:
                phase, origin = "backward", getattr(frame.f_locals.get("node"), "origin", None)
                if origin is not None and not modules:
                    return Origin(origin.layer, origin.kind, phase)
            elif code.co_varnames[:1] == ("self",) and (is_users or code.co_name in _ENTRIES):
                owner = frame.f_locals.get("self")
                if isinstance(owner, Optimizer) and not modules and phase == "forward":
                    return Origin("optimizer", type(owner).__name__, "update")
                if hasattr(type(owner), "named_modules") and type(owner) is not ByKeyword:
                    modules.append(owner)
        if not modules:
            return Origin(line, kind, phase)
        return Origin(self._path(modules[::-1]) or line, modules[0]._get_name(), phase)

    def _path(self, modules: list[Any]) -> str:
        """Of the last. One that is no member of those before it, such as PyTorch's own, starts a new tree."""
        path, prefix, paths = "", "", dict[int, str]()
        for module in modules:
            if id(module) not in paths:
                prefix, paths = path, self._members(module)
            path = ".".join(filter(None, (prefix, paths[id(module)])))
        if not path:
            return ""
        number = len(self._prefixes)
        return self._prefixes.setdefault(id(modules[0]), f"model{number + 1}." * bool(number)) + path

    def _members(self, root: Any) -> dict[int, str]:
        if id(root) not in self._paths:
            self._paths[id(root)] = root, {id(module): path for path, module in root.named_modules()}
        return self._paths[id(root)][1]


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
