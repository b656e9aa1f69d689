"""What a module holds."""

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from schuss import core
from schuss.core import Tensor
from schuss.ir.primitives import Array


class Parameter(Tensor):
    """A tensor that a module trains: assigning one to an attribute adds it to `parameters()`."""

    def __init__(self, data: Tensor | Array | None = None, requires_grad: bool = True) -> None:
        given = data if isinstance(data, Tensor) else core.tensor([] if data is None else data)
        super().__init__(given, requires_grad=requires_grad)


class Buffer(Tensor):
    """Assigning one to an attribute of a module is `register_buffer`."""

    def __init__(self, data: Tensor, *, persistent: bool = True) -> None:
        super().__init__(data, requires_grad=False)
        self.persistent = persistent


class Members(MutableMapping[str, Any]):
    """A live view of one kind of a module's members, by name."""

    def __init__(self, owner: object, found: Callable[[], dict[str, Any]]) -> None:
        self._owner, self._found = owner, found

    def __getitem__(self, name: str) -> Any:
        return self._found()[name]

    def __setitem__(self, name: str, member: Any) -> None:
        vars(self._owner)[name] = member  # unchecked: meta-learning puts computed tensors for parameters

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        delattr(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._found())

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._found())

    def __len__(self) -> int:
        return len(self._found())

    def __repr__(self) -> str:
        return repr(self._found())
