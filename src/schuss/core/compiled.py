"""`compile`: run a function of tensors as one native program, for as long as that gives the same result."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sized
from types import MethodType
from typing import Any, TypeVar, overload

from schuss.core.autograd.engine import tape_of
from schuss.core.dispatch import apply
from schuss.core.jit import pytree
from schuss.core.jit.versioned import Watched
from schuss.core.jit.warmup import Operation, Runner
from schuss.core.tensors import Tensor
from schuss.ir.primitives import RESHAPE

F = TypeVar("F", bound=Callable[..., Any])

_IGNORED_OPTIONS = frozenset(("backend", "dynamic", "fullgraph", "mode", "options"))
# A module's methods that return it. `compile(model).to(device)` must still be compiled.
_CHAINED = frozenset(("apply", "cpu", "cuda", "double", "eval", "float", "requires_grad_", "to", "train"))


class Compiled:
    """Called like what it wraps, whose attributes it shares: a compiled module still has `.eval()`."""

    __slots__ = ("__dict__", "__weakref__", "_dispatcher", "_feeds_leaves")

    def __init__(self, function: Callable[..., Any]) -> None:
        from schuss.core.jit.dispatcher import Dispatcher  # here and below, to keep `import schuss` quick

        object.__setattr__(self, "_dispatcher", Dispatcher(function))
        object.__setattr__(self, "_feeds_leaves", False)
        vars(self)["__wrapped__"] = function
        if inspect.isroutine(function):
            vars(self).update((name, getattr(function, name, None)) for name in functools.WRAPPER_ASSIGNMENTS)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._feeds_leaves:
            leaves, structure = pytree.flatten((args, kwargs))
            leaves = [apply(RESHAPE, x, shape=x.storage.shape) if _is_new_leaf(x) else x for x in leaves]
            args, kwargs = pytree.unflatten(structure, leaves)
        result = self._dispatcher.call(args, kwargs)
        if self._dispatcher.latest is None and _leads_to_new_leaf(result, (args, kwargs)):
            object.__setattr__(self, "_feeds_leaves", True)
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return (
            MethodType(self, instance)
            if instance is not None and inspect.isfunction(self.__wrapped__)
            else self
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A compiled module passes for a module, so that one which holds it finds its parameters."""
        return type(self.__wrapped__) if isinstance(self.__wrapped__, Watched) else Compiled

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.__wrapped__, name)
        if name not in _CHAINED or not isinstance(value, MethodType):
            return value

        def method(*args: Any, **kwargs: Any) -> Any:
            return self if (result := value(*args, **kwargs)) is self.__wrapped__ else result

        return method

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.__wrapped__,)

    def __repr__(self) -> str:
        return f"compile({self.__wrapped__!r})"

    @property
    def _orig_mod(self) -> Any:
        """What it wraps, under PyTorch's name."""
        return self.__wrapped__

    @property
    def traces(self) -> int:
        """How often the function has been traced, apart from routine checks that found it unchanged."""
        count: int = self._dispatcher.traces
        return count


class CompiledContainer(Compiled):
    """Of `Sequential` and its like. Python looks these methods up in the class, past `__getattr__`."""

    __slots__ = ()

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __iter__(self) -> Iterator[Any]:
        yield from self.__wrapped__

    def __getitem__(self, key: Any) -> Any:
        return self.__wrapped__[key]


def _is_new_leaf(x: Any) -> bool:
    return type(x) is Tensor and x._trainable and x._grad is None


def _leads_to_new_leaf(result: Any, arguments: Any) -> bool:
    """Whether an argument's gradient is left to a backward pass outside, as an adversarial example's is.

    A leaf is otherwise state, like a parameter, and each new one would be traced for. A view of it is data.
    """
    if not (leaves := set(filter(_is_new_leaf, pytree.flatten(arguments)[0]))):
        return False
    from schuss.core.jit import pullback

    tape = tape_of(x for x in pytree.flatten(result)[0] if isinstance(x, Tensor))
    return any(node.op.name == pullback.NAME and not leaves.isdisjoint(node.parents) for node in tape)


@overload
def compile(function: F, **options: Any) -> F: ...
@overload
def compile(**options: Any) -> Callable[[F], F]: ...


def compile(function: Any = None, *, disable: bool = False, **options: Any) -> Any:
    """Run a function, method or module as native code. It gives what it gave before, or raises `TraceError`.

    The Python code runs once for each set of argument shapes, and again when something that it has read
    has changed. It may call `backward`, step optimisers, write to tensors and draw random numbers. It may
    not look at a tensor's value. A backward pass that starts outside it goes on through it.

    Without a function it gives a decorator. With `disable` the function stays as it is. PyTorch's `mode`,
    `fullgraph`, `dynamic`, `backend` and `options` change no result, and are ignored.
    """
    if unknown := options.keys() - _IGNORED_OPTIONS:
        raise TypeError(f"`compile` has no option {min(unknown)!r}.")
    if function is None:
        return functools.partial(compile, disable=disable)
    if not callable(function):
        raise TypeError(f"`compile` takes a function or a module, not {type(function).__name__}.")
    if disable:
        return function
    return (CompiledContainer if isinstance(function, Sized) else Compiled)(function)


def _runner(function: Callable[..., Any], any_sizes: bool) -> Runner:
    from schuss.core.jit.operations import AnySizes, OneSize

    return AnySizes(function) if any_sizes else OneSize(function)


Operation.runner = _runner
