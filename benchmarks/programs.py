"""Everyday PyTorch programs beyond dense layers and plain convolutions, written once for both libraries.

Each function takes the library and its sizes, and gives a `Program`. A name such as `lstm:65,96,2,80,24`
gives other sizes, in the order of the function's parameters.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

rng = np.random.default_rng(0)


class Program(NamedTuple):
    model: Any
    batches: list[tuple[np.ndarray, ...]]
    loss: Callable[..., Any]  # of one batch's tensors
    sgd: bool = False  # otherwise Adam


def floats(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def lstm(
    lib: ModuleType, vocab: int = 65, width: int = 128, layers: int = 2, length: int = 100, batch: int = 32
) -> Program:
    """A character model."""
    nn = lib.nn
    m = nn.ModuleList([nn.Embedding(vocab, width), nn.LSTM(width, width, layers), nn.Linear(width, vocab)])

    def loss(x: Any, y: Any) -> Any:
        return nn.functional.cross_entropy(m[2](m[1](m[0](x))[0]).flatten(0, 1), y.flatten())

    return Program(m, [tuple(rng.integers(vocab, size=(2, length, batch))) for _ in range(2)], loss)


def gru(lib: ModuleType, inputs: int = 6, width: int = 32, length: int = 1000, batch: int = 16) -> Program:
    """A sensor's long signal to one number."""
    nn = lib.nn
    m = nn.ModuleList([nn.GRU(inputs, width), nn.Linear(width, 1)])
    return Program(
        m,
        [(floats(length, batch, inputs), floats(batch, 1)) for _ in range(2)],
        lambda x, y: nn.functional.mse_loss(m[1](m[0](x)[1][0]), y),
    )


def ode(
    lib: ModuleType, state: int = 4, width: int = 48, steps: int = 100, batch: int = 32, scan: bool = False
) -> Program:
    """A neural differential equation, solved by a plain Python loop of Runge-Kutta steps."""
    nn, h = lib.nn, 1 / steps
    f = nn.Sequential(nn.Linear(state, width), nn.Tanh(), nn.Linear(width, state))

    def advanced(z: Any) -> Any:
        a = f(z)
        b = f(z + h / 2 * a)
        c = f(z + h / 2 * b)
        return z + h / 6 * (a + 2 * b + 2 * c + f(z + h * c))

    def loss(z: Any, y: Any) -> Any:
        if scan:
            path = lib.scan(lambda z, _: (advanced(z),) * 2, z, length=steps)[1]
        else:
            path = lib.stack([z := advanced(z) for _ in range(steps)])
        return nn.functional.mse_loss(path, y)

    return Program(f, [(floats(batch, state), floats(steps, batch, state)) for _ in range(2)], loss)


def ode_scan(lib: ModuleType, *sizes: int) -> Program:
    """The same with `scan`, which PyTorch lacks."""
    return ode(lib, *sizes, scan=lib.__name__ == "schuss")


def packed(
    lib: ModuleType, inputs: int = 32, width: int = 64, longest: int = 100, batch: int = 32
) -> Program:
    """A bidirectional LSTM on rows of random lengths, each batch padded to its longest."""
    nn = lib.nn
    m = nn.ModuleList([nn.LSTM(inputs, width, batch_first=True, bidirectional=True), nn.Linear(2 * width, 4)])

    def loss(x: Any, lengths: Any, y: Any) -> Any:
        rows = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        h = m[0](rows)[1][0]
        return nn.functional.cross_entropy(m[1](lib.cat([h[0], h[1]], 1)), y)

    drawn = rng.integers(1, longest + 1, (20, batch))
    return Program(m, [(floats(batch, n.max(), inputs), n, rng.integers(4, size=batch)) for n in drawn], loss)


def lengths(
    lib: ModuleType, vocab: int = 2000, width: int = 64, longest: int = 120, batch: int = 16
) -> Program:
    """A text classifier whose every batch is padded to its own longest row: 60 different lengths."""
    nn = lib.nn
    layer = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.0, batch_first=True)
    m = nn.ModuleList([nn.Embedding(vocab, width), layer, nn.Linear(width, 4)])
    sizes = rng.permutation(np.arange(longest - 59, longest + 1))
    return Program(
        m,
        [(rng.integers(vocab, size=(batch, n)), rng.integers(4, size=batch)) for n in sizes],
        lambda x, y: nn.functional.cross_entropy(m[2](m[1](m[0](x)).mean(1)), y),
    )


