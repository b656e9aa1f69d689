"""Modules that hold other modules or parameters."""

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Generic, Self, TypeVar, overload

from schuss.core import Tensor
from schuss.core.jit.versioned import namespace_of
from schuss.nn.module import Module, Parameter

Item = TypeVar("Item", Module, Parameter)


def _as_parameter(tensor: Tensor | None) -> Parameter | None:
    return tensor if isinstance(tensor, Parameter | None) else Parameter(tensor)


class _List(Module, Generic[Item]):
    """Members in order, named by their positions."""

    _kind: type[Item]

    def _add(self, name: str, item: Item) -> None:
        raise NotImplementedError

    def _items(self) -> dict[str, Any]:
        """None may keep a place."""
        named = namespace_of(self).items()
        return {name: x for name, x in named if isinstance(x, self._kind) or (x is None and name.isdigit())}

    def _like(self, named: dict[str, Item]) -> Self:
        return type(self)().extend(named.values())

    def __iter__(self) -> Iterator[Item]:
        return iter(self._items().values())

    def __reversed__(self) -> Iterator[Item]:
        return reversed(self._items().values())

    def __len__(self) -> int:
        return len(self._items())

    def __add__(self, other: Iterable[Item]) -> Self:
        return self._like({}).extend(self).extend(other)

    def __iadd__(self, other: Iterable[Item]) -> Self:
        return self.extend(list(other))

    @overload
    def __getitem__(self, index: int) -> Item: ...

    @overload
    def __getitem__(self, index: slice) -> Self: ...

    def __getitem__(self, index: int | slice) -> Item | Self:
        named = list(self._items().items())
        return self._like(dict(named[index])) if isinstance(index, slice) else named[index][1]

    def __setitem__(self, index: int, item: Item) -> None:
        self._add(list(self._items())[index], item)

    def __delitem__(self, index: int | slice) -> None:
        items = list(self)
        del items[index]
        self._renumber(items)

    def _renumber(self, items: list[Item]) -> None:
        for name in self._items():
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


class _Modules(_List[Module]):
    _kind = Module

    def _add(self, name: str, item: Module) -> None:
        self.add_module(name, item)


class ModuleList(_Modules):
    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(modules or ())

    def _like(self, named: dict[str, Module]) -> Any:
        return ModuleList(named.values())


class ParameterList(_List[Parameter]):
    _kind = Parameter

    def __init__(self, values: Iterable[Parameter] | None = None) -> None:
        super().__init__()
        self.extend(values or ())

    def _add(self, name: str, item: Tensor) -> None:
        self.register_parameter(name, _as_parameter(item))


class Sequential(_Modules):
    """Feeds each module's output to the next. Takes the modules, or one mapping from names to them."""

    def __init__(self, *modules: Any) -> None:
        super().__init__()
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            self.extend(modules)

    def _like(self, named: dict[str, Module]) -> Any:
        return Sequential(named)

    def __mul__(self, times: int) -> Self:
        return self._like({}).extend(list(self) * times)  # type: ignore[no-any-return]

    __rmul__ = __mul__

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


class _Dict(Module, Generic[Item]):
    """Members by name, in the order of insertion."""

    _kind: type[Item]

    def __setitem__(self, name: str, item: Item) -> None:
        raise NotImplementedError

    def update(self, items: Mapping[str, Item] | Iterable[tuple[str, Item]]) -> None:
        for name, item in dict(items).items():
            self[name] = item

    def __getitem__(self, name: str) -> Item:
        return self._members(self._kind)[name]

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def pop(self, name: str) -> Item:
        item = self[name]
        delattr(self, name)
        return item

    def clear(self) -> None:
        for name in self.keys():
            del self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

    def keys(self) -> KeysView[str]:
        return self._members(self._kind).keys()

    def values(self) -> ValuesView[Item]:
        return self._members(self._kind).values()

    def items(self) -> ItemsView[str, Item]:
        return self._members(self._kind).items()


class ModuleDict(_Dict[Module]):
    _kind = Module

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        super().__init__()
        self.update(modules or ())

    def __setitem__(self, name: str, item: Module) -> None:
        self.add_module(name, item)


class ParameterDict(_Dict[Parameter]):
    _kind = Parameter

    def __init__(
        self, parameters: Mapping[str, Parameter] | Iterable[tuple[str, Parameter]] | None = None
    ) -> None:
        super().__init__()
        self.update(parameters or ())

    def update(self, items: Mapping[str, Parameter] | Iterable[tuple[str, Parameter]]) -> None:
        """As in PyTorch, a plain dictionary is taken in the order of its keys."""
        super().update(sorted(items.items(), key=lambda pair: pair[0]) if type(items) is dict else items)

    def __setitem__(self, name: str, item: Tensor) -> None:
        self.register_parameter(name, _as_parameter(item))

    def get(self, name: str, default: Any = None) -> Any:
        return self._members(Parameter).get(name, default)
