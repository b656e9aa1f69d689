"""The base class of layers and models."""

import inspect
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from schuss import core
from schuss.core import Tensor
from schuss.core.jit.versioned import namespace_of
from schuss.core.memory.devices import destination
from schuss.ir.primitives import Array
from schuss.nn.placement import with_placement
from schuss.nn.state import LoadReport, load_state

T = TypeVar("T")
Hook = Callable[["Module", tuple[Any, ...], Any], Any]


class Parameter(Tensor):
    """A tensor that a module trains: assigning one to an attribute adds it to `parameters()`."""

    def __init__(self, data: Tensor | Array, requires_grad: bool = True) -> None:
        super().__init__(data if isinstance(data, Tensor) else core.tensor(data), requires_grad=requires_grad)


@dataclass(eq=False)
class HookHandle:
    module: "Module"
    hook: Hook

    def remove(self) -> None:
        self.module._hooks = tuple(handle for handle in self.module._hooks if handle is not self)


def _undefined(module: "Module", *args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError(f"{type(module).__name__} has no forward method, so it cannot be called.")


class Module(core.Watched):
    """Subclasses assign their parameters and layers to attributes, and define `forward`."""

    __slots__ = ("_predictor",)  # `predict`'s programs: freed with the model, but none of its attributes
    _entry_points = ("forward",)

    training = True
    _frozen = False  # matters to a layer that has running statistics and no parameters to say so
    _hooks: tuple[HookHandle, ...] = ()
    _buffers: Mapping[str, bool] = {}  # whether each is saved

    forward: Callable[..., Any] = _undefined

    def __init__(self) -> None:
        """Takes no arguments, so that a layer without options refuses them."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("schuss.nn.") and "__init__" in vars(cls):
            cls.__init__ = with_placement(cls.__init__, Module.to)  # type: ignore[method-assign]

    def __getstate__(self) -> object:
        """Copies and pickles leave out the predictor."""
        state: Any = super().__getstate__()
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        slots.pop("_predictor", None)
        return (attributes, slots) if slots else attributes

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            output = self.forward(*args, **kwargs)
        except (ValueError, TypeError, IndexError) as error:
            self._locate(error)
            raise
        for handle in self._hooks:
            if (replacement := handle.hook(self, args, output)) is not None:
                output = replacement
        return output

    def _locate(self, error: Exception) -> None:
        """Start the message with the layer that raised it. Each enclosing module lengthens the path."""
        if len(error.args) != 1 or not isinstance(error.args[0], str):
            return
        culprit, message = vars(error).setdefault("_origin", (id(self), f"{self._title()}: {error.args[0]}"))
        path = next((path for path, module in self.named_modules() if id(module) == culprit), "")
        if path or culprit == id(self):
            error.args = (f"{path}: {message}" if path else message,)

    def register_forward_hook(self, hook: Hook) -> HookHandle:
        """Call `hook(module, args, output)` after each `forward`. What it returns replaces the output."""
        self._hooks += (HookHandle(self, hook),)
        return self._hooks[-1]

    # Members

    def __setattr__(self, name: str, value: Any) -> None:
        old = namespace_of(self).get(name)
        if isinstance(old, Parameter) and not isinstance(value, Parameter | None):
            raise TypeError(
                f"{type(self).__name__}.{name} is a Parameter, and a {type(value).__name__} in its place "
                "would not be trained or saved. Wrap the value in nn.Parameter, or copy it in with copy_."
            )
        is_buffer = name in self._buffers and isinstance(old, Tensor) and isinstance(value, Tensor)
        if is_buffer and (trace := core.tracing.active()):
            trace.carry(vars(self), name, value)
        super().__setattr__(name, value)

    def _register(self, name: str, member: object) -> None:
        if not isinstance(name, str) or not name or "." in name or hasattr(type(self), name):
            raise KeyError(f"{name!r} cannot name a member: it is not text, has a dot, or names a method.")
        setattr(self, name, member)

    def add_module(self, name: str, module: "Module") -> None:
        if not isinstance(module, Module):
            raise TypeError(f"{type(self).__name__} holds instances of nn.Module, not {module!r}.")
        self._register(name, module)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if not isinstance(param, Parameter | None):
            raise TypeError(f"{name!r} must be an nn.Parameter or None, not a {type(param).__name__}.")
        self._register(name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Keep state that is not trained. If `persistent`, it is part of `state_dict()`."""
        if not isinstance(tensor, Tensor | None):
            raise TypeError(f"The buffer {name!r} must be a tensor or None, not a {type(tensor).__name__}.")
        self._register(name, tensor)
        self._buffers = {**self._buffers, name: persistent}

    def _members(self, kind: type[T]) -> dict[str, T]:
        return {name: value for name, value in namespace_of(self).items() if isinstance(value, kind)}

    def _own_buffers(self) -> dict[str, Tensor]:
        return {name: value for name, value in self._members(Tensor).items() if name in self._buffers}

    def _walk(self, path: str = "") -> Iterator[tuple[str, "Module"]]:
        """Every module under every path that leads to it."""
        yield path, self
        for name, child in self._members(Module).items():
            yield from child._walk(_joined(path, name))

    def _gather(
        self, own: Callable[["Module"], Mapping[str, T]], prefix: str = "", recurse: bool = True
    ) -> Iterator[tuple[str, T]]:
        for path, module in self._walk(prefix) if recurse else [(prefix, self)]:
            for name, member in own(module).items():
                yield _joined(path, name), member

    def named_modules(self, *, prefix: str = "") -> Iterator[tuple[str, "Module"]]:
        return _distinct(self._walk(prefix))

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        return _distinct(self._members(Module).items())

    def named_parameters(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        return _distinct(self._gather(lambda module: module._members(Parameter), prefix, recurse))

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        return _distinct(self._gather(Module._own_buffers, prefix, recurse))

    def modules(self) -> Iterator["Module"]:
        return (module for _, module in self.named_modules())

    def children(self) -> Iterator["Module"]:
        return (child for _, child in self.named_children())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> "Module":
        modules = dict(self._walk())
        if target not in modules:
            raise AttributeError(f"{type(self).__name__} has no module at {target!r}.")
        return modules[target]

    # State

    def _saved(self) -> dict[str, Tensor]:
        buffers = {name: buffer for name, buffer in self._own_buffers().items() if self._buffers[name]}
        return {**self._members(Parameter), **buffers}

    def state_dict(self) -> dict[str, Tensor]:
        """Parameters and buffers by path. They share the model's memory, so copy them to keep a snapshot."""
        return {key: tensor.detach() for key, tensor in self._gather(Module._saved)}

    def load_state_dict(self, state_dict: Mapping[str, Tensor | Array], strict: bool = True) -> LoadReport:
        """Copy tensors in by key. Unless `strict`, skip and report those that do not match."""
        return load_state(dict(self._gather(Module._saved)), state_dict, strict)

    # Modes

    def train(self, mode: bool = True) -> Self:
        for child in self.children():
            child.train(mode)
        if self.training != mode:
            self.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for module in self.modules():
            module._frozen = not requires_grad
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        core.autograd.zero_grad(self.parameters(), set_to_none)

    def apply(self, fn: Callable[["Module"], object]) -> Self:
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """`Tensor.to` for the parameters and buffers, in place. Only floats change their type."""
        device, dtype = destination(*args, **kwargs)
        if dtype is not None and dtype.kind != "f":
            raise ValueError(f"A module converts to float32 or float64, not {dtype}.")
        for tensor in (*self.parameters(), *self.buffers()):
            tensor.convert_(device=device, dtype=dtype if tensor.is_floating_point() else None)
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self) -> Self:
        return self.to("cuda")

    def double(self) -> Self:
        return self.to(np.float64)

    def float(self) -> Self:
        return self.to(np.float32)

    @property
    def min_batch(self) -> int:
        """The fewest rows in a batch that the module can take in its present mode."""
        return max((child.min_batch for child in self.children()), default=1)

    # Text

    def extra_repr(self) -> str:
        """The constructor's arguments, where attributes have their names and they are not the defaults."""
        shown: list[str] = []
        for position, argument in enumerate(inspect.signature(type(self)).parameters.values()):
            value = vars(self).get(argument.name, argument.default)
            if isinstance(argument.default, bool):
                value = isinstance(value, Tensor) or bool(value)  # `bias` holds a parameter or None
            if isinstance(value, tuple) and value and all(type(v) is int and v == value[0] for v in value):
                value = value[0]
            if isinstance(value, int | float | str | tuple | None) and value != argument.default:
                positional = argument.default is argument.empty and position == len(shown)
                shown.append(repr(value) if positional else f"{argument.name}={value!r}")
        return ", ".join(shown)

    def _title(self) -> str:
        return f"{type(self).__name__}({self.extra_repr()})"

    def __repr__(self) -> str:
        lines = [f"({name}): {child!r}" for name, child in self._members(Module).items()]
        if not lines:
            return self._title()
        body = textwrap.indent("\n".join(filter(None, [self.extra_repr(), *lines])), "  ")
        return f"{type(self).__name__}(\n{body}\n)"


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _distinct(named: Iterable[tuple[str, T]]) -> Iterator[tuple[str, T]]:
    """Each object once, under the first of its names."""
    first: dict[int, tuple[str, T]] = {}
    for name, member in named:
        first.setdefault(id(member), (name, member))
    return iter(first.values())
