"""A PyTorch module as one of schuss's, with the same tree, keys and results."""

import inspect
import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch

from schuss import core, nn
from schuss.core import Tensor
from schuss.core.jit.guards import unobserved, varies
from schuss.core.jit.versioned import Bookkeeping, namespace_of
from schuss.nn.normalization import holds_frozen
from schuss.pytorch.interception import Interpreter, current_interpreter
from schuss.pytorch.proxies import array_of, is_dense, mapped, plain
from schuss.pytorch.settings import settings_of
from schuss.pytorch.sizes import pin_all_sizes

Pairs = list[tuple[Any, Tensor]]  # parameters and buffers, each with the tensor that stands for it

_BatchNorm = torch.nn.modules.batchnorm._BatchNorm
_VIEWS = "_schuss_view"


class Source(Bookkeeping):
    """Code of PyTorch's, and the tensors that stand for its parameters and buffers."""

    def __init__(self, code: Any, pairs: Pairs) -> None:
        self.code, self.pairs = code, pairs
        self.name: str = getattr(code, "__name__", type(code).__name__)

    def run(
        self, args: Any, kwargs: Any, present: Iterable[tuple[Any, Tensor]] = ()
    ) -> tuple[Any, Interpreter]:
        """The `present` pairs take the place of those that were made at first."""
        twins = {id(theirs): ours for theirs, ours in self.pairs}
        interpreter = Interpreter(
            twins | {id(theirs): ours for theirs, ours in present if id(theirs) in twins}
        )
        function, drawn = self.code, _random_state()
        try:
            with trace.undone_on_error() if (trace := core.tracing.active()) else nullcontext():
                result = interpreter.call(function, *args, **kwargs)
        except (TypeError, RuntimeError, AssertionError):
            if not pin_all_sizes():
                raise
            result = interpreter.call(function, *args, **kwargs)  # some code takes only plain integers
        if _random_state() != drawn:
            varies("draws from NumPy's or Python's random numbers")
        if core.is_grad_enabled():
            _require_own_memory(interpreter.read.values())
        return result, interpreter

    def settings(self) -> object:
        return settings_of(self.code)

    def watched(self) -> Any:
        return unobserved(self, Source.settings, self.name)


class TorchFunction:
    """A function of PyTorch's tensors, as one of schuss's."""

    def __init__(self, source: Source, model: "TorchModule | None" = None) -> None:
        """It may call parts of the `model`'s original, which are then in that one's modes."""
        self.source, self.model, self.__name__ = source, model, source.name
        with suppress(ValueError):  # `fit` counts a transform's parameters
            self.__signature__ = inspect.signature(source.code)

    def __repr__(self) -> str:
        return f"from_torch({self.__name__})"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.source.watched(), self.model._lending_modes() if self.model is not None else nullcontext():
            return self.source.run(args, kwargs)[0]


