"""A workload's model, optimiser and loss, for any library with PyTorch's names."""

from functools import cache
from types import ModuleType
from typing import Any

from designs import Layer
from workloads import MOMENTUM, RATE, Workload


def network(lib: ModuleType, workload: Workload) -> Any:
    model = lib.nn.Sequential(*(build(lib, layer) for layer in workload.design.layers))
    return model.double() if workload.design.dtype == "float64" else model


def optimizer(lib: ModuleType, workload: Workload, model: Any, **options: Any) -> Any:
    if workload.optimizer == "SGD":
        options["momentum"] = MOMENTUM
    return getattr(lib.optim, workload.optimizer)(model.parameters(), RATE, **options)


def loss(lib: ModuleType, workload: Workload) -> Any:
    if workload.design.per_token:
        return lambda logits, labels: cross_entropy(lib, logits, labels)
    return getattr(lib.nn.functional, workload.design.loss)


def cross_entropy(lib: ModuleType, logits: Any, labels: Any) -> Any:
    return lib.nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


def build(lib: ModuleType, layer: Layer) -> Any:
    module = own_modules(lib).get(layer.name) or getattr(lib.nn, layer.name)
    return module(
        *(build(lib, arg) if isinstance(arg, Layer) else arg for arg in layer.args), **layer.options
    )


@cache
def own_modules(lib: ModuleType) -> dict[str, type]:
    nn = lib.nn

    class Skip(nn.Sequential):
        def forward(self, x: Any) -> Any:
            return x + super().forward(x)

    class Positions(nn.Module):
        def __init__(self, length: int, width: int) -> None:
            super().__init__()
            self.position = nn.Parameter(lib.zeros(length, width))

        def forward(self, x: Any) -> Any:
            return x + self.position

    class Attention(nn.Module):
        def __init__(self, width: int, heads: int, causal: bool) -> None:
            super().__init__()
            self.heads, self.causal = heads, causal
            self.qkv = nn.Linear(width, 3 * width)
            self.out = nn.Linear(width, width)

        def forward(self, x: Any) -> Any:
            q, k, v = self.qkv(x).reshape(*x.shape[:2], 3, self.heads, -1).permute(2, 0, 3, 1, 4)
            mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
            return self.out(mixed.transpose(1, 2).reshape(x.shape))

    class MeanOfTokens(nn.Module):
        def forward(self, x: Any) -> Any:
            return x.mean(1)

    class Laplacian(nn.Sequential):
        def forward(self, x: Any) -> Any:
            x = x.detach().requires_grad_()

            def derivative(values: Any) -> Any:
                return lib.autograd.grad(values.sum(), x, create_graph=True)[0]

            slope = derivative(super().forward(x))
            return sum(derivative(slope[:, axis])[:, axis, None] for axis in range(x.shape[1]))

    return {module.__name__: module for module in (Skip, Positions, Attention, MeanOfTokens, Laplacian)}
