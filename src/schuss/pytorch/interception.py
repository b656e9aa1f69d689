"""Runs PyTorch's Python on schuss's tensors: each operation that reaches its dispatcher becomes schuss's.

Autograd's keys are left out of the dispatch, so operations such as `linear` and `layer_norm` arrive whole.
One that schuss lacks is taken apart by PyTorch's own decomposition.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointFunction

from schuss import core
from schuss.compiler.loopir.view_indexing import dense_strides
from schuss.core import Tensor, TraceError, autograd
from schuss.core.jit import pytree
from schuss.core.modes import GradMode, modes
from schuss.core.tracing import users_line
from schuss.ir import locks
from schuss.ir.primitives import Array
from schuss.pytorch.operations import keywords, operation
from schuss.pytorch.proxies import (
    Proxy,
    known_values,
    mapped,
    our_dtype,
    plain,
    proxied,
    tensor_of,
)
from schuss.pytorch.sizes import our_size

Twins = Mapping[int, Tensor]  # by the id of a parameter or buffer of PyTorch's

_patching = locks.reentrant_lock()
_thread = threading.local()


class UnsupportedOperationError(NotImplementedError):
    """PyTorch's code does something that schuss cannot."""


class Interpreter(TorchDispatchMode):  # type: ignore[misc]
    """One call of PyTorch's code. `read` has the tensors that it has used, by their ids."""

    def __init__(self, twins: Twins) -> None:
        super().__init__()
        self.twins = twins
        self.read: dict[int, Any] = {}
        self._others: dict[int, Tensor] = {}  # on the memory of the real tensors that have no twin
        self._literals: dict[Any, None] = {}  # the storages of `torch.tensor([...])`

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call imports it, which takes seconds

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """With schuss's tensors for arguments and results."""
        args, kwargs = proxied((args, kwargs))
        with self._active():
            return mapped(self.value_of, plain(function(*args, **kwargs)))

    def value_of(self, x: Any) -> Any:
        if isinstance(x, torch.Generator):
            raise _refusal("A generator of PyTorch's cannot be used here, since draws come from schuss's")
        if not isinstance(x, torch.Tensor):
            return our_dtype(x) if isinstance(x, torch.dtype) else our_size(x)
        self.read[id(x)] = x
        if type(x) is Proxy:
            return x.value
        if id(x) in self.twins:
            return self.twins[id(x)]
        if x.requires_grad and torch.is_grad_enabled():
            raise _refusal(
                f"A trainable tensor of shape {tuple(x.shape)} is not among the model's parameters. "
                "Make it one, freeze it, or use it under `torch.no_grad()`"
            )
        if id(x) not in self._others:
            self._others[id(x)] = tensor_of(x)
        return self._others[id(x)]

    def values_of(self, x: Any, use: str) -> Array:
        if (values := known_values(self.value_of(x), self._literals)) is None:
            advice = "The code is traced once, before any tensor has a value. Use `torch.where` for a branch."
            raise TraceError(f"{use} cannot be compiled. {advice}\n{users_line(torch)}")
        return values

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op._schema.name.partition("::")[2], kwargs or {}
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        match name:
            case "is_contiguous" | "sym_is_contiguous":
                return args[1:] in ((), (torch.contiguous_format,)) and self.value_of(args[0]).is_contiguous()
            case "stride" | "sym_stride":
                return dense_strides(args[0].shape)
            case "_local_scalar_dense" | "item" | "is_nonzero":
                value = self.values_of(args[0], "Reading a tensor's value").item()
                return bool(value) if name == "is_nonzero" else value
            case "lt" if (
                getattr(args[0], "is_uniform", False) and isinstance(args[1], int | float) and args[1] <= 0
            ):
                return Proxy(
                    core.zeros(args[0].shape, dtype=core.bool)
                )  # layer drop, where it is switched off
            case "detach_" | "squeeze_" | "unsqueeze_" | "t_" | "transpose_" | "swapaxes_" | "swapdims_" if (
                type(args[0]) is Proxy
            ):
                with self:
                    return args[0].become(getattr(torch.ops.aten, name[:-1])(*args, **kwargs))
            case "squeeze" if args[1:] == ([],):  # elsewhere, no axes means all of them
                return args[0]
            case "lift_fresh":
                args = (Proxy(literal := self.value_of(args[0])),)
                self._literals[literal.storage] = None
        given = {each.name: value for each, value in zip(op._schema.arguments, args, strict=False)} | kwargs
        values = mapped(self.value_of, given)
        try:
            result = _translated(op, name, given, values)
        except (TypeError, NotImplementedError) as error:
            if (result := self._decomposed(op, args, kwargs)) is NotImplemented:
                cause = f": {error}" if str(error) else ""
                raise _refusal(f"PyTorch's operation `{op}` is not supported here{cause}") from error
        if name == "rand":
            result.is_uniform = True
        return result

    def _decomposed(self, op: Any, args: Any, kwargs: Any) -> Any:
        with self, suppress(UnsupportedOperationError):  # users know the whole by name, and not its parts
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            from torch._decomp import decomposition_table

            if op in decomposition_table:
                return decomposition_table[op](*args, **kwargs)
        return NotImplemented

    @contextmanager
    def _active(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(_patching)
            stack.enter_context(_set(_thread, "interpreter", self))
            # Libraries ask this before they branch on a mask's values to save time.
            stack.enter_context(_set(torch.compiler, "_is_compiling_flag", True))
            stack.enter_context(_set(torch.distributions.Distribution, "_validate_args", False))
            stack.enter_context(_set(torch.autograd.Function, "apply", classmethod(_apply)))
            if "torch._dynamo" in sys.modules:  # or nothing can have been through `torch.compile`
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.set_grad_enabled(modes.grad))
            stack.enter_context(torch._C._AutoDispatchBelowADInplaceOrView())
            stack.enter_context(_Methods(self))
            stack.enter_context(self)
            yield


