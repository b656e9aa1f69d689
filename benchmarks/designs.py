"""Networks as plain data, which networks.py builds for schuss and PyTorch, and with_jax.py for JAX."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple


class Layer(NamedTuple):
    """A call of `torch.nn.<name>`, or of a module in networks.py. Layers among `args` are its body."""

    name: str
    args: tuple[Any, ...]
    options: dict[str, Any]


class Describer:
    def __getattr__(self, name: str) -> Any:
        return lambda *args, **options: Layer(name, args, options)


nn = Describer()


@dataclass(frozen=True)
class Design:
    row: tuple[int, ...]  # the shape of one input
    layers: list[Layer]
    outputs: int
    loss: str = "cross_entropy"  # a name in `torch.nn.functional`
    optimizer: str = ""  # a name in `torch.optim`. By default Adam, or SGD at batch size 1
    vocabulary: int = 0  # if the inputs are tokens
    per_token: bool = False  # whether each token has a target: the next one
    dtype: str = "float32"


def mlp(*widths: int) -> Design:
    layers = [layer for shape in pairwise(widths) for layer in (nn.Linear(*shape), nn.ReLU())]
    return Design(widths[:1], layers[:-1], widths[-1])


def lenet(side: int, first: int, second: int) -> Design:
    last_side = ((side - 4) // 2 - 4) // 2
    layers = [
        *(nn.Conv2d(1, first, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(first, second, 5), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Flatten(),
        *mlp(second * last_side**2, 120, 84, 10).layers,
    ]
    return Design((1, side, side), layers, 10)


def resnet(side: int, channels: int) -> Design:
    def block(c: int) -> list[Layer]:
        normalised = nn.Conv2d(c, c, 3, padding=1, bias=False), nn.BatchNorm2d(c)
        return [nn.Skip(*normalised, nn.ReLU(), *normalised), nn.ReLU()]

    layers = [
        *(nn.Conv2d(3, channels, 3, padding=1), nn.ReLU(), *block(channels)),
        *(nn.Conv2d(channels, 2 * channels, 3, stride=2, padding=1), nn.ReLU(), *block(2 * channels)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * channels, 10)),
    ]
    return Design((3, side, side), layers, 10)


def transformer(vocabulary: int, length: int, width: int, heads: int, depth: int) -> Design:
    """Pre-norm and causal, with learned positions."""
    norm = nn.LayerNorm(width)
    block = [
        nn.Skip(norm, nn.Attention(width, heads, causal=True)),
        nn.Skip(norm, nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)),
    ]
    layers = [
        *(nn.Embedding(vocabulary, width), nn.Positions(length, width)),
        *block * depth,
        *(norm, nn.Linear(width, vocabulary)),
    ]
    return Design((length,), layers, vocabulary, vocabulary=vocabulary, per_token=True)


def poisson(*widths: int) -> Design:
    """A physics-informed network: its Laplacian is fitted to the source term of Poisson's equation."""
    body = [nn.Tanh() if layer.name == "ReLU" else layer for layer in mlp(*widths, 1).layers]
    return Design(widths[:1], [nn.Laplacian(*body)], 1, loss="mse_loss", dtype="float64")
