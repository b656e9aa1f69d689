"""Every layer over seeded random shapes and options: against PyTorch, compiled, and in onnxruntime."""

import copy
import os
import pickle

import numpy as np
import onnxruntime
import pytest
import torch

import schuss

SEEDS = int(os.environ.get("LAYER_SEEDS", "1"))  # a factor on the number of cases, for a longer search


class Dice:
    """Random options. The same seed builds the same layer in either library."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def numbers(self, count, low, high):
        return tuple(self.number(low, high) for _ in range(count))

    def pick(self, *choices):
        return choices[self.number(0, len(choices) - 1)]

    def flag(self):
        return self.pick(False, True)


def floats(*shape):
    return lambda rng, rows: rng.standard_normal((rows, *shape))


def ties(*shape):
    return lambda rng, rows: rng.integers(-3, 1, (rows, *shape)).astype(float)


def hidden_keys(length):
    return lambda rng, rows: (rng.random((rows, length)) < 0.4) & (np.arange(length) > 0)


def wrapped(lib, forward, layer=None):
    class Wrapped(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def forward(self, *inputs):
            return forward(*inputs) if layer is None else forward(self.layer, *inputs)

    return Wrapped()


# Each case gives a module, and then a maker for each of its inputs.


def linear(lib, d):
    width = d.number(1, 20)
    return lib.nn.Linear(width, d.number(1, 20), d.flag()), floats(*d.numbers(d.number(0, 2), 1, 4), width)


def activations(lib, d):
    nn = lib.nn
    layers = [nn.ReLU(d.flag()), nn.LeakyReLU(0.2, d.flag()), nn.ELU(0.7, d.flag()), nn.SiLU(d.flag())]
    layers += [
        nn.Mish(d.flag()),
        nn.ReLU6(d.flag()),
        nn.GELU(),
        nn.GELU("tanh"),
        nn.Sigmoid(),
        nn.Tanh(),
        nn.Softplus(d.pick(1, 2)),
    ]
    layers += [nn.Softmax(d.pick(1, -1)), nn.LogSoftmax(d.pick(1, -1)), nn.Identity(), nn.Dropout(0.0)]
    each = wrapped(lib, lambda layers, x: lib.stack([f(x * 1) for f in layers], 1), nn.ModuleList(layers))
    return each, d.pick(floats, ties)(*d.numbers(2, 1, 9))


def embedding(lib, d):
    size, shape = d.number(2, 9), d.numbers(d.number(0, 2), 1, 5)
    layer = lib.nn.Embedding(size, d.number(1, 20), d.pick(None, 0, -1))
    return layer, lambda rng, rows: rng.integers(0, size, (rows, *shape))


def convolution(lib, d, axes, groups):
    channels, padding = groups * d.number(1, 4), d.pick(d.numbers(axes, 0, 2), 1, "same", "valid")
    layer = getattr(lib.nn, f"Conv{axes}d")(
        channels,
        groups * d.number(1, 5),
        d.numbers(axes, 1, 4),
        1 if padding == "same" else d.numbers(axes, 1, 3),
        padding,
        d.numbers(axes, 1, 2),
        groups,
        d.flag(),
        d.pick("zeros", "zeros", "zeros", "reflect", "replicate", "circular"),
    )
    return layer, floats(channels, *d.numbers(axes, 7, 11))


def conv1d(lib, d):
    return convolution(lib, d, 1, d.number(1, 3))


def conv2d(lib, d):
    return convolution(lib, d, 2, 1)


def grouped_conv2d(lib, d):
    return convolution(lib, d, 2, d.number(2, 4))


def transposed_convolution(lib, d):
    axes, groups = d.number(1, 2), d.pick(1, 1, 2, 3)
    channels, stride, dilation = groups * d.number(1, 4), d.numbers(axes, 1, 3), d.numbers(axes, 1, 2)
    extra = tuple(d.number(0, gap - 1) for gap in map(max, stride, dilation))
    sizes = channels, groups * d.number(1, 4), d.numbers(axes, 1, 4), stride, d.numbers(axes, 0, 2), extra
    layer = getattr(lib.nn, f"ConvTranspose{axes}d")(*sizes, groups, d.flag(), dilation)
    return layer, floats(channels, *d.numbers(axes, 5, 7))


def resizing(lib, d):
    axes = d.number(1, 3)
    size, factor = d.pick(
        (d.numbers(axes, 1, 13), None), (None, d.pick(2, 3, 0.5, 1.7, (2.0, 1.5, 1.0)[:axes]))
    )
    mode, corners = d.pick(("nearest", None), (("linear", "bilinear", "trilinear")[axes - 1], d.flag()))
    return lib.nn.Upsample(size, factor, mode, corners), floats(2, *d.numbers(axes, 2, 7))


def learned_slopes(lib, d):
    channels = d.number(1, 5)
    return lib.nn.PReLU(d.pick(1, channels)), ties(channels, *d.numbers(d.number(0, 2), 1, 4))


def recurrent(lib, d):
    kind, (width, hidden, length), layers = d.pick("RNN", "LSTM", "GRU"), d.numbers(3, 1, 4), d.number(1, 2)
    batch_first, both, starts = d.flag(), d.flag(), d.flag()
    leading = [d.pick("tanh", "relu")] if kind == "RNN" else []
    layer = getattr(lib.nn, kind)(width, hidden, layers, *leading, d.flag(), batch_first, 0.0, both)

    def forward(layer, x, *given):
        state = [part.transpose(0, 1).contiguous() for part in given]
        start = None if not starts else tuple(state) if kind == "LSTM" else state[0]
        output, end = layer(x if batch_first else x.transpose(0, 1), start)
        ends = [part.transpose(0, 1).flatten(1) for part in (end if kind == "LSTM" else [end])]
        return lib.cat([(output if batch_first else output.transpose(0, 1)).flatten(1), *ends], 1)

    states = [floats(layers * (1 + both), hidden)] * starts * (1 + (kind == "LSTM"))
    return wrapped(lib, forward, layer), floats(length, width), *states


def pooling(lib, d, kind, **options):
    axes = d.number(1, 2)
    kernel = d.numbers(axes, 1, 4)
    stride, padding = d.pick(None, d.numbers(axes, 1, 3)), tuple(d.number(0, size // 2) for size in kernel)
    layer = getattr(lib.nn, f"{kind}Pool{axes}d")(
        kernel, stride, d.pick(0, padding), ceil_mode=d.flag(), **options
    )
    return layer, ties(d.number(1, 5), *d.numbers(axes, 7, 12))


def max_pool(lib, d):
    return pooling(lib, d, "Max", dilation=d.pick(1, 1, 2))


def avg_pool(lib, d):
    return pooling(lib, d, "Avg", count_include_pad=d.flag())


def adaptive_pool(lib, d):
    axes = d.number(1, 2)
    size = d.pick(1, 2, d.numbers(axes, 1, 7), (None, 3)[-axes:])
    layer = getattr(lib.nn, f"Adaptive{d.pick('Max', 'Avg')}Pool{axes}d")(size)
    return layer, ties(d.number(1, 5), *d.numbers(axes, 1, 12))


def batch_norm(lib, d):
    channels, axes = d.number(1, 20), d.number(0, 2)
    kind = lib.nn.BatchNorm2d if axes == 2 else lib.nn.BatchNorm1d
    layer = kind(
        channels, 1e-3, d.pick(0.1, 0.6, None), d.pick(True, True, False), d.pick(True, True, not axes)
    )
    return layer.train(d.pick(True, True, False)), floats(channels, *d.numbers(axes, 2, 5))


def layer_norm(lib, d):
    shape = d.numbers(d.number(1, 2), 2, 9)
    return lib.nn.LayerNorm(shape, 1e-3, d.flag(), d.flag()), floats(*d.numbers(d.number(0, 1), 1, 4), *shape)


def rms_norm(lib, d):
    width = d.number(2, 20)
    return lib.nn.RMSNorm(width, d.pick(None, 1e-3), d.flag()), floats(d.number(1, 4), width)


def group_norm(lib, d):
    groups, size = d.numbers(2, 2, 4)
    layer = lib.nn.GroupNorm(groups, groups * size, 1e-3, d.flag())
    return layer, floats(groups * size, *d.numbers(d.number(0, 2), 1, 4))


def unit_norm(lib, d):
    order, dim = d.pick(1, 2, 3), d.pick(1, -1)
    return wrapped(lib, lambda x: lib.nn.functional.normalize(x, order, dim)), floats(*d.numbers(2, 2, 9))


def padding(lib, d):
    mode, widths = d.pick("constant", "reflect", "replicate", "circular"), d.numbers(4, -1, 3)
    widths, value = (widths, d.pick(None, 1.5)) if mode == "constant" else (tuple(map(abs, widths)), None)
    padded = wrapped(lib, lambda x: lib.nn.functional.pad(x, widths, mode, value))
    return lib.nn.Sequential(padded, lib.nn.Flatten(), lib.nn.Unflatten(1, (2, -1))), floats(2, 4, 5)


def attention(lib, d):
    (queries, keys, width, values), heads = d.numbers(4, 1, 7), d.number(1, 3)
    kind, scale, shared = d.pick("none", "causal", "bool", "float"), d.pick(None, 0.3), d.pick(1, heads)
    mask = {
        "bool": [lambda rng, rows: rng.random((rows, 1, queries, keys)) < 0.5],  # some rows are all masked
        "float": [floats(heads, 1, keys)],
    }.get(kind, [])
    attend = lib.nn.functional.scaled_dot_product_attention
    layer = wrapped(lib, lambda *inputs: attend(*inputs, is_causal=kind == "causal", scale=scale))
    return (
        layer,
        floats(heads, queries, width),
        floats(shared, keys, width),
        floats(shared, keys, values),
        *mask,
    )


def multihead_attention(lib, d):
    heads, (queries, keys), batch_first, average = d.number(1, 3), d.numbers(2, 1, 6), d.flag(), d.flag()
    width = heads * d.number(1, 4)
    kdim, vdim = d.pick((width, width), d.numbers(2, 1, 5))
    layer = lib.nn.MultiheadAttention(
        width, heads, bias=d.flag(), kdim=kdim, vdim=vdim, batch_first=batch_first
    )
    pairs = d.pick(None, lib.tensor(hidden_keys(keys)(d.rng, queries)))

    def forward(layer, *inputs):
        q, k, v = (x if batch_first else x.transpose(0, 1) for x in inputs[:3])
        output, weights = layer(q, k, v, inputs[3], attn_mask=pairs, average_attn_weights=average)
        return lib.cat(
            [(output if batch_first else output.transpose(0, 1)).flatten(1), weights.flatten(1)], 1
        )

    inputs = floats(queries, width), floats(keys, kdim), floats(keys, vdim), hidden_keys(keys)
    return wrapped(lib, forward, layer), *inputs


def transformer(lib, d):
    heads, length, causal = d.number(1, 3), d.number(1, 6), d.flag()
    width = heads * d.number(2, 4)
    layer = lib.nn.TransformerEncoderLayer(
        width, heads, d.number(1, 9), 0.0, d.pick("relu", "gelu"), 1e-3, True, d.flag(), d.flag()
    )
    norm = d.pick(None, lib.nn.LayerNorm(width))
    encoder = lib.nn.TransformerEncoder(layer, d.number(1, 2), norm, enable_nested_tensor=False)
    mask = lib.tensor(np.triu(np.ones((length, length), bool), 1)) if causal and lib is torch else None
    masked = wrapped(lib, lambda encoder, x, hidden: encoder(x, mask, hidden, causal), encoder)
    return masked, floats(length, width), hidden_keys(length)


CASES = [linear, activations, embedding, conv1d, conv2d, grouped_conv2d, max_pool, avg_pool, adaptive_pool]
CASES += [batch_norm, layer_norm, rms_norm, group_norm, unit_norm, padding]
CASES += [attention, multihead_attention, transformer]
CASES += [transposed_convolution, resizing, learned_slopes, recurrent]
every_layer = pytest.mark.parametrize("case", CASES)


def built(case, seed):
    """The case in schuss with random weights, and a function that makes a batch for it."""
    model, *makers = case(schuss, Dice(seed))
    rng = np.random.default_rng(seed)
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(rng.uniform(0.2 if key.endswith("var") else -1, 1, tensor.shape))

    def batch(rows, dtype):
        arrays = [make(rng, rows) for make in makers]
        return [array.astype(dtype) if array.dtype.kind == "f" else array for array in arrays]

    return model, batch


def results(lib, model, *inputs):
    """The output, the gradients of a function of it, and the buffers afterwards."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    output = model(*inputs)
    slopes = lib.sin(lib.arange(output.numel(), dtype=output.dtype) + 1).reshape(output.shape)
    leaves = [x for x in (*inputs, *model.parameters()) if x.requires_grad]
    gradients = lib.autograd.grad((output * slopes).sum(), leaves)
    return [output, *gradients, *(buffer.clone() for buffer in model.buffers())]


