"""PyTorch's older spelling of weight normalisation, whose tensors the layer itself holds."""

from schuss.core import Tensor
from schuss.nn.module import Module, Parameter
from schuss.nn.utils.derived import M, Suffixed, derive
from schuss.nn.utils.parametrizations import WeightNorm


class _ByMagnitude(Suffixed):
    suffixes = ("g", "v")

    def __init__(self, module: Module, name: str, dim: int | None) -> None:
        super().__init__(module, name)
        self.formula = WeightNorm(dim)

    def normalized(self, module: Module) -> Tensor:
        return self.formula.forward(*self.parts(module))

    value = normalized


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Train a weight's magnitude `weight_g` and its direction `weight_v` apart."""
    derivation, weight = _ByMagnitude(module, name, dim), getattr(module, name)
    for suffix, part in zip(derivation.suffixes, derivation.formula.right_inverse(weight), strict=True):
        module.register_parameter(f"{name}_{suffix}", Parameter(part))
    derive(module, name, derivation)
    return module


remove_weight_norm = _ByMagnitude.remove
