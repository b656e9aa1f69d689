"""PyTorch's modules give its outputs, and its weights after a step. `ARCHITECTURES=all` compiles them all."""

import copy
import os

import numpy as np
import pytest
import torch
from architectures_of_transformers import ARCHITECTURES, build
from interpreter import interpret
from torch import nn

import schuss
from schuss.core.tracing import Trace

COMPILED = ARCHITECTURES if os.environ.get("ARCHITECTURES") == "all" else ["LlamaForCausalLM"]


def first(output):
    return output if hasattr(output, "shape") else first(output[0])


def stepped(model, args, kwargs):
    """The output, the weights that the loss gives its elements, and a copy of the model after one step."""
    model = copy.deepcopy(model).train()
    output = first(model(*args, **kwargs))
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    if output.requires_grad:
        (output * weights).mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    return output.detach().numpy(), weights.numpy(), model.state_dict()


def assert_same_state(ours, theirs):
    assert list(ours) == list(theirs)
    for key, value in theirs.items():
        np.testing.assert_allclose(np.asarray(ours[key]), value.numpy(), rtol=1e-3, atol=1e-4, err_msg=key)


def assert_same_step(model, *args, **kwargs):
    """Traced, and run on NumPy, since compiling is tested elsewhere."""
    expected, weights, state = stepped(model, args, kwargs)
    ours = schuss.from_torch(model).train()
    with Trace() as trace:
        given = [schuss.from_numpy(x.numpy()) for x in args]
        output = first(ours(*given, **{name: schuss.from_numpy(x.numpy()) for name, x in kwargs.items()}))
        if output.requires_grad:
            (output * schuss.from_numpy(weights)).mean().backward()
            for weight in (weight for weight in ours.parameters() if weight.grad is not None):
                weight.data.sub_(0.1 * weight.grad)
        graph = trace.finish([output])
    (result,), after = interpret(graph, [storage.array for storage in graph.states])
    for storage, contents in zip(graph.states, after, strict=True):
        storage.array[...] = contents
    np.testing.assert_allclose(result, expected, rtol=1e-3, atol=1e-4, strict=True)
    assert_same_state(ours.state_dict(), state)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_of_transformers(name):
    model, batch = build(name)
    assert_same_step(model, **batch)


@pytest.mark.parametrize("name", COMPILED)
def test_fit_leaves_the_step_in_the_module(name):
    model, batch = build(name)
    expected, weights, state = stepped(model, (), batch)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loss = lambda output, y: torch.mean(output[0] * y)  # noqa: E731
    schuss.fit(model, batch, weights, loss=loss, optimizer=optimizer, epochs=1, shuffle=False, progress=False)
    assert_same_state(model.state_dict(), state)
    with torch.no_grad():
        expected = model.eval()(**batch)[0].numpy()
    np.testing.assert_allclose(schuss.predict(model, batch)[0], expected, rtol=1e-3, atol=1e-4)


