"""The three programs that are loops, as a JAX expert would write them: `scan` inside a jitted step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from programs import floats, rng


def lstm(vocab: int = 65, width: int = 128, layers: int = 2, length: int = 100, batch: int = 32) -> tuple:
    def cells() -> list:
        return [floats(width, 4 * width) / 20, floats(width, 4 * width) / 20, floats(4 * width)]

    def loss(p: Any, x: Any, y: Any) -> Any:
        h = p[0][x]
        for w, u, b in p[1]:

            def step(state: Any, incoming: Any, u: Any = u) -> Any:
                i, f, g, o = jnp.split(incoming + state[0] @ u, 4, -1)
                c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
                out = jax.nn.sigmoid(o) * jnp.tanh(c)
                return (out, c), out

            h = jax.lax.scan(step, (jnp.zeros((batch, width)),) * 2, h @ w + b)[1]
        return optax.softmax_cross_entropy_with_integer_labels(h @ p[2] + p[3], y).mean()

    weights = [
        floats(vocab, width),
        [cells() for _ in range(layers)],
        floats(width, vocab) / 20,
        floats(vocab),
    ]
    return weights, [tuple(rng.integers(vocab, size=(2, length, batch))) for _ in range(2)], loss


def gru(inputs: int = 6, width: int = 32, length: int = 1000, batch: int = 16) -> tuple:
    def loss(p: Any, x: Any, y: Any) -> Any:
        def step(h: Any, incoming: Any) -> Any:
            (r, z, n), (hr, hz, hn) = jnp.split(incoming, 3, -1), jnp.split(h @ p[1] + p[3], 3, -1)
            n = jnp.tanh(n + jax.nn.sigmoid(r + hr) * hn)
            return n + jax.nn.sigmoid(z + hz) * (h - n), None

        return (
            (jax.lax.scan(step, jnp.zeros((batch, width)), x @ p[0] + p[2])[0] @ p[4] + p[5] - y) ** 2
        ).mean()

    shapes = (inputs, 3 * width), (width, 3 * width), (3 * width,), (3 * width,), (width, 1), (1,)
    return (
        [floats(*s) / 10 for s in shapes],
        [(floats(length, batch, inputs), floats(batch, 1)) for _ in range(2)],
        loss,
    )


def ode(state: int = 4, width: int = 48, steps: int = 100, batch: int = 32) -> tuple:
    def loss(p: Any, z: Any, y: Any) -> Any:
        h = 1 / steps

        def f(z: Any) -> Any:
            return jnp.tanh(z @ p[0] + p[1]) @ p[2] + p[3]

        def step(z: Any, _: None) -> Any:
            a = f(z)
            b = f(z + h / 2 * a)
            c = f(z + h / 2 * b)
            z = z + h / 6 * (a + 2 * b + 2 * c + f(z + h * c))
            return z, z

        return ((jax.lax.scan(step, z, length=steps)[1] - y) ** 2).mean()

    shapes = (state, width), (width,), (width, state), (state,)
    return (
        [floats(*s) / 5 for s in shapes],
        [(floats(batch, state), floats(steps, batch, state)) for _ in range(2)],
        loss,
    )


def prepare(name: str, sizes: list[int]) -> tuple[Callable[[], float], int]:
    weights, batches, loss = {"lstm": lstm, "gru": gru, "ode": ode, "ode_scan": ode}[name](*sizes)
    adam = optax.adam(1e-3)
    held, batches = jax.device_put([weights, adam.init(weights)]), jax.device_put(batches)

    @jax.jit
    def step(weights: Any, state: Any, batch: Any) -> Any:
        value, gradient = jax.value_and_grad(loss)(weights, *batch)
        updates, state = adam.update(gradient, state)
        return optax.apply_updates(weights, updates), state, value

    def epoch() -> float:
        for batch in batches:
            *held[:], value = step(*held, batch)
        return float(value)

    return epoch, len(batches)
