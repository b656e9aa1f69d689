"""Training a weight through a function of it: `layer.weight` becomes `f(original)`."""

from dataclasses import dataclass
from typing import Any

from schuss import core
from schuss.core import Tensor
from schuss.nn.containers import ModuleDict, ModuleList
from schuss.nn.module import Module, Parameter
from schuss.nn.utils.derived import M, derive, plain_type, underive


def _inverted(function: Module, value: Any) -> Any:
    """Without a `right_inverse`, the original starts as the tensor was."""
    with core.no_grad():
        return function.right_inverse(value) if hasattr(function, "right_inverse") else value


class ParametrizationList(ModuleList):
    """The functions of one tensor in turn, and what the first takes: `original`, or `original0` and so on."""

    def __init__(self, function: Module, tensor: Tensor) -> None:
        super().__init__([function])
        start = _inverted(function, tensor)
        if isinstance(start, Tensor):
            tensor.data = start  # the same object, which an optimiser may hold
            originals = {"original": tensor}
        else:
            originals = {f"original{place}": _like(tensor, part) for place, part in enumerate(start)}
        for name, original in originals.items():
            _register(self, name, original)

    def _originals(self) -> list[Tensor]:
        return list(self._members(Tensor).values())

    def forward(self) -> Any:
        first, *rest = self
        value = first(*self._originals())
        for function in rest:
            value = function(value)
        return value

    def right_inverse(self, value: Any) -> None:
        for function in reversed(self):
            if not hasattr(function, "right_inverse"):
                raise RuntimeError(
                    f"{type(function).__name__} has no right_inverse, so it cannot be assigned to."
                )
            value = _inverted(function, value)
        for original, part in zip(
            self._originals(), [value] if isinstance(value, Tensor) else value, strict=True
        ):
            original.detach().copy_(part.detach())


def _like(tensor: Tensor, value: Tensor) -> Tensor:
    return Parameter(value, tensor.requires_grad) if isinstance(tensor, Parameter) else value.detach()


def _register(module: Module, name: str, tensor: Tensor) -> None:
    if isinstance(tensor, Parameter):
        module.register_parameter(name, tensor)
    else:
        module.register_buffer(name, tensor)


@dataclass(frozen=True)
class _Parametrized:
    name: str

    def value(self, module: Any) -> Any:
        return module.parametrizations[self.name]()

    def assign(self, module: Any, value: Tensor) -> None:
        module.parametrizations[self.name].right_inverse(value)


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    lists = getattr(module, "parametrizations", ())
    return bool(lists) if tensor_name is None else tensor_name in lists


def register_parametrization(
    module: M, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> M:
    """Unless `unsafe`, the function is run once, and must keep the tensor's shape and type."""
    owner: Any = module
    parametrization.train(module.training)
    is_further = is_parametrized(module, tensor_name)
    if not (is_further or tensor_name in module._parameters or tensor_name in module._buffers):
        raise ValueError(f"{type(module).__name__} has no parameter or buffer named {tensor_name!r}.")
    before = getattr(module, tensor_name)
    wanted = before.shape, before.dtype
    functions = None if is_further else ParametrizationList(parametrization, before)
    if not unsafe:
        after = parametrization(before) if functions is None else functions()
        if (after.shape, after.dtype) != wanted:
            raise ValueError(
                f"The parametrisation turns shape {wanted[0]} of {wanted[1]} into {after.shape} of "
                f"{after.dtype}. Pass unsafe=True if that is meant."
            )
    if functions is None:
        owner.parametrizations[tensor_name].append(parametrization)
        return module
    if not is_parametrized(module):
        owner.parametrizations = ModuleDict()
    owner.parametrizations[tensor_name] = functions
    derive(module, tensor_name, _Parametrized(tensor_name))
    return module


def remove_parametrizations(module: M, tensor_name: str, leave_parametrized: bool = True) -> M:
    """Make it a plain tensor again, with its present value or else with the original's."""
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"{type(module).__name__}.{tensor_name} is not parametrised.")
    owner: Any = module
    tensor, *others = owner.parametrizations[tensor_name]._originals()
    if others and not leave_parametrized:
        raise ValueError(
            f"{tensor_name} is made of several tensors, so it has no one original to go back to."
        )
    if others:
        tensor = _like(tensor, getattr(module, tensor_name))
    elif leave_parametrized:
        tensor.data = getattr(module, tensor_name).detach()
    del owner.parametrizations[tensor_name]
    if not owner.parametrizations:
        del owner.parametrizations
    underive(module, tensor_name)
    _register(module, tensor_name, tensor)
    return module


type_before_parametrizations = plain_type
