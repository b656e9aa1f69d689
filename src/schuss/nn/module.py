"""The base class of layers and models."""

import builtins
import inspect
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar

import numpy as np

from schuss import core
from schuss.core import Tensor
from schuss.core.autograd.hooks import HookHandle, handles
from schuss.core.jit.versioned import namespace_of
from schuss.core.memory.devices import destination
from schuss.ir.primitives import Array
from schuss.nn.hooks import call_with_hooks
from schuss.nn.members import Buffer, Members, Parameter
from schuss.nn.placement import with_placement
from schuss.nn.state import LoadReport, editable, load_state

T = TypeVar("T")
Hook = Callable[..., Any]

__all__ = ["Module", "Parameter"]

_EXTRA_STATE = "_extra_state"


def _undefined(module: "Module", *args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError(f"{type(module).__name__} has no forward method, so it cannot be called.")


class Module(core.Watched):
    """Subclasses assign their parameters and layers to attributes, and define `forward`."""

    __slots__ = ("_predictor",)  # `predict`'s programs: freed with the model, but none of its attributes
    _entry_points = ("forward",)

    training = True
    _frozen = False  # matters to a layer that has running statistics and no parameters to say so
    _hooks: tuple[HookHandle, ...] = ()

    forward: Callable[..., Any] = _undefined

    def __init__(self) -> None:
        """Takes no arguments, so that a layer without options refuses them."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("schuss.nn.") and "__init__" in vars(cls):
            cls._own_init = cls.__init__  # type: ignore[attr-defined]  # where guards find the options' names
            cls.__init__ = with_placement(cls.__init__, Module.to)  # type: ignore[method-assign]

    def __getstate__(self) -> object:
        """Copies and pickles leave out the predictor."""
        state: Any = super().__getstate__()
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        slots.pop("_predictor", None)
        return (attributes, slots) if slots else attributes

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return call_with_hooks(self, args, kwargs) if self._hooks else self.forward(*args, **kwargs)
        except (ValueError, TypeError, IndexError) as error:
            self._locate(error)
            raise

    def _locate(self, error: Exception) -> None:
        """Start the message with the layer that raised it. Each enclosing module lengthens the path."""
        if len(error.args) != 1 or not isinstance(error.args[0], str):
            return
        culprit, message = vars(error).setdefault("_origin", (id(self), f"{self._title()}: {error.args[0]}"))
        path = next((path for path, module in self.named_modules() if id(module) == culprit), "")
        if path or culprit == id(self):
            error.args = (f"{path}: {message}" if path else message,)

    # Hooks. What one returns, unless that is None, replaces what it was shown.

    def register_forward_pre_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> HookHandle:
        """Call `hook(module, args)` before each `forward`."""
        return HookHandle(self, hook, "forward_pre", with_kwargs).attach(prepend)

    def register_forward_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> HookHandle:
        """Call `hook(module, args, output)` after each `forward`."""
        return HookHandle(self, hook, "forward", with_kwargs).attach(prepend)

    def register_full_backward_pre_hook(self, hook: Hook, prepend: bool = False) -> HookHandle:
        """Call `hook(module, grad_output)` when the backward pass reaches the results."""
        return HookHandle(self, hook, "backward_pre").attach(prepend)

    def register_full_backward_hook(self, hook: Hook, prepend: bool = False) -> HookHandle:
        """Call `hook(module, grad_input, grad_output)` when it reaches the positional arguments."""
        return HookHandle(self, hook, "backward").attach(prepend)

    register_backward_hook = register_full_backward_hook

    def register_state_dict_pre_hook(self, hook: Hook) -> HookHandle:
        """Call `hook(module, prefix, keep_vars)` before `state_dict` takes this module's tensors."""
        return HookHandle(self, hook, "save_pre").attach()

    def register_state_dict_post_hook(self, hook: Hook) -> HookHandle:
        """Call `hook(module, state, prefix, metadata)` afterwards. It may edit `state`."""
        return HookHandle(self, hook, "save").attach()

    def register_load_state_dict_pre_hook(self, hook: Hook) -> HookHandle:
        """Call `hook(module, state, prefix, ...)`, as `_load_from_state_dict` is. It may edit `state`."""
        return HookHandle(self, hook, "load_pre").attach()

    def register_load_state_dict_post_hook(self, hook: Hook) -> HookHandle:
        """Call `hook(module, report)` after loading."""
        return HookHandle(self, hook, "load").attach()

    # Members

    def __setattr__(self, name: str, value: Any) -> None:
        old = namespace_of(self).get(name)
        if isinstance(old, Parameter) and not isinstance(value, Parameter | None):
            raise TypeError(
                f"{type(self).__name__}.{name} is a Parameter, and a {type(value).__name__} in its place "
                "would not be trained or saved. Wrap the value in nn.Parameter, or copy it in with copy_."
            )
        if isinstance(value, Buffer):
            self.register_buffer(name, value.detach(), value.persistent)
            return
        is_buffer = isinstance(old, Tensor) and isinstance(value, Tensor) and name in self._persistence
        if is_buffer and (trace := core.tracing.active()):
            trace.carry(vars(self), name, value)
        super().__setattr__(name, value)

    def _register(self, name: str, member: object) -> None:
        if not isinstance(name, str) or not name or "." in name or hasattr(type(self), name):
            raise KeyError(f"{name!r} cannot name a member: it is not text, has a dot, or names a method.")
        setattr(self, name, member)

    def add_module(self, name: str, module: "Module | None") -> None:
        if not isinstance(module, Module | None):
            raise TypeError(f"{type(self).__name__} holds instances of nn.Module, not {module!r}.")
        self._register(name, module)

    register_module = add_module

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if not isinstance(param, Parameter | None):
            raise TypeError(f"{name!r} must be an nn.Parameter or None, not a {type(param).__name__}.")
        self._register(name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Keep state that is not trained. If `persistent`, it is part of `state_dict()`."""
        if not isinstance(tensor, Tensor | None):
            raise TypeError(f"The buffer {name!r} must be a tensor or None, not a {type(tensor).__name__}.")
        self._register(name, tensor)
        vars(self)["_buffers"] = {**self._persistence, name: persistent}

    @property
    def _persistence(self) -> Mapping[str, bool]:
        """Whether each buffer is saved. Stored models have it under the name of the view below."""
        return namespace_of(self).get("_buffers", {})  # type: ignore[no-any-return]

    @property
    def _buffers(self) -> Members:
        return Members(self, self._own_buffers)

    @property
    def _parameters(self) -> Members:
        return Members(self, lambda: self._members(Parameter))

    @property
    def _modules(self) -> Members:
        return Members(self, lambda: self._members(Module))

    def _members(self, kind: builtins.type[T]) -> dict[str, T]:
        return {name: value for name, value in namespace_of(self).items() if isinstance(value, kind)}

    def _own_buffers(self) -> dict[str, Tensor]:
        return {name: value for name, value in self._members(Tensor).items() if name in self._persistence}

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

    def named_modules(
        self, *, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, "Module"]]:
        return _distinct(self._walk(prefix), remove_duplicate)

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        return _distinct(self._members(Module).items())

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        named = self._gather(lambda module: module._members(Parameter), prefix, recurse)
        return _distinct(named, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return _distinct(self._gather(Module._own_buffers, prefix, recurse), remove_duplicate)

    def modules(self) -> Iterator["Module"]:
        return (module for _, module in self.named_modules())

    def children(self) -> Iterator["Module"]:
        return (child for _, child in self.named_children())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def _at(self, target: str, kind: str, named: Iterable[tuple[str, T]]) -> T:
        if target not in (members := dict(named)):
            raise AttributeError(f"{type(self).__name__} has no {kind} at {target!r}.")
        return members[target]

    def get_submodule(self, target: str) -> "Module":
        return self._at(target, "module", self._walk())

    def get_parameter(self, target: str) -> Parameter:
        return self._at(target, "parameter", self.named_parameters(remove_duplicate=False))

    def get_buffer(self, target: str) -> Tensor:
        return self._at(target, "buffer", self.named_buffers(remove_duplicate=False))

    def set_submodule(self, target: str, module: "Module", strict: bool = False) -> None:
        """If `strict`, there must be a module to replace."""
        if strict:
            self.get_submodule(target)
        parent, _, name = target.rpartition(".")
        self.get_submodule(parent).add_module(name, module)

    # State

    def _saved(self) -> dict[str, Tensor]:
        buffers = {name: buffer for name, buffer in self._own_buffers().items() if self._persistence[name]}
        return {**self._members(Parameter), **buffers}

    def state_dict(
        self, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Tensor]:
        """Parameters and buffers by path. They share the model's memory, so copy them to keep a snapshot."""
        state = {} if destination is None else destination
        for handle in handles(self, "save_pre"):
            handle.hook(self, prefix, keep_vars)
        for name, tensor in self._saved().items():
            state[prefix + name] = tensor if keep_vars else tensor.detach()
        if hasattr(self, "get_extra_state"):
            state[prefix + _EXTRA_STATE] = self.get_extra_state()
        for name, child in self._members(Module).items():
            child.state_dict(destination=state, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        for handle in handles(self, "save"):
            handle.hook(self, state, prefix, {})
        return state

    def load_state_dict(
        self, state_dict: Mapping[str, Tensor | Array], strict: bool = True, assign: bool = False
    ) -> LoadReport:
        """Copy tensors in by key. Unless `strict`, skip and report those that do not match.

        With `assign`, the model takes the given tensors' memory, and so their types and devices.
        """
        state, extras = editable(state_dict), []
        for path, module in self._walk():
            prefix = _joined(path, "")
            module._load_from_state_dict(state, prefix, {}, strict, [], [], [])
            if hasattr(module, "set_extra_state") and prefix + _EXTRA_STATE in state:
                extras.append((module.set_extra_state, state.pop(prefix + _EXTRA_STATE)))
        report = load_state(dict(self._gather(Module._saved)), state, strict, assign)
        for restore, extra in extras:
            restore(extra)
        for module in self.modules():
            for handle in handles(module, "load"):
                handle.hook(module, report)
        return report

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *details: Any) -> None:
        """Runs before anything is copied. PyTorch's programs override it to rename or drop keys."""
        for handle in handles(self, "load_pre"):
            handle.hook(self, state, prefix, *details)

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

    def cuda(self, device: int | str | None = None) -> Self:
        return self.to(f"cuda:{device}" if isinstance(device, int) else device or "cuda")

    def half(self) -> Self:
        raise NotImplementedError(
            'Modules hold float32 or float64. Pass precision="bfloat16" to `fit` instead.'
        )

    bfloat16 = half

    def compile(self, **options: Any) -> None:
        """Have `forward` run compiled from now on."""
        self.forward = core.compile(self.forward, **options)

    def share_memory(self) -> Self:
        for tensor in (*self.parameters(), *self.buffers()):
            tensor.share_memory_()  # type: ignore[attr-defined]
        return self

    def to_empty(self, *, device: str | None, recurse: bool = True) -> Self:
        """`to`, for a caller that is about to set the values."""
        return self.to(device=device)

    def double(self) -> Self:
        return self.to(np.float64)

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

    def _get_name(self) -> str:
        return type(self).__name__

    def _title(self) -> str:
        return f"{self._get_name()}({self.extra_repr()})"

    def __repr__(self) -> str:
        lines = [f"({name}): {child!r}" for name, child in self._members(Module).items()]
        if not lines:
            return self._title()
        body = textwrap.indent("\n".join(filter(None, [self.extra_repr(), *lines])), "  ")
        return f"{self._get_name()}(\n{body}\n)"

    # These come last, since their names hide Python's own.

    def type(self, dst_type: Any) -> Self:
        return self.to(core.zeros(0).type(dst_type))

    def float(self) -> Self:
        return self.to(np.float32)


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _distinct(named: Iterable[tuple[str, T]], remove_duplicate: bool = True) -> Iterator[tuple[str, T]]:
    """Each object once, under the first of its names."""
    if not remove_duplicate:
        return iter(named)
    first: dict[int, tuple[str, T]] = {}
    for name, member in named:
        first.setdefault(id(member), (name, member))
    return iter(first.values())
