"""PyTorch's older spelling of weight and spectral normalisation, whose tensors the layer itself holds."""

from typing import Any, TypeVar

from schuss.core import Tensor
from schuss.core.autograd.hooks import HookHandle
from schuss.nn.module import Module, Parameter
from schuss.nn.utils.derived import derivations, derive, underive
from schuss.nn.utils.parametrizations import PowerIteration, WeightNorm

M = TypeVar("M", bound=Module)


class _Normalized:
    """Stands for the parameter `name`, through tensors that have its name and a suffix."""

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


class _ByMagnitude(_Normalized):
    suffixes = ("g", "v")

    def __init__(self, module: Module, name: str, dim: int | None) -> None:
        super().__init__(module, name)
        self.formula = WeightNorm(dim)

    def normalized(self, module: Module) -> Tensor:
        return self.formula.forward(*self.parts(module))

    value = normalized


class _BySpectrum(_Normalized):
    suffixes = ("orig", "u", "v")

    def __init__(self, module: Module, name: str, iteration: PowerIteration) -> None:
        super().__init__(module, name)
        self.iteration, self.has_run = iteration, False

    def before_forward(self, module: Module, args: object) -> None:
        self.has_run = True
        if module.training:
            weight, u, v = self.parts(module)
            self.iteration.improve(self.iteration.matrix(weight.detach()).T, v, u, self.iteration.steps)

    def normalized(self, module: Module) -> Tensor:
        return self.iteration.normalized(*self.parts(module))

    def value(self, module: Module) -> Tensor:
        """Until the first call it is the original, as in PyTorch, so that `nn.init` reaches that."""
        return self.normalized(module) if self.has_run else self.parts(module)[0].detach()


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Train a weight's magnitude `weight_g` and its direction `weight_v` apart."""
    derivation, weight = _ByMagnitude(module, name, dim), getattr(module, name)
    for suffix, part in zip(derivation.suffixes, derivation.formula.right_inverse(weight), strict=True):
        module.register_parameter(f"{name}_{suffix}", Parameter(part))
    derive(module, name, derivation)
    return module


def spectral_norm(
    module: M, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> M:
    """Divide `weight_orig` by its largest singular value, whose estimate improves at each training call."""
    iteration = PowerIteration(module, n_power_iterations, eps, dim)
    derivation, weight = _BySpectrum(module, name, iteration), getattr(module, name)
    module.register_parameter(f"{name}_orig", weight)
    for suffix, vector in zip("uv", iteration.first_vectors(weight), strict=True):
        module.register_buffer(f"{name}_{suffix}", vector)
    derivation.handle = module.register_forward_pre_hook(derivation.before_forward)
    derive(module, name, derivation)
    return module


remove_weight_norm, remove_spectral_norm = _ByMagnitude.remove, _BySpectrum.remove