class TorchModule(nn.Module):
    """It has a child for each of the original's, and its own parameters, buffers and modes."""

    def __init__(self, module: Any, pairs: Pairs, twin: Callable[[Any], Any]) -> None:
        self._source = Source(module, pairs)
        for name, parameter in module._parameters.items():
            vars(self)[name] = None if parameter is None else twin(parameter)
        for name, buffer in module._buffers.items():
            if buffer is not None and is_dense(buffer):
                self.register_buffer(name, twin(buffer), name not in module._non_persistent_buffers_set)
        for name, child in module._modules.items():
            vars(self)[name] = None if child is None else twin(child)
        self.training = module.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self._source.watched(), self._lending_modes() as pairs, _hooks_routed(pairs[1:]):
            present = [pair for ours, _ in pairs for pair in ours._present_pairs()]
            held = [(theirs, _tensors_of(theirs)) for _, theirs in pairs]
            try:
                result, interpreter = self._source.run(args, kwargs, present)
                for theirs, before in held:
                    _follow_assignments(theirs, before, interpreter)
            except BaseException:
                for theirs, before in held:
                    theirs._buffers.update({name: before.get(name) for name in theirs._buffers})
                raise
        return result

    def train(self, mode: bool = True) -> Self:
        """The original may have its own idea of that, such as to leave a part in evaluation mode."""
        with unobserved(), self._lending_modes() as pairs:
            self._source.code.train(mode)
            for ours, theirs in pairs:
                if ours.training != theirs.training:
                    ours.training = theirs.training
        return self

    @property
    def min_batch(self) -> int:
        own = isinstance(self._source.code, _BatchNorm) and self._uses_batch()
        return max(1 + own, super().min_batch)

    def _uses_batch(self) -> bool:
        weights = list(self.parameters(recurse=False))
        is_frozen = bool(weights) and not any(weight.requires_grad for weight in weights)
        return self.training and not (is_frozen and holds_frozen())

    def _get_name(self) -> str:
        return type(self._source.code).__name__

    def extra_repr(self) -> str:
        return str(self._source.code.extra_repr())

    def _present_pairs(self) -> Pairs:
        """Its tensors may have been replaced, as by `functional_call`. Its layers may not."""
        theirs, own = self._source.code, namespace_of(self)
        for name, child in theirs._modules.items():
            if (
                child is not None
                and getattr(getattr(own.get(name), "_source", None), "code", None) is not child
            ):
                raise ValueError(f"`{name}` was replaced after `from_torch`. Change PyTorch's module first.")
        if core.is_grad_enabled() and (theirs._backward_hooks or theirs._backward_pre_hooks):
            raise NotImplementedError(
                f"{self._get_name()} has a backward hook, which would not be called. One on a tensor would."
            )
        tensors = theirs._parameters | theirs._buffers
        return [(x, own[name]) for name, x in tensors.items() if x is not None and own.get(name) is not None]

    @contextmanager
    def _lending_modes(self) -> Iterator[list[tuple["TorchModule", Any]]]:
        """Each module with its original, which gets its own mode back afterwards."""
        pairs = [(ours, ours._source.code) for ours in self.modules() if isinstance(ours, TorchModule)]
        flags = [theirs.training for _, theirs in pairs]
        try:
            for ours, theirs in pairs:
                theirs.training = ours._uses_batch() if isinstance(theirs, _BatchNorm) else ours.training
            yield pairs
        finally:
            for (_, theirs), flag in zip(pairs, flags, strict=True):
                theirs.training = flag


def from_torch(module: Any) -> Any:
    """A schuss module that computes what the `torch.nn.Module` does, on copies of its tensors, by its keys.

    A function of PyTorch's tensors, such as a loss, gives a function of schuss's.
    """
    if isinstance(module, torch.nn.Module):
        return mirrored(module, [])
    if not callable(module) or isinstance(module, type | nn.Module):
        raise TypeError(f"`from_torch` takes a module or a function of PyTorch's, not {module!r}.")
    return TorchFunction(Source(module, []))


def view_of(module: Any) -> TorchModule:
    """As `from_torch`, but on the module's own memory, and the same one for as long as that stays."""
    tensors = [x for x in (*module.parameters(), *module.buffers()) if is_dense(x)]
    key: list[object] = [*map(id, module.modules())]
    key += [(id(x), _aligned(x).data_ptr(), x.shape, x.stride(), x.dtype, x.requires_grad) for x in tensors]
    if any(tensor.device.type != "cpu" for tensor in tensors):
        return mirrored(module, [])
    kept = vars(module).get(_VIEWS)
    if kept is None or kept.key != key:
        kept = vars(module)[_VIEWS] = _KeptView(key, mirrored(module, [], core.from_numpy))
    view: TorchModule = kept.view
    return view


class _KeptView:
    """Lives and dies with the module, whose copies and pickles get None for it."""

    __slots__ = ("key", "view")

    def __init__(self, key: object, view: TorchModule) -> None:
        self.key, self.view = key, view

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def mirrored(module: Any, pairs: Pairs, converted: Callable[[Any], Tensor] = core.tensor) -> TorchModule:
    """Adds to `pairs` the tensors that are not there yet."""
    twins: dict[int, Any] = {id(theirs): ours for theirs, ours in pairs}  # so that what is tied stays tied
    mirror: TorchModule = _twin(twins, pairs, converted, module)
    return mirror


