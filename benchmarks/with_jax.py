"""The workloads in JAX with Optax. Modes: `jit` compiles one step, `scan` and `unroll` the whole epoch.

On a GPU, `scan-graph` and `unroll-graph` run the loop inside one CUDA graph, and `flat-graph` lays all of its
steps out in one. They need the flags that gpu.py sets.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jax_layers import Network, Params
from workloads import MOMENTUM, RATE, Trainer, Workload

LOSSES = {
    "cross_entropy": optax.softmax_cross_entropy_with_integer_labels,
    "binary_cross_entropy_with_logits": optax.sigmoid_binary_cross_entropy,
    "mse_loss": optax.squared_error,
    "huber_loss": optax.huber_loss,
}
OPTIMIZERS = {
    "SGD": partial(optax.sgd, momentum=MOMENTUM),
    "Adam": optax.adam,
    "AdamW": optax.adamw,
    "RMSprop": optax.rmsprop,
}
UNROLLING = {"scan": 1, "unroll": 4, "flat": 1}


def prepare(workload: Workload, mode: str, device: str = "cpu", precision: str = "float32") -> Trainer:
    design = workload.design
    jax.config.update("jax_enable_x64", design.dtype == "float64")
    if device == "cuda":
        jax.config.update("jax_default_matmul_precision", "highest")  # the default is TF32
    if mode.endswith("graph") and workload.convolutional:
        jax.lax.conv(*[jnp.ones((1, 1, 2, 2))] * 2, (1, 1), "SAME")  # cuDNN cannot start inside a capture
    working = precision if precision == "bfloat16" else design.dtype

    def forward(params: Params, key: Array, xb: Array) -> Array:
        xb = xb if design.vocabulary else xb.astype(working)
        return Network(params, key, working)(xb, design.layers).astype(design.dtype)

    x, y = workload.data()
    x, y = jnp.asarray(np.moveaxis(x, 1, -1)), jnp.asarray(y)
    params: Params = {}
    key = jax.random.key(0)
    jax.eval_shape(lambda xb: forward(params, key, xb), jax.ShapeDtypeStruct((2, *x.shape[1:]), x.dtype))
    params = {number: value.astype(design.dtype) for number, value in params.items()}
    optimizer = OPTIMIZERS[workload.optimizer](RATE)
    draws = "Dropout" in repr(design.layers)
    loss = np.zeros((), design.dtype)
    state = jax.device_put((params, jax.jit(optimizer.init)(params), key if draws else None, loss))

    def step(state: Any, rows: Array, x: Array, y: Array) -> Any:
        params, slots, key, _ = state
        key, drawn = jax.random.split(key) if draws else (None, None)

        def loss_of(params: Params) -> Array:
            return LOSSES[design.loss](forward(params, drawn, x[rows]), y[rows]).mean()

        loss, grads = jax.value_and_grad(loss_of)(params)
        updates, slots = optimizer.update(grads, slots, params)
        return optax.apply_updates(params, updates), slots, key, loss

    def scan(state: Any, batches: Array, x: Array, y: Array) -> Any:
        def body(state: Any, rows: Array) -> tuple[Any, None]:
            return step(state, rows, x, y), None

        return jax.lax.scan(body, state, batches, unroll=UNROLLING[mode.removesuffix("-graph")])[0]

    run_step = jax.jit(step, donate_argnums=0)
    run = run_step if mode == "jit" else jax.jit(scan, donate_argnums=0, compiler_options=graph_options(mode))

    def train(epochs: int) -> float:
        nonlocal state
        for _ in range(epochs):
            order = np.random.permutation(len(x)).astype(np.int32)
            batches = order[workload.rest :].reshape(-1, workload.batch)
            for rows in batches if mode == "jit" else [batches]:
                state = run(state, rows, x, y)
            if workload.rest:
                state = run_step(state, order[: workload.rest], x, y)
        return float(state[-1])

    return train


def graph_options(mode: str) -> dict[str, Any]:
    if not mode.endswith("graph"):
        return {}
    return {"xla_gpu_graph_min_graph_size": 1, "xla_gpu_command_buffer_unroll_loops": mode == "flat-graph"}
