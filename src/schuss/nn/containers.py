"""Modules that hold other modules or parameters."""

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Generic, Self, TypeVar, overload

from schuss.core import Tensor
from schuss.nn.module import Module, Parameter

Item = TypeVar("Item", Module, Parameter)


class _List(Module, Generic[Item]):
    """Members in order, named by their positions."""

    _kind: type[Item]

    def _add(self, name: str, item: Item) -> None:
        raise NotImplementedError

    def _like(self, named: dict[str, Item]) -> Self:
        return type(self)().extend(named.values())

    def __iter__(self) -> Iterator[Item]:
        return iter(self._members(self._kind).values())

    def __len__(self) -> int:
        return len(self._members(self._kind))

    @overload
    def __getitem__(self, index: int) -> Item: ...

    @overload
    def __getitem__(self, index: slice) -> Self: ...

    def __getitem__(self, index: int | slice) -> Item | Self:
        named = list(self._members(self._kind).items())
        return self._like(dict(named[index])) if isinstance(index, slice) else named[index][1]

    def __setitem__(self, index: int, item: Item) -> None:
        self._add(list(self._members(self._kind))[index], item)

    def __delitem__(self, index: int | slice) -> None:
        items = list(self)
        del items[index]
        self._renumber(items)

    def _renumber(self, items: list[Item]) -> None:
        for name in self._members(self._kind):
            delattr(self, name)
        self.extend(items)

    def append(self, item: Item) -> Self:
        return self.extend([item])

    def extend(self, items: Iterable[Item]) -> Self:
        position = len(self)
        for item in items:
            while str(position) in vars(self):  # a slice of a Sequential keeps its numbers
                position += 1
            self._add(str(position), item)
        return self

    def insert(self, index: int, item: Item) -> Self:
        items = list(self.append(item))
        items.insert(index, items.pop())
        self._renumber(items)
        return self

    def pop(self, index: int = -1) -> Item:
        item = self[index]
        del self[index]
        return item


class ModuleList(_List[Module]):
    _kind = Module

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(modules or ())

    def _add(self, name: str, item: Module) -> None:
        self.add_module(name, item)


class ParameterList(_List[Parameter]):
    _kind = Parameter

    def __init__(self, values: Iterable[Parameter] | None = None) -> None:
        super().__init__()
        self.extend(values or ())

    def _add(self, name: str, item: Tensor) -> None:
        self.register_parameter(name, item if isinstance(item, Parameter) else Parameter(item))


class Sequential(ModuleList):
    """Feeds each module's output to the next. Takes the modules, or one mapping from names to them."""

    def __init__(self, *modules: Any) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            super().__init__()
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            super().__init__(modules)

    def _like(self, named: dict[str, Module]) -> Any:
        return Sequential(named)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class Residual(Sequential):
    """`x + body(x)`, where the body is the modules in sequence."""

    def forward(self, input: Tensor) -> Tensor:
        change: Tensor = super().forward(input)
        if change.shape != input.shape:
            raise ValueError(
                f"The body turns shape {input.shape} into {change.shape}, which cannot be added to its input."
            )
        return input + change


class ModuleDict(Module):
    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        super().__init__()
        self.update(modules or ())

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        for name, module in dict(modules).items():
            self.add_module(name, module)

    def __getitem__(self, name: str) -> Module:
        return self._members(Module)[name]

    def __setitem__(self, name: str, module: Module) -> None:
        self.add_module(name, module)

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def pop(self, name: str) -> Module:
        module = self[name]
        delattr(self, name)
        return module

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

    def keys(self) -> KeysView[str]:
        return self._members(Module).keys()

    def values(self) -> ValuesView[Module]:
        return self._members(Module).values()

    def items(self) -> ItemsView[str, Module]:
        return self._members(Module).items()
