"""What a function's code mentions, and whose code it is."""

import dis
import functools
import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType

_GLOBAL_ACCESS = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"}
_HEAP_TYPE = 1 << 9
_FILLER = {"PUSH_NULL", "PRECALL", "EXTENDED_ARG"}
# What these give does not depend on an array's elements, or goes on reading them in place.
_LAYOUT_ATTRIBUTES = {"shape", "dtype", "ndim", "size"}
_PASSIVE_CALLS = {"len", "from_numpy", "tensor", "as_tensor"}


@dataclass
class Mentions:
    names: set[str] = field(default_factory=set)  # of attributes and globals
    globals: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    computed_with: set[str] = field(default_factory=set)  # names whose values NumPy may get to work on

    def update(self, other: "Mentions") -> None:
        self.names |= other.names
        self.globals |= other.globals
        self.imports |= other.imports
        self.computed_with |= other.computed_with


@functools.lru_cache(maxsize=4096)
def mentions(code: CodeType) -> Mentions:
    """Includes the functions, lambdas and comprehensions inside `code`."""
    found = Mentions(set(code.co_names))
    steps = [step for step in dis.get_instructions(code) if step.opname not in _FILLER]
    for place, step in enumerate(steps):
        if step.opname in _GLOBAL_ACCESS:
            found.globals.add(step.argval)
        if step.opname == "IMPORT_NAME":
            found.imports.add(step.argval)
        if step.opname.startswith("LOAD_") and isinstance(step.argval, str) and not _is_passive(steps, place):
            found.computed_with.add(step.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found.update(mentions(constant))
    return found


def _is_passive(steps: list[dis.Instruction], place: int) -> bool:
    """Whether the value loaded at `place` is used as in `x.shape` or `len(self.x)`."""
    after = steps[place + 1]
    if after.opname == "LOAD_ATTR":
        return after.argval in _LAYOUT_ATTRIBUTES
    while steps[place].opname == "LOAD_ATTR":
        place -= 1
    return (after.opname, after.argval) == ("CALL", 1) and steps[place - 1].argval in _PASSIVE_CALLS


def is_ours(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] == "schuss"


def is_builtin(kind: type) -> bool:
    """A class that `exec` made without a module's name claims this module too."""
    return kind.__module__ == "builtins" and not kind.__flags__ & _HEAP_TYPE


def is_users_class(kind: type) -> bool:
    return not is_builtin(kind) if kind.__module__ == "builtins" else is_users(kind.__module__)


@functools.lru_cache(maxsize=4096)
def is_users(module: str | None) -> bool:
    """Whether a module is the user's: not installed, or installed and written with schuss."""
    if is_ours(module) or (module or "").partition(".")[0] in sys.stdlib_module_names:
        return False
    members = getattr(sys.modules.get(module or ""), "__dict__", {})
    file = Path(members.get("__file__") or "")
    if not any(file.is_relative_to(sysconfig.get_path(kind)) for kind in ("purelib", "platlib")):
        return True
    modules = [member.__name__ for member in members.values() if isinstance(member, type(sys))]
    definitions = [getattr(member, "__module__", None) for member in members.values() if callable(member)]
    return any(map(is_ours, modules + definitions))