def ratings(
    lib: ModuleType, users: int = 500_000, items: int = 50_000, width: int = 32, batch: int = 512
) -> Program:
    """Matrix factorisation under plain SGD. PyTorch gets its sparse gradients."""
    options = {"sparse": True} if lib.__name__ == "torch" else {}
    m = lib.nn.ModuleList([lib.nn.Embedding(n, width, **options) for n in (users, items)])
    batches = [
        (rng.integers(users, size=batch), rng.integers(items, size=batch), floats(batch)) for _ in range(50)
    ]
    return Program(
        m, batches, lambda u, i, y: lib.nn.functional.mse_loss((m[0](u) * m[1](i)).sum(1), y), sgd=True
    )


def graph(
    lib: ModuleType, nodes: int = 10_000, edges: int = 100_000, width: int = 64, csr: bool = False
) -> Program:
    """Two rounds of message passing over a list of edges."""
    nn = lib.nn
    m = nn.ModuleList([nn.Linear(width, width), nn.Linear(width, width), nn.Linear(width, 7)])

    def gathered(h: Any, source: Any, target: Any) -> Any:
        return lib.zeros(nodes, width).scatter_add(
            0, target[:, None].expand(edges, width), h.index_select(0, source)
        )

    ends = rng.integers(nodes, size=(2, edges))
    passed = _by_csr(lib, ends, nodes) if csr else gathered

    def loss(h: Any, source: Any, target: Any, y: Any) -> Any:
        for layer in list(m)[:2]:
            h = passed(layer(h), source, target).mul(0.1).relu()
        return nn.functional.cross_entropy(m[2](h), y)

    return Program(m, [(floats(nodes, width), *ends, rng.integers(7, size=nodes))], loss)


def graph_csr(lib: ModuleType, *sizes: int) -> Program:
    """The same as a fixed sparse matrix, which is PyTorch's fastest way."""
    return graph(lib, *sizes, csr=True)


def _by_csr(lib: ModuleType, ends: np.ndarray, nodes: int) -> Callable[..., Any]:
    """PyTorch would transpose the matrix again in every backward pass, so it gets both forms."""
    ones = lib.ones(ends.shape[1])
    matrix, transposed = (
        lib.sparse_coo_tensor(lib.from_numpy(pairs.copy()), ones, (nodes, nodes)).to_sparse_csr()
        for pairs in (ends[::-1], ends)
    )
    if lib.__name__ == "schuss":
        return lambda h, *_: matrix @ h

    class Product(lib.autograd.Function):
        forward = staticmethod(lambda _, h: matrix @ h)
        backward = staticmethod(lambda _, g: transposed @ g)

    return lambda h, *_: Product.apply(h)


def mobile(lib: ModuleType, side: int = 64, channels: int = 16, batch: int = 16) -> Program:
    """Inverted residual blocks: depthwise convolutions, batch norm, and squeeze and excitation."""
    nn = lib.nn

    def unit(a: int, b: int, size: int = 1, stride: int = 1, groups: int = 1) -> list[Any]:
        return [
            nn.Conv2d(a, b, size, stride, size // 2, groups=groups, bias=False),
            nn.BatchNorm2d(b),
            nn.SiLU(),
        ]

    class Block(nn.Module):
        def __init__(self, a: int, b: int, size: int, stride: int) -> None:
            super().__init__()
            self.wide = nn.Sequential(*unit(a, 4 * a), *unit(4 * a, 4 * a, size, stride, 4 * a))
            self.gate = nn.Sequential(
                nn.AdaptiveAvgPool2d(1),
                nn.Conv2d(4 * a, a, 1),
                nn.ReLU(),
                nn.Conv2d(a, 4 * a, 1),
                nn.Sigmoid(),
            )
            self.narrow, self.skip = nn.Sequential(*unit(4 * a, b)[:2]), stride == 1

        def forward(self, x: Any) -> Any:
            h = self.wide(x)
            h = self.narrow(h * self.gate(h))
            return x + h if self.skip else h

    c = channels
    blocks = [
        Block(*b)
        for b in (
            (c, c, 3, 1),
            (c, 2 * c, 3, 2),
            (2 * c, 2 * c, 5, 1),
            (2 * c, 3 * c, 5, 2),
            (3 * c, 3 * c, 3, 1),
        )
    ]
    m = nn.Sequential(*unit(3, c, 3, 2), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3 * c, 10))
    return Program(
        m,
        [(floats(batch, 3, side, side), rng.integers(10, size=batch)) for _ in range(2)],
        lambda x, y: nn.functional.cross_entropy(m(x), y),
    )