@every_layer
@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
def test_values_gradients_and_keys_agree_with_pytorch(case, assert_close):
    for seed in range(20 * SEEDS):
        model, batch = built(case, seed)
        peer = case(torch, Dice(seed))[0].double()
        assert list(model.double().state_dict()) == list(peer.state_dict())
        peer.load_state_dict({key: torch.tensor(value.numpy()) for key, value in model.state_dict().items()})
        for arrays in (batch(3, np.float64), batch(2, np.float64)):
            ours = results(schuss, model, *map(schuss.tensor, arrays))
            assert_close(ours, results(torch, peer, *map(torch.tensor, arrays)))


@pytest.mark.parametrize(
    "case", [conv1d, grouped_conv2d, max_pool, avg_pool, adaptive_pool, linear, transposed_convolution]
)
def test_the_batch_axis_is_optional(case, assert_close):
    model, batch = built(case, 0)
    x = schuss.tensor(batch(1, np.float64)[0])
    assert_close([model(x[0])], [model(x)[0]])


def test_a_recurrent_layer_takes_one_sequence_and_refuses_a_state_of_another_batch(assert_close):
    layer, x = schuss.nn.GRU(3, 4, 2, batch_first=True), schuss.randn(1, 5, 3)
    output, end = layer(x)
    assert_close(layer(x[0]), [output[0], end[:, 0]], 1e-6)
    with pytest.raises(ValueError, match=r"needs \[\(2, 6, 4\)\]"):
        layer(schuss.randn(6, 5, 3), end)


