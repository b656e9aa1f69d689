"""Weight normalisation and spectral normalisation, as parametrisations."""

from functools import partial
from typing import Any

from schuss import core
from schuss.core import Tensor
from schuss.nn import options
from schuss.nn.module import Module
from schuss.nn.similarity import normalize
from schuss.nn.utils.derived import M
from schuss.nn.utils.parametrize import register_parametrization


class WeightNorm(Module):
    """`magnitude * direction / |direction|`, with a norm for each index along `dim`, or one in all."""

    def __init__(self, dim: int | None = 0) -> None:
        super().__init__()
        self.dim = -1 if dim is None else dim  # which in PyTorch means the whole tensor, too

    def _norm(self, x: Tensor) -> Tensor:
        if self.dim == -1:
            return x.norm()
        others = tuple(axis for axis in range(x.ndim) if axis != self.dim % x.ndim)
        return x.norm(2, others, keepdim=True) if others else x.abs()

    def forward(self, magnitude: Tensor, direction: Tensor) -> Tensor:
        return direction * (magnitude / self._norm(direction))

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return self._norm(weight), weight


def _rename_older_keys(name: str, module: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for place, suffix in enumerate("gv"):
        if (key := f"{prefix}{name}_{suffix}") in state:
            state[f"{prefix}parametrizations.{name}.original{place}"] = state.pop(key)


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Train a weight's magnitude and direction apart. It also loads the keys of `nn.utils.weight_norm`."""
    module.register_load_state_dict_pre_hook(partial(_rename_older_keys, name))
    return register_parametrization(module, name, WeightNorm(dim), unsafe=True)


class PowerIteration:
    """Estimates a weight's largest singular value, from vectors `u` and `v` that last between calls."""

    def __init__(self, module: Module, steps: int, eps: float, dim: int | None) -> None:
        self.steps, self.eps = options.count("spectral_norm", "n_power_iterations", steps), eps
        self.dim = int(getattr(module, "_transposed", False)) if dim is None else dim  # the outputs' axis

    def matrix(self, weight: Tensor) -> Tensor:
        return weight.movedim(self.dim, 0).reshape(weight.shape[self.dim], -1)

    def unit(self, vector: Tensor) -> Tensor:
        return normalize(vector, dim=0, eps=self.eps)

    def first_vectors(self, weight: Tensor) -> list[Tensor]:
        return [self.unit(weight.new_zeros(length).normal_()) for length in self.matrix(weight).shape]

    def improve(self, matrix: Tensor, left: Tensor, right: Tensor, steps: int) -> None:
        with core.no_grad():
            for _ in range(steps):
                left.copy_(self.unit(matrix @ right))
                right.copy_(self.unit(left @ matrix))

    def normalized(self, weight: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """With copies, since a second call may move the vectors before this one's backward pass."""
        return weight / core.dot(u.clone(), self.matrix(weight) @ v.clone())


class _SpectralNorm(Module):
    _u: Tensor
    _v: Tensor

    def __init__(self, weight: Tensor, iteration: PowerIteration) -> None:
        super().__init__()
        self.iteration = iteration
        if weight.ndim > 1:
            for name, vector in zip(("_u", "_v"), iteration.first_vectors(weight), strict=True):
                self.register_buffer(name, vector)
            iteration.improve(iteration.matrix(weight), self._u, self._v, steps=15)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return self.iteration.unit(weight)
        if self.training:
            self.iteration.improve(self.iteration.matrix(weight), self._u, self._v, self.iteration.steps)
        return self.iteration.normalized(weight, self._u, self._v)

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def spectral_norm(
    module: M, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> M:
    """Divide a weight by its largest singular value, whose estimate improves at each use in training."""
    iteration = PowerIteration(module, n_power_iterations, eps, dim)
    return register_parametrization(module, name, _SpectralNorm(getattr(module, name).detach(), iteration))