def unet(lib: ModuleType, side: int = 32, channels: int = 16, batch: int = 16) -> Program:
    """A denoiser: group norm, transposed convolutions and skip connections."""
    nn, c = lib.nn, channels

    def block(a: int, b: int) -> Any:
        return nn.Sequential(
            nn.Conv2d(a, b, 3, padding=1),
            nn.GroupNorm(4, b),
            nn.SiLU(),
            nn.Conv2d(b, b, 3, padding=1),
            nn.SiLU(),
        )

    m = nn.ModuleList(
        [
            block(1, c),
            block(c, 2 * c),
            block(2 * c, 4 * c),
            nn.ConvTranspose2d(4 * c, 2 * c, 2, 2),
            block(4 * c, 2 * c),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            block(3 * c, c),
            nn.Conv2d(c, 1, 1),
        ]
    )

    def loss(x: Any, y: Any) -> Any:
        fine = m[0](x)
        middle = m[1](nn.functional.max_pool2d(fine, 2))
        middle = m[4](lib.cat([middle, m[3](m[2](nn.functional.max_pool2d(middle, 2)))], 1))
        return nn.functional.mse_loss(m[7](m[6](lib.cat([fine, m[5](middle)], 1))), y)

    return Program(m, [(floats(batch, 1, side, side), floats(batch, 1, side, side)) for _ in range(2)], loss)


def attention(
    lib: ModuleType, length: int = 2048, width: int = 64, heads: int = 4, batch: int = 2
) -> Program:
    """One encoder layer over a long sequence, with no causal mask."""
    nn = lib.nn
    m = nn.TransformerEncoderLayer(width, heads, 2 * width, dropout=0.0, batch_first=True)
    return Program(
        m,
        [(floats(batch, length, width), floats(batch, length, width))],
        lambda x, y: nn.functional.mse_loss(m(x), y),
    )


def words(lib: ModuleType, vocab: int = 30_000, width: int = 64, tokens: int = 1024) -> Program:
    """A language model's two ends: an embedding, and a softmax over a real vocabulary."""
    nn = lib.nn
    m = nn.Sequential(nn.Embedding(vocab, width), nn.LayerNorm(width), nn.Linear(width, vocab))
    return Program(
        m,
        [tuple(rng.integers(vocab, size=(2, tokens))) for _ in range(2)],
        lambda x, y: nn.functional.cross_entropy(m(x), y),
    )


def encoder(lib: ModuleType, width: int = 384, layers: int = 6, length: int = 64, batch: int = 8) -> Program:
    """The body of a small pretrained text encoder, as in fine-tuning."""
    nn = lib.nn
    m = nn.Sequential(
        *[
            nn.TransformerEncoderLayer(width, width // 32, 4 * width, activation="gelu", batch_first=True)
            for _ in range(layers)
        ]
    )
    return Program(
        m,
        [(floats(batch, length, width), floats(batch, width))],
        lambda x, y: nn.functional.mse_loss(m(x).mean(1), y),
    )


PROGRAMS = {
    f.__name__: f
    for f in (
        lstm,
        gru,
        ode,
        ode_scan,
        packed,
        lengths,
        ratings,
        graph,
        graph_csr,
        mobile,
        unet,
        attention,
        words,
        encoder,
    )
}
