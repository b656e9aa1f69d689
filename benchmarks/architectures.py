"""Seeded random architectures, of the kinds and sizes that people train on a CPU."""

from collections.abc import Callable
from dataclasses import replace
from random import Random

from designs import Design, Layer, nn

ACTIVATIONS = [
    *[nn.ReLU()] * 3,
    *(nn.GELU("none"), nn.GELU("tanh"), nn.SiLU(), nn.Tanh(), nn.Sigmoid(), nn.LeakyReLU(), nn.ELU()),
]
LOSSES = [*["cross_entropy"] * 3, "mse_loss", "huber_loss", "binary_cross_entropy_with_logits"]
OPTIMIZERS = ["Adam", "Adam", "AdamW", "SGD", "RMSprop"]


def size(random: Random, low: int, high: int) -> int:
    """Evenly spread in its logarithm, and half of the time a multiple of 8."""
    value = round(low * (high / low) ** random.random())
    return max(8, value // 8 * 8) if low >= 8 and random.random() < 0.5 else value


def dropout(random: Random) -> list[Layer]:
    return [nn.Dropout(random.choice([0.1, 0.2, 0.5]))] if random.random() < 0.3 else []


def dense_layers(random: Random, width: int, depth: int, outputs: int) -> list[Layer]:
    norm = random.choice([None, None, nn.LayerNorm, nn.BatchNorm1d, nn.RMSNorm])
    after, residual = [random.choice(ACTIVATIONS), *dropout(random)], random.random() < 0.3

    def dense(inputs: int, units: int) -> list[Layer]:
        return [nn.Linear(inputs, units), *([norm(units)] if norm else []), *after]

    layers: list[Layer] = []
    for _ in range(depth):
        units = size(random, 16, 384)
        if residual and layers:
            layers.append(nn.Skip(*dense(width, units), nn.Linear(units, width)))
        else:
            layers += dense(width, units)
            width = units
    return [*layers, nn.Linear(width, outputs)]


def perceptron(random: Random, outputs: int) -> Design:
    inputs = size(random, 4, 500)
    return Design((inputs,), dense_layers(random, inputs, random.randint(1, 5), outputs), outputs)


def embeddings(random: Random, outputs: int) -> Design:
    """Tokens whose vectors are averaged, as for a text, or laid side by side, as for a table's columns."""
    vocabulary, length, width = size(random, 50, 5000), size(random, 3, 40), size(random, 8, 48)
    join, joined = random.choice([(nn.MeanOfTokens(), width), (nn.Flatten(), length * width)])
    head = dense_layers(random, joined, random.randint(1, 2), outputs)
    return Design((length,), [nn.Embedding(vocabulary, width), join, *head], outputs, vocabulary=vocabulary)


def convolutional(random: Random, outputs: int, axes: int, side: int) -> Design:
    conv, batch_norm, max_pool, mean_pool, global_pool = (
        getattr(nn, f"{name}{axes}d")
        for name in ("Conv", "BatchNorm", "MaxPool", "AvgPool", "AdaptiveAvgPool")
    )
    activation, normalised, residual = (
        random.choice(ACTIVATIONS),
        random.random() < 0.5,
        random.random() < 0.3,
    )
    channels = random.choice([1, 3] if axes == 2 else [1, 3, 6, 12])
    row = (channels, *[side] * axes)

    def stage(inputs: int, width: int, taps: int, stride: int = 1) -> list[Layer]:
        layer = conv(inputs, width, taps, stride=stride, padding=taps // 2, bias=not normalised)
        return [layer, *([batch_norm(width)] if normalised else []), activation]

    layers: list[Layer] = []
    width = size(random, 8, 24)
    for _ in range(random.randint(2, 3)):
        taps = random.choice([3, 3, 5] if axes == 2 else [3, 5, 7, 9])
        if pool := random.choice([max_pool, max_pool, mean_pool, None]):
            layers += [*stage(channels, width, taps), pool(2)]
        else:
            layers += stage(channels, width, taps, stride=2)
        if residual:
            layers.append(nn.Skip(*stage(width, width, 3)))
        side = side // 2 if pool else (side + 1) // 2
        channels, width = width, size(random, width, 2 * width)
    pooling, features = random.choice([([global_pool(1)], channels), ([], channels * side**axes)])
    head = dense_layers(random, features, random.randint(0, 1), outputs)
    return Design(row, [*layers, *pooling, nn.Flatten(), *head], outputs)


def signals(random: Random, outputs: int) -> Design:
    return convolutional(random, outputs, axes=1, side=size(random, 48, 400))


def images(random: Random, outputs: int) -> Design:
    return convolutional(random, outputs, axes=2, side=size(random, 14, 36))


def attention(random: Random, outputs: int) -> Design:
    """A language model, or an encoder with one result for each sequence."""
    vocabulary, length, heads = size(random, 20, 400), size(random, 12, 80), random.choice([1, 2, 4])
    width, causal = heads * size(random, 8, 32), random.random() < 0.5
    norm, hidden, drop = (
        random.choice([nn.LayerNorm, nn.RMSNorm])(width),
        random.choice([2, 4]),
        dropout(random),
    )
    feed_forward = (
        nn.Linear(width, hidden * width),
        random.choice(ACTIVATIONS),
        nn.Linear(hidden * width, width),
    )
    parts = [(nn.Attention(width, heads, causal=causal), *drop), (*feed_forward, *drop)]
    if random.random() < 0.7:
        block = [nn.Skip(norm, *part) for part in parts]
    else:
        block = [layer for part in parts for layer in (nn.Skip(*part), norm)]
    layers = [nn.Embedding(vocabulary, width), nn.Positions(length, width), *block * random.randint(1, 3)]
    head = [nn.Linear(width, vocabulary)] if causal else [nn.MeanOfTokens(), nn.Linear(width, outputs)]
    outputs = vocabulary if causal else outputs
    return Design((length,), layers + head, outputs, vocabulary=vocabulary, per_token=causal)


# Each family, with its least and greatest batch size and the batches in its epoch.
PERCEPTRON = (perceptron, 8, 512, 64)
FAMILIES: list[tuple[Callable[[Random, int], Design], int, int, int]] = [
    PERCEPTRON,
    (images, 16, 96, 16),
    PERCEPTRON,
    (signals, 16, 96, 16),
    (attention, 8, 32, 16),
    (embeddings, 16, 256, 64),
]


def draw(seed: int, number: int) -> tuple[Design, int, int]:
    """An architecture, its batch size and the batches in its epoch. The families take turns."""
    random = Random(f"{seed}/{number}")
    family, least, greatest, batches = FAMILIES[number % len(FAMILIES)]
    loss = random.choice(LOSSES)
    design = family(random, size(random, 2, 30) if loss == "cross_entropy" else random.choice([1, 1, 4]))
    loss = "cross_entropy" if design.per_token else loss
    design = replace(design, loss=loss, optimizer=random.choice(OPTIMIZERS))
    return design, size(random, least, greatest), batches
