"""The workloads' models and loss, written once for any library with PyTorch's names."""

from itertools import pairwise
from types import ModuleType
from typing import Any

from workloads import MOMENTUM, RATE, Workload


def network(lib: ModuleType, workload: Workload) -> Any:
    build = {"mlp": mlp, "lenet": lenet, "resnet": resnet, "transformer": transformer}[workload.kind]
    return build(lib, *workload.dims)


def optimizer(lib: ModuleType, workload: Workload, model: Any, **options: Any) -> Any:
    if workload.online:
        return lib.optim.SGD(model.parameters(), RATE, MOMENTUM, **options)
    return lib.optim.Adam(model.parameters(), RATE, **options)


def cross_entropy(lib: ModuleType, logits: Any, labels: Any) -> Any:
    return lib.nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


def mlp(lib: ModuleType, *widths: int) -> Any:
    nn = lib.nn
    layers = [layer for shape in pairwise(widths) for layer in (nn.Linear(*shape), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def lenet(lib: ModuleType, side: int, first: int, second: int) -> Any:
    nn, last_side = lib.nn, ((side - 4) // 2 - 4) // 2
    return nn.Sequential(
        *(nn.Conv2d(1, first, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(first, second, 5), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Flatten(),
        *mlp(lib, second * last_side**2, 120, 84, 10),
    )


def resnet(lib: ModuleType, _side: int, channels: int) -> Any:
    nn = lib.nn

    class Block(nn.Module):
        def __init__(self, c: int) -> None:
            super().__init__()
            self.body = nn.Sequential(
                *(nn.Conv2d(c, c, 3, padding=1, bias=False), nn.BatchNorm2d(c), nn.ReLU()),
                *(nn.Conv2d(c, c, 3, padding=1, bias=False), nn.BatchNorm2d(c)),
            )

        def forward(self, x: Any) -> Any:
            return nn.functional.relu(x + self.body(x))

    return nn.Sequential(
        *(nn.Conv2d(3, channels, 3, padding=1), nn.ReLU(), Block(channels)),
        *(nn.Conv2d(channels, 2 * channels, 3, stride=2, padding=1), nn.ReLU(), Block(2 * channels)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * channels, 10)),
    )


def transformer(lib: ModuleType, vocabulary: int, length: int, width: int, heads: int, depth: int) -> Any:
    nn = lib.nn

    class Embed(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.token = nn.Embedding(vocabulary, width)
            self.position = nn.Parameter(lib.zeros(length, width))

        def forward(self, tokens: Any) -> Any:
            return self.token(tokens) + self.position

    class Layer(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.norm = nn.LayerNorm(width)
            self.qkv = nn.Linear(width, 3 * width)
            self.out = nn.Linear(width, width)
            self.feed_forward = nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
            )

        def forward(self, x: Any) -> Any:
            q, k, v = self.qkv(self.norm(x)).reshape(len(x), length, 3, heads, -1).permute(2, 0, 3, 1, 4)
            mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
            return x + self.feed_forward(x)

    layers = [Layer() for _ in range(depth)]
    return nn.Sequential(Embed(), *layers, nn.LayerNorm(width), nn.Linear(width, vocabulary))
