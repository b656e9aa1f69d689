"""Attributes of a module that are computed whenever they are read, such as a normalised weight."""

import functools
from typing import Any, Protocol, TypeVar

from schuss.core import Tensor
from schuss.core.autograd.hooks import HookHandle
from schuss.nn.module import Module, Parameter

M = TypeVar("M", bound=Module)


class Derivation(Protocol):
    def value(self, module: Module) -> Tensor: ...

    def assign(self, module: Module, value: Tensor) -> None: ...


def derivations(module: Module) -> dict[str, Derivation]:
    return getattr(module, "_derived", {})


def plain_type(module: Module) -> type:
    return type(module).__bases__[0] if derivations(module) else type(module)


def derive(module: Module, name: str, derivation: Derivation) -> None:
    delattr(module, name)
    _install(module, {**derivations(module), name: derivation})


def underive(module: Module, name: str) -> None:
    _install(module, {key: each for key, each in derivations(module).items() if key != name})


def _install(module: Module, derived: dict[str, Derivation]) -> None:
    module.__class__ = _with_properties(plain_type(module), tuple(derived))
    vars(module)["_derived"] = derived


@functools.cache
def _with_properties(plain: type, names: tuple[str, ...]) -> type[Any]:
    """A subclass, since a `__getattr__` in `Module` would slow down every attribute of every layer."""

    def reduce(module: Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (plain, names), module.__getstate__()

    members = {"__slots__": (), "__reduce_ex__": reduce, **{name: _property(name) for name in names}}
    return type(plain.__name__, (plain,), members) if names else plain


def _blank(plain: type, names: tuple[str, ...]) -> Any:
    return object.__new__(_with_properties(plain, names))


def _property(name: str) -> property:
    return property(
        lambda module: module._derived[name].value(module),
        lambda module, value: module._derived[name].assign(module, value),
    )


class Suffixed:
    """Computes the parameter `name` from tensors of the layer that have that name and a suffix."""

    suffixes: tuple[str, ...]

    def __init__(self, module: Module, name: str) -> None:
        self.name = name
        self.handle: HookHandle | None = None
        if name not in module._parameters:
            raise ValueError(
                f"{type(module).__name__} has no parameter named {name!r}, or it is normalised already."
            )

    def parts(self, module: Module) -> list[Tensor]:
        return [getattr(module, f"{self.name}_{suffix}") for suffix in self.suffixes]

    def assign(self, module: Module, value: Tensor) -> None:
        names = ", ".join(f"{self.name}_{suffix}" for suffix in self.suffixes)
        raise TypeError(f"{self.name} is computed from {names}, so it cannot be assigned to.")

    @classmethod
    def remove(cls, module: M, name: str = "weight") -> M:
        """Leave a plain parameter with the normalised value."""
        own: Any = derivations(module).get(name)
        if not isinstance(own, cls):
            raise ValueError(f"{type(module).__name__}.{name} does not have that normalisation.")
        weight = Parameter(own.normalized(module))
        for suffix in own.suffixes:
            delattr(module, f"{name}_{suffix}")
        if own.handle is not None:
            own.handle.remove()
        underive(module, name)
        module.register_parameter(name, weight)
        return module

    def normalized(self, module: Module) -> Tensor:
        raise NotImplementedError
