"""PyTorch's older spelling of spectral normalisation, whose tensors the layer itself holds."""

from schuss.core import Tensor
from schuss.nn.module import Module
from schuss.nn.utils.derived import M, Suffixed, derive
from schuss.nn.utils.parametrizations import PowerIteration


class _BySpectrum(Suffixed):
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


remove_spectral_norm = _BySpectrum.remove