@every_layer
@pytest.mark.parametrize("seed", range(SEEDS))
def test_compiled_agrees_with_eager(case, seed, assert_close):
    model, batch = built(case, seed)
    twin = copy.deepcopy(model)
    compiled = schuss.compile(lambda *inputs: results(schuss, model, *inputs))
    for _ in range(2):
        inputs = list(map(schuss.tensor, batch(5, np.float32)))
        assert_close(compiled(*inputs), results(schuss, twin, *inputs), 2e-4)


@every_layer
def test_onnx_agrees_at_other_batch_sizes(case, tmp_path, assert_close):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # a pool of threads is slow to stop on a busy machine
    for seed in range(5 * SEEDS):
        model, batch = built(case, seed)
        if model.eval().min_batch > 1 and batch(1, np.float32)[0].ndim == 2:
            continue  # one row has no statistics of its own
        schuss.export_onnx(model, tuple(batch(1 + seed % 3, np.float32)), tmp_path / "layer.onnx")
        session = onnxruntime.InferenceSession(tmp_path / "layer.onnx", options)
        for rows in (1, 2, 7):
            arrays = batch(rows, np.float32)
            (output,) = session.run(
                None, {x.name: a for x, a in zip(session.get_inputs(), arrays, strict=True)}
            )
            assert_close([schuss.tensor(output)], [model(*map(schuss.tensor, arrays))], 1e-4)


