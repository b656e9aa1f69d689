"""The layers of designs.py in JAX, with channels last."""

from collections.abc import Sequence
from itertools import count

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from designs import Layer

Params = dict[int, Array]

PLAIN = {
    "ReLU": jax.nn.relu,
    "LeakyReLU": jax.nn.leaky_relu,
    "ELU": jax.nn.elu,
    "GELU": lambda x, approximate: jax.nn.gelu(x, approximate == "tanh"),
    "SiLU": jax.nn.silu,
    "Sigmoid": jax.nn.sigmoid,
    "Tanh": jnp.tanh,
    "Flatten": lambda x: x.reshape(len(x), -1),
    "MeanOfTokens": lambda x: x.mean(1),
    "AdaptiveAvgPool": lambda x, _side: x.mean(range(1, x.ndim - 1)),
    "MaxPool": lambda x, size: windows(x, size).max(range(2, 2 * x.ndim - 2, 2)),
    "AvgPool": lambda x, size: windows(x, size).mean(range(2, 2 * x.ndim - 2, 2)),
}


def windows(x: Array, size: int) -> Array:
    """Pooling by a reshape: on a CPU its gradient is much faster than that of `reduce_window`."""
    counts = [side // size for side in x.shape[1:-1]]
    whole = x[:, *(slice(number * size) for number in counts)]
    return whole.reshape(len(x), *(side for number in counts for side in (number, size)), x.shape[-1])


class Network:
    """One forward pass. It creates whatever is missing from `params`, so a first pass also initialises.

    A layer's method is its name in lower case. Batch norm keeps no running statistics, which saves time.
    """

    def __init__(self, params: Params, key: Array, dtype: str) -> None:
        self.params, self.key, self.dtype, self.numbers = params, key, dtype, count()

    def __call__(self, x: Array, layers: Sequence[Layer]) -> Array:
        for name, args, options in layers:
            name = name.removesuffix("1d").removesuffix("2d")
            x = (PLAIN.get(name) or getattr(self, name.lower()))(x, *args, **options)
        return x

    def param(self, *shape: int, std: float = 0.0, mean: float = 0.0) -> Array:
        number = next(self.numbers)
        if number not in self.params:
            self.params[number] = np.random.default_rng(number).normal(mean, std, shape).astype(self.dtype)
        return jnp.asarray(self.params[number], self.dtype)

    def linear(self, x: Array, inputs: int, width: int) -> Array:
        rows = x.reshape(-1, inputs)  # XLA's CPU products are much faster in two dimensions
        weight = self.param(inputs, width, std=inputs**-0.5)
        return (rows @ weight + self.param(width)).reshape(*x.shape[:-1], width)

    def conv(
        self,
        x: Array,
        inputs: int,
        width: int,
        taps: int,
        stride: int = 1,
        padding: int = 0,
        bias: bool = True,
    ) -> Array:
        axes = x.ndim - 2
        kernel = self.param(*[taps] * axes, inputs, width, std=(taps**axes * inputs) ** -0.5)
        layout = ("NHWC", "HWIO", "NHWC") if axes == 2 else ("NWC", "WIO", "NWC")
        x = jax.lax.conv_general_dilated(
            x, kernel, [stride] * axes, [(padding, padding)] * axes, dimension_numbers=layout
        )
        return x + self.param(width) if bias else x

    def batchnorm(self, x: Array, width: int) -> Array:
        axes = tuple(range(x.ndim - 1))
        return jax.nn.standardize(x, axes) * self.param(width, mean=1.0) + self.param(width)

    def layernorm(self, x: Array, width: int) -> Array:
        return jax.nn.standardize(x, -1) * self.param(width, mean=1.0) + self.param(width)

    def rmsnorm(self, x: Array, width: int) -> Array:
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-7) * self.param(width, mean=1.0)

    def dropout(self, x: Array, share: float) -> Array:
        self.key, key = jax.random.split(self.key)
        return jnp.where(jax.random.bernoulli(key, 1 - share, x.shape), x / (1 - share), 0)

    def embedding(self, tokens: Array, vocabulary: int, width: int) -> Array:
        return self.param(vocabulary, width, std=1.0)[tokens]

    def positions(self, x: Array, length: int, width: int) -> Array:
        return x + self.param(length, width)

    def attention(self, x: Array, width: int, heads: int, causal: bool) -> Array:
        q, k, v = (
            self.linear(x, width, 3 * width).reshape(*x.shape[:2], 3, heads, -1).transpose(2, 0, 3, 1, 4)
        )
        scores = q @ k.mT * (width // heads) ** -0.5
        if causal:
            scores = jnp.where(np.tri(x.shape[1], dtype=bool), scores, -1e30)
        return self.linear((jax.nn.softmax(scores) @ v).swapaxes(1, 2).reshape(x.shape), width, width)

    def skip(self, x: Array, *body: Layer) -> Array:
        return x + self(x, body)

    def laplacian(self, x: Array, *body: Layer) -> Array:
        """Forward mode twice along each axis, which beats reverse mode and `jet` by about a tenth."""
        first = next(self.numbers)

        def field(x: Array) -> Array:
            self.numbers = count(first)  # every evaluation uses the same weights
            return self(x, body)

        def curvature(axis: int) -> Array:
            direction = jnp.zeros_like(x).at[:, axis].set(1)
            return jax.jvp(lambda x: jax.jvp(field, [x], [direction])[1], [x], [direction])[1]

        return sum(map(curvature, range(x.shape[1])))
