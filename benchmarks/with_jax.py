"""The workloads in JAX with Optax. Modes: `jit` compiles one step, `scan` and `unroll` the whole epoch."""

from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from workloads import MOMENTUM, RATE, Trainer, Workload

Params = dict[int, Array]


class Network:
    """One forward pass. It creates whatever is missing from `params`, so a first pass also initialises."""

    def __init__(self, params: Params) -> None:
        self.params, self.numbers = params, count()

    def param(self, *shape: int, std: float = 0.0, mean: float = 0.0) -> Array:
        number = next(self.numbers)
        if number not in self.params:
            self.params[number] = np.random.default_rng(number).normal(mean, std, shape).astype(np.float32)
        return self.params[number]

    def dense(self, x: Array, width: int) -> Array:
        rows = x.reshape(-1, x.shape[-1])  # XLA's CPU products are much faster in two dimensions
        weight = self.param(x.shape[-1], width, std=x.shape[-1] ** -0.5)
        return (rows @ weight + self.param(width)).reshape(*x.shape[:-1], width)

    def conv(
        self, x: Array, c: int, size: int, pad: str = "SAME", stride: int = 1, bias: bool = True
    ) -> Array:
        kernel = self.param(size, size, x.shape[-1], c, std=(size * size * x.shape[-1]) ** -0.5)
        layout = ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, kernel, (stride, stride), pad, dimension_numbers=layout)
        return x + self.param(c) if bias else x

    def norm(self, x: Array, axis: int | tuple[int, ...]) -> Array:
        return jax.nn.standardize(x, axis) * self.param(x.shape[-1], mean=1.0) + self.param(x.shape[-1])

    def block(self, x: Array) -> Array:
        hidden = jax.nn.relu(self.norm(self.conv(x, x.shape[-1], 3, bias=False), (0, 1, 2)))
        return jax.nn.relu(x + self.norm(self.conv(hidden, x.shape[-1], 3, bias=False), (0, 1, 2)))

    def mlp(self, x: Array, _inputs: int, *widths: int) -> Array:
        for width in widths[:-1]:
            x = jax.nn.relu(self.dense(x, width))
        return self.dense(x, widths[-1])

    def lenet(self, x: Array, _side: int, *stages: int) -> Array:
        for channels in stages:
            x = jax.nn.relu(self.conv(x, channels, 5, "VALID"))
            half = x.shape[1] // 2
            x = x[:, : 2 * half, : 2 * half].reshape(len(x), half, 2, half, 2, channels).max((2, 4))
        x = x.reshape(len(x), -1)
        return self.mlp(x, x.shape[1], 120, 84, 10)

    def resnet(self, x: Array, _side: int, channels: int) -> Array:
        x = self.block(jax.nn.relu(self.conv(x, channels, 3)))
        x = self.block(jax.nn.relu(self.conv(x, 2 * channels, 3, stride=2)))
        return self.dense(x.mean((1, 2)), 10)

    def transformer(
        self, x: Array, vocabulary: int, length: int, width: int, heads: int, depth: int
    ) -> Array:
        x = jnp.asarray(self.param(vocabulary, width, std=1.0))[x] + self.param(length, width)
        for _ in range(depth):
            qkv = self.dense(self.norm(x, -1), 3 * width)
            q, k, v = qkv.reshape(len(x), length, 3, heads, -1).transpose(2, 0, 3, 1, 4)
            scores = jnp.where(np.tri(length, dtype=bool), q @ k.mT * (width // heads) ** -0.5, -1e30)
            x += self.dense((jax.nn.softmax(scores) @ v).swapaxes(1, 2).reshape(x.shape), width)
            x += self.dense(jax.nn.gelu(self.dense(self.norm(x, -1), 4 * width)), width)
        return self.dense(self.norm(x, -1), vocabulary)


def prepare(workload: Workload, mode: str) -> Trainer:
    def forward(params: Params, xb: Array) -> Array:
        return getattr(Network(params), workload.kind)(xb, *workload.dims)

    x, y = workload.data()
    x, y = jnp.asarray(x.transpose(0, 2, 3, 1) if x.ndim == 4 else x), jnp.asarray(y)
    params: Params = {}
    jax.eval_shape(lambda xb: forward(params, xb), x[: workload.batch])
    optimizer = optax.sgd(RATE, MOMENTUM) if workload.online else optax.adam(RATE)
    state = jax.device_put((params, optimizer.init(params)))

    def step(state: Any, rows: Array, x: Array, y: Array) -> tuple[Any, Array]:
        def loss_of(params: Params) -> Array:
            return optax.softmax_cross_entropy_with_integer_labels(forward(params, x[rows]), y[rows]).mean()

        params, slots = state
        loss, grads = jax.value_and_grad(loss_of)(params)
        updates, slots = optimizer.update(grads, slots)
        return (optax.apply_updates(params, updates), slots), loss

    def scan(state: Any, batches: Array, x: Array, y: Array) -> tuple[Any, Array]:
        unroll = {"scan": 1, "unroll": 4}[mode]
        return jax.lax.scan(lambda state, rows: step(state, rows, x, y), state, batches, unroll=unroll)

    run_step = jax.jit(step, donate_argnums=0)
    run = run_step if mode == "jit" else jax.jit(scan, donate_argnums=0)

    def train(epochs: int) -> float:
        nonlocal state
        for _ in range(epochs):
            order = np.random.permutation(len(x))
            batches = order[workload.rest :].reshape(-1, workload.batch)
            for rows in batches if mode == "jit" else [batches]:
                state, loss = run(state, rows, x, y)
            if workload.rest:
                state, loss = run_step(state, order[: workload.rest], x, y)
        return float(np.ravel(loss)[-1])

    return train
