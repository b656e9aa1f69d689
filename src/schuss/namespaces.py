"""What a public module does when asked for a name that it has not loaded."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import PathFinder
from typing import Any


def fallback(module: str) -> Callable[[str], Any]:
    """A `__getattr__` that loads a sub-module or PyTorch's boilerplate, or else says what to use instead."""

    def look_up(name: str) -> Any:
        if name.startswith("__") or not name.isidentifier():
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        members = vars(sys.modules[module])
        if PathFinder.find_spec(f"{module}.{name}", members.get("__path__", [])):
            return import_module(f"{module}.{name}")
        return members.setdefault(name, import_module("schuss.compat.paths").look_up(module, name))

    return look_up