ROWS, LINE, IMAGE, VOLUME = (4, 6), (2, 4, 6), (2, 4, 6, 6), (2, 4, 4, 4, 4)
BY_RANK = {1: LINE, 2: IMAGE, 3: VOLUME}
ENCODER = nn.TransformerEncoderLayer(6, 2, 8, dropout=0, batch_first=True)
DECODER = nn.TransformerDecoderLayer(6, 2, 8, dropout=0, norm_first=True)
ACTIVATIONS = """CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh Identity LeakyReLU LogSigmoid
Mish PReLU ReLU ReLU6 SELU SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink Flatten Softmax2d"""
OF_ANY_RANK = {
    "Conv": (4, 2, 3, 2, 1, 1, 2),
    "ConvTranspose": (4, 2, 3, 2, 1, 1),
    "MaxPool": (2,),
    "AvgPool": (3, 2, 1),
    "LPPool": (2, 2),
    "AdaptiveAvgPool": (3,),
    "AdaptiveMaxPool": (2,),
    "BatchNorm": (4,),
    "InstanceNorm": (4, 1e-5, 0.1, True, True),
    "Dropout": (0.0,),
    "ConstantPad": (1, 0.5),
    "ZeroPad": (2,),
    "ReflectionPad": (1,),
    "ReplicationPad": (2,),
    "CircularPad": (1,),
}
LAYERS = [
    *((getattr(nn, name)(), IMAGE) for name in ACTIVATIONS.split()),
    *(
        (getattr(nn, f"{name}{n}d")(*args), shape)
        for name, args in OF_ANY_RANK.items()
        for n, shape in BY_RANK.items()
    ),
    *((kind(6, 5, 2, batch_first=True, bidirectional=True), LINE) for kind in (nn.RNN, nn.GRU, nn.LSTM)),
    *((kind(6, 5), ROWS) for kind in (nn.RNNCell, nn.GRUCell, nn.LSTMCell, nn.Linear)),
    *((kind(1), IMAGE) for kind in (nn.Softmax, nn.LogSoftmax, nn.Softmin)),
    *((kind(2), IMAGE) for kind in (nn.PixelShuffle, nn.PixelUnshuffle, nn.ChannelShuffle, nn.Unfold)),
    *((kind(6), LINE) for kind in (nn.LayerNorm, nn.RMSNorm)),
    *((kind(0.0), IMAGE) for kind in (nn.Dropout, nn.AlphaDropout, nn.FeatureAlphaDropout)),
    *(
        (nn.Upsample(scale_factor=1.5, mode=mode), IMAGE)
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
    ),
    (nn.Upsample(9, mode="linear", align_corners=True), LINE),
    (nn.Upsample((3, 5, 6), mode="trilinear"), VOLUME),
    (nn.UpsamplingBilinear2d(7), IMAGE),
    (nn.UpsamplingNearest2d(7), IMAGE),
    (nn.Conv2d(4, 3, 2, padding="same", padding_mode="reflect"), IMAGE),
    (nn.Conv1d(4, 3, 3, padding="same"), LINE),
    (nn.MaxPool2d(3, 2, ceil_mode=True, return_indices=True), IMAGE),
    (nn.LSTM(6, 5, proj_size=3, bias=False), LINE),
    (nn.RNN(6, 5, nonlinearity="relu"), LINE),
    (nn.Threshold(0.1, 2, inplace=True), ROWS),
    (nn.GroupNorm(2, 4), IMAGE),
    (nn.LocalResponseNorm(3), IMAGE),
    (nn.Fold((3, 4), 2), LINE),
    (nn.Unflatten(1, (2, 3)), ROWS),
    (nn.Bilinear(6, 6, 3), ROWS, ROWS),
    (nn.CosineSimilarity(), ROWS, ROWS),
    (nn.PairwiseDistance(), ROWS, ROWS),
    (nn.MultiheadAttention(6, 2), LINE, LINE, LINE),
    (nn.TransformerEncoder(ENCODER, 2), LINE),
    (nn.TransformerDecoder(DECODER, 2), LINE, LINE),
    (nn.Transformer(6, 2, 1, 1, 8, dropout=0, batch_first=True), LINE, LINE),
    (nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)), ROWS),
    (nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3)), ROWS),
    (nn.Embedding(6, 3, padding_idx=1), torch.tensor([[1, 2], [5, 2]])),
    *((nn.EmbeddingBag(6, 3, mode=mode), torch.tensor([[1, 2], [5, 2]])) for mode in ("sum", "mean", "max")),
]


@pytest.mark.parametrize("case", LAYERS, ids=lambda case: type(case[0]).__name__)
def test_a_layer(case):
    """A scale in front gives every layer a gradient to pass on."""

    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.layer = nn.Parameter(torch.tensor(1.1)), copy.deepcopy(case[0])

        def forward(self, x, *others):
            return self.layer(x * self.scale if x.is_floating_point() else x, *others)

    torch.manual_seed(0)
    assert_same_step(Scaled(), *(torch.randn(each) if isinstance(each, tuple) else each for each in case[1:]))
