"""What a run of PyTorch's code may depend on besides its tensors, as a value that can be compared.

Following a large library's bytecode, as guards do for schuss's own modules, would take longer than compiling.
So this reads the modules' attributes and configurations, and what the user's functions name.
"""

import pickle
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from schuss.core.jit.guards.checks import PLAIN, fingerprint
from schuss.pytorch.proxies import Proxy

_MOST_DEPTH = 4  # below a module or a function
_MOST_ITEMS = 4096  # of a container, beyond which only its length counts
_HOLDERS = (dict, OrderedDict, set)  # of which a module has a dozen empty ones, for its hooks
_LIBRARIES = ("torch", "transformers", "numpy", "schuss", "logging", "builtins")  # whose globals stand still
_GLOBAL_HOOKS = (
    torch.nn.modules.module._global_forward_pre_hooks,
    torch.nn.modules.module._global_forward_hooks,
)


def settings_of(root: object) -> list[Any]:
    found: list[Any] = []
    seen: dict[int, Any] = {}
    _read(root, _MOST_DEPTH, found, seen)
    _read(_GLOBAL_HOOKS, _MOST_DEPTH, found, seen)
    for module in root.modules() if isinstance(root, torch.nn.Module) else ():
        seen.pop(id(module), None)  # its mirror sets its mode
    return found + [each.training for each in seen.values() if isinstance(each, torch.nn.Module)]


def _read(value: Any, depth: int, found: list[Any], seen: dict[int, Any]) -> None:
    kind = type(value)
    if issubclass(kind, PLAIN):
        found.append((kind, value))
    elif kind is np.ndarray:
        found.append(fingerprint(value))
    elif kind in (np.random.Generator, np.random.RandomState):
        found.append(pickle.dumps(value))
    elif kind is Proxy:  # a result that a module has kept
        found.append(Proxy)
    elif kind is torch.Tensor and value.layout == torch.strided:  # one that is not shared is copied
        is_shared = value.is_contiguous() and value.is_cpu
        found.append(
            (id(value), value.data_ptr(), value.shape, is_shared or value.is_inference() or value._version)
        )
    else:
        if kind not in (tuple, list, dict, MethodType):
            found.append(id(value))
        if id(value) not in seen and (depth or isinstance(value, torch.nn.Module)):
            seen[id(value)] = value
            for part in _parts(value):
                _read(part, _MOST_DEPTH if isinstance(part, torch.nn.Module) else depth - 1, found, seen)


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple | set | deque):
        yield len(value)
        if len(value) <= _MOST_ITEMS:
            yield from (*value, *value.values()) if isinstance(value, dict) else value
    elif isinstance(value, torch.nn.Module):
        yield from (
            part
            for name, part in vars(value).items()
            if name != "training" and (type(part) not in _HOLDERS or part)
        )
        yield from _parts(type(value))
    elif isinstance(value, type):
        yield from (each for kind in value.__mro__ if not _is_library(kind) for each in vars(kind).values())
    elif isinstance(value, property | staticmethod | classmethod):
        yield from _parts(value.fget if isinstance(value, property) else value.__func__)
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, FunctionType):
        yield from () if _is_library(value) else named_by(value)
    elif not isinstance(value, torch.Tensor | ModuleType) and (
        _is_configuration(value) or not _is_library(type(value))
    ):
        yield from getattr(value, "__dict__", {}).values()
        yield from _parts(type(value))


def named_by(function: FunctionType) -> Iterator[Any]:
    """Its code, its defaults, and the variables that it names: enclosing, global, or another module's."""
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    names = dict.fromkeys(_names(function.__code__))
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is still empty
            values.append(cell.cell_contents)
    yield from values
    for value in values:
        if isinstance(value, ModuleType) and value.__name__.partition(".")[0] not in _LIBRARIES:
            yield from (vars(value)[name] for name in names if name in vars(value))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()


def _is_library(definition: Any) -> bool:
    return (definition.__module__ or "").partition(".")[0] in _LIBRARIES


def _is_configuration(value: object) -> bool:
    return type(value).__name__.endswith("Config")


def is_pytorch_code(value: Any, depth: int = _MOST_DEPTH) -> bool:
    """Whether it is something of PyTorch's, or a function that names such a thing."""
    if isinstance(value, torch.nn.Module | torch.Tensor):
        return True
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    if isinstance(home, str) and home.partition(".")[0] == "torch":
        return True
    is_function = isinstance(value, FunctionType | MethodType | partial)
    parts = (
        _parts(value)
        if is_function
        else [type(value).__call__, *_parts(value)]
        if callable(value) and not isinstance(value, type)
        else ()
    )
    return depth > 0 and any(is_pytorch_code(part, depth - 1) for part in parts)