@pytest.mark.parametrize(
    "case", [activations, conv2d, max_pool, batch_norm, layer_norm, group_norm, transformer]
)
def test_second_derivatives_agree_with_finite_differences(case):
    for seed in range(3):
        model, batch = built(case, seed)
        x, *rest = batch(3, np.float64)
        x = x + np.random.default_rng(seed).uniform(0.1, 0.9, x.shape)  # away from ties and kinks
        masks = list(map(schuss.tensor, rest))
        assert schuss.check_grads(lambda x, model=model.double(), masks=masks: model(x, *masks), (x,))  # noqa: B008


@pytest.mark.parametrize("case", [linear, embedding, conv2d, max_pool, adaptive_pool, batch_norm, layer_norm])
def test_layers_pickle(case, assert_close):
    model, batch = built(case, 0)
    x = schuss.tensor(batch(3, np.float32)[0])
    assert_close([pickle.loads(pickle.dumps(model))(x)], [model(x)], 0)


@pytest.mark.parametrize("widths", [(-1, 2), (2, -1), (1, 1, -1, 1)])
@pytest.mark.parametrize(
    ("dtype", "mode", "value"),
    [
        *((float, mode, None) for mode in ("reflect", "replicate", "circular")),
        (int, "constant", 1.0),
        (bool, "constant", 1),
    ],
)
def test_padding_crops_and_keeps_types_as_pytorch_does(widths, dtype, mode, value):
    x = np.arange(15).reshape(1, 3, 5).astype(dtype)
    ours, theirs = (lib.nn.functional.pad(lib.tensor(x), widths, mode, value) for lib in (schuss, torch))
    np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)


def test_an_rnn_shows_the_options_that_pytorchs_does():
    ours, theirs = (lib.nn.RNN(3, 4, 2, batch_first=True, dropout=0.2) for lib in (schuss, torch))
    assert repr(ours) == repr(theirs)