def _twin(twins: dict[int, Any], pairs: Pairs, converted: Callable[[Any], Tensor], theirs: Any) -> Any:
    if id(theirs) not in twins:
        if isinstance(theirs, torch.jit.ScriptModule):
            raise TypeError("schuss runs a module's Python. Pass the module that TorchScript was made from.")
        if isinstance(theirs, torch.nn.Module):
            twins[id(theirs)] = TorchModule(theirs, pairs, partial(_twin, twins, pairs, converted))
        elif torch.nn.parameter.is_lazy(theirs):
            raise ValueError(
                "The module has lazy parameters. Call it on one batch first, to give them shapes."
            )
        else:
            twins[id(theirs)] = _like(theirs, converted(array_of(_aligned(theirs))), pairs)
            pairs.append((theirs, twins[id(theirs)]))
    return twins[id(theirs)]


def _like(theirs: Any, values: Tensor, pairs: Pairs) -> Tensor:
    """A buffer's twin, or a parameter's with its hooks."""
    if not isinstance(theirs, torch.nn.Parameter):
        return values
    ours = nn.Parameter(values)
    for hook in (theirs._backward_hooks or {}).values():
        ours.register_hook(TorchFunction(Source(hook, pairs)))
    for hook in (theirs._post_accumulate_grad_hooks or {}).values():
        ours.register_post_accumulate_grad_hook(TorchFunction(Source(hook, pairs)))
    return ours.requires_grad_(theirs.requires_grad)


def _require_own_memory(tensors: Iterable[Any]) -> None:
    """Tensors that share memory change together in PyTorch, and their twins would not."""
    by_storage: dict[int, list[Any]] = {}
    for x in tensors:
        if is_dense(x) and x.is_cpu:
            by_storage.setdefault(x.untyped_storage().data_ptr(), []).append(x)
    for group in by_storage.values():
        for x, y in pairwise(sorted(group, key=torch.Tensor.data_ptr)):
            if (x.requires_grad or y.requires_grad) and np.shares_memory(array_of(x), array_of(y)):
                raise NotImplementedError(
                    f"Two tensors of shapes {tuple(x.shape)} and {tuple(y.shape)} share memory, and one is "
                    "trained. To tie them, use the one parameter in both places. Otherwise clone one."
                )


def _aligned(tensor: Any) -> Any:
    """One in a mapped file may lie at any byte, where schuss could not share it."""
    if tensor.data_ptr() % tensor.element_size():
        tensor.data = tensor.data.clone()
    return tensor


def _tensors_of(module: Any) -> dict[str, Any]:
    return {name: x for name, x in (vars(module) | module._buffers).items() if isinstance(x, torch.Tensor)}


def _follow_assignments(module: Any, before: dict[str, Any], interpreter: Interpreter) -> None:
    """`self.mean = 0.9 * self.mean + ...` is a write to a buffer's twin. In another attribute it is state."""
    for name, new in _tensors_of(module).items():
        if (old := before.get(name)) is new or old is None:
            continue
        is_buffer = name in module._buffers
        if is_buffer and id(old) in interpreter.twins and (old.shape, old.dtype) == (new.shape, new.dtype):
            core.no_grad()(interpreter.value_of(old).copy_)(interpreter.value_of(new))
            module._buffers[name] = old
        elif is_buffer and id(old) in interpreter.twins and name not in module._non_persistent_buffers_set:
            raise NotImplementedError(
                f"The buffer `{name}` changes its shape or type, which only one that is not persistent may."
            )
        elif id(old) in interpreter.read:
            varies(f"carries `{name}` from call to call")


@contextmanager
def _hooks_routed(pairs: list[tuple[TorchModule, Any]]) -> Iterator[None]:
    """An original whose mirror has hooks is called through that, as `summary` needs."""
    hooked = [(ours, theirs) for ours, theirs in pairs if ours._hooks and "forward" not in vars(theirs)]
    for ours, theirs in hooked:
        vars(theirs)["forward"] = partial(_through_hooks, ours, theirs.forward)
    try:
        yield
    finally:
        for _, theirs in hooked:
            del vars(theirs)["forward"]


def _through_hooks(ours: TorchModule, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    interpreter = current_interpreter()
    output = forward(*args, **kwargs)
    shown = mapped(interpreter.value_of, (args, plain(output)))
    for handle in ours._hooks:
        if handle.event != "forward" or handle.with_kwargs or handle.hook(ours, *shown) is not None:
            raise NotImplementedError(
                "Here a hook may only look at results. Register any other on PyTorch's own module."
            )
    return output


def _random_state() -> object:
    return pickle.dumps(np.random.get_state()), random.getstate()