def _translated(op: Any, name: str, given: dict[str, Any], values: dict[str, Any]) -> Any:
    """`given` has PyTorch's arguments by name, and `values` has schuss's."""
    if op.namespace not in ("aten", "prims") or (function := operation(name)) is None:
        raise NotImplementedError
    if torch.Tag.inplace_view in op.tags:  # PyTorch's tensor would keep its old shape
        raise NotImplementedError
    first, out = op._schema.arguments[0], values.pop("out", None)
    with GradMode(torch.is_grad_enabled()):
        x, options = values.pop(first.name), keywords(values)
        result = function(x, **options)
        if _is_too_narrow(result, [x, *options.values()]):
            has_type = any(each.name == "dtype" for each in op._schema.arguments)
            result = (
                function(x, **options, dtype=core.float64) if has_type else function(x.double(), **options)
            )
        if out is not None:
            if out.shape != result.shape:
                raise NotImplementedError(f"`out` must have the result's shape, {result.shape}")
            out.copy_(result)
            return given["out"]
    if first.alias_info and first.alias_info.is_write:
        return given[first.name]
    return proxied(list(result) if isinstance(result, tuple) and len(op._schema.returns) == 1 else result)


def _is_too_narrow(result: Any, arguments: list[Any]) -> bool:
    """Whether it is float32 only by default, where PyTorch's default has been set to float64."""
    if torch.get_default_dtype() != torch.float64 or not isinstance(result, Tensor):
        return False
    types = [x.dtype if isinstance(x, Tensor) else x for x in pytree.flatten(arguments)[0]]
    return result.dtype == core.float32 and not any(
        isinstance(x, np.dtype) and x == core.float32 for x in types
    )


class _Methods(TorchFunctionMode):  # type: ignore[misc]
    """The methods of a tensor that never reach the dispatcher. This also turns off fused fast paths."""

    def __init__(self, interpreter: Interpreter) -> None:
        super().__init__()
        self.interpreter = interpreter

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        value_of, name = self.interpreter.value_of, getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            name += getattr(function.__self__, "__name__", "")
        match name:
            case "__get__data":
                return Proxy(value_of(args[0]).data)
            case "__set__data":
                (x := value_of(args[0])).data = value_of(args[1])
                if type(args[0]) is Proxy:
                    args[0].become(Proxy(x))
                return None
            case "__get__is_leaf" | "__get__grad_fn" if type(args[0]) is Proxy:
                return getattr(args[0].value, name.removeprefix("__get__"))
            case "__get__requires_grad":
                return (
                    value_of(args[0]).requires_grad
                    if type(args[0]) is Proxy or id(args[0]) in self.interpreter.twins
                    else function(*args)
                )
            case "numpy" | "__array__":
                return self.interpreter.values_of(args[0], "Converting a tensor to NumPy")
            case "tolist":
                return self.interpreter.values_of(args[0], "Converting a tensor to a list").tolist()
            case "requires_grad_" | "__set__requires_grad":
                x, wanted = (
                    value_of(args[0]),
                    args[1] if args[1:] else (kwargs or {}).get("requires_grad", True),
                )
                if x.requires_grad != wanted:
                    x.requires_grad_(wanted)
                return args[0] if name == "requires_grad_" else None
            case "register_hook":
                return value_of(args[0]).register_hook(partial(self.interpreter.call, args[1]))
            case "grad" if function is torch.autograd.grad:
                args, kwargs = mapped(value_of, (args, kwargs or {}))
                return proxied(
                    autograd.grad(
                        *args, **{key: x for key, x in kwargs.items() if key != "is_grads_batched" or x}
                    )
                )
            case "backward" | "retain_grad" | "__get__grad":
                raise _refusal(f"`{name.removeprefix('__get__')}` is not supported within PyTorch's code")
        return function(*args, **kwargs or {})


def current_interpreter() -> Any:
    return getattr(_thread, "interpreter", None)


_REAL_APPLY = vars(torch.autograd.Function)["apply"].__func__


def _apply(theirs: Any, *args: Any, **kwargs: Any) -> Any:
    """`Function.apply`, whose own backward pass would otherwise be lost without a word."""
    if (interpreter := current_interpreter()) is None:
        return _REAL_APPLY(theirs, *args, **kwargs)
    if theirs is CheckpointFunction:  # the compiler decides what to keep
        return args[0](*args[2:])
    call = interpreter.call

    def forward(context: Any, *args: Any) -> Any:
        if theirs.setup_context is torch.autograd.Function.setup_context:
            return theirs.forward(context, *args, **kwargs)
        theirs.setup_context(context, args, output := theirs.forward(*args, **kwargs))
        return output

    class Function(autograd.Function):
        forward = staticmethod(lambda *args: call(forward, *args))
        backward = staticmethod(lambda *args: call(theirs.backward, *args))

    Function.__name__ = theirs.__name__
    with GradMode(torch.is_grad_enabled()):
        return proxied(Function.apply(*map(interpreter.value_of, args)))


@contextmanager
def _set(owner: object, name: str, value: object) -> Iterator[None]:
    old = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, old)


def _refusal(problem: str) -> UnsupportedOperationError:
    return UnsupportedOperationError(f"{problem.removesuffix('.')}.\n{users_line(torch)}")
