"""Export of whole models and of bare tensor code. Each layer is checked in tests/nn/test_layers.py."""

import numpy as np
import onnx
import onnxruntime
import pytest

import schuss
from schuss import files, nn
from schuss.ir.primitives import Window
from schuss.nn import functional as F


class Function(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.forward = forward


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def batch(rows, *shape, dtype=np.float32):
    return np.random.default_rng(rows).standard_normal((rows, *shape)).astype(dtype)


def session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def assert_agrees(model, path, x):
    (output,) = session(path).run(None, {"input": x})
    expected = model.eval()(schuss.tensor(x)).detach().numpy()
    np.testing.assert_allclose(output, expected, rtol=1e-4, atol=1e-5, strict=True)


def overwritten(x):
    x = x.clone()
    x[:, ::2] = -x[:, 1::2]
    return x


WINDOWS = [Window(2, 3, 2)]
FUNCTIONS = {
    "identity": lambda x: x,
    "maths": lambda x: x.sin() + x.cos() * x.abs().log1p() - x.expm1() / (x.abs() + 1) ** 0.3 + x.floor(),
    "logic": lambda x: schuss.where(x > 0, x < 1, x <= -1) ^ ((x.round() == 0) | x.isnan()),
    "remainders": lambda x: x // -0.3 + x % 0.7 + (x * x + 1).log2(),
    "integers": lambda x: (x * 9).long() // -4 + (x * 9).long() % 3,
    "reductions": lambda x: x.prod(1) + x.amin(1) + x.var(1) + (x > 0).any(1) + x.argmax(1),
    "over the batch": lambda x: x - x.mean(0) + schuss.arange(len(x))[:, None, None],
    "rows merged": lambda x: x.flatten(0, 1),
    "rows joined": lambda x: schuss.cat([x, x.flip(0), x[:1]]),
    "rows compared": lambda x: x.flatten(1) @ x.flatten(1).T,
    "slices": lambda x: x[:, -1, ::-2] + x[:, 0, 1::2],
    "strided write": overwritten,
    "gather": lambda x: x.gather(2, (x > 0).long()),
    "scatter": lambda x: x.scatter_add(2, (x > 0).long(), x),
    "fold": lambda x: schuss.fold(schuss.unfold(x, WINDOWS), WINDOWS, x.shape),
    "einsum": lambda x: (
        schuss.einsum("nij,nij->n", x, x) + schuss.einsum("nij,nkl->nijkl", x, x).sum((1, 2, 3, 4))
    ),
    "one hot": lambda x: F.one_hot((x > 0).long(), 3),
    "captured array": lambda x: x * np.arange(6, dtype=np.float32),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_tensor_code_exports_with_a_free_batch(name, path):
    model = Function(FUNCTIONS[name])
    schuss.export_onnx(model, batch(4, 4, 6), path)
    for rows in (1, 4, 5):
        assert_agrees(model, path, batch(rows, 4, 6))


EXTREMES = [
    0,
    1e-30,
    1e-10,
    1e-4,
    0.3,
    0.5,
    1,
    3,
    5.5,
    20,
    50,
    1e10,
    np.finfo(np.float32).max,
    np.inf,
    np.nan,
]
AT_EXTREMES = {
    "small results": lambda x: [F.softplus(x), F.logsigmoid(x), F.mish(x), F.elu(x), x.log1p(), x.sinh()],
    "erf": lambda x: [x.erf(), F.gelu(x.clamp(min=-1))],
    "pairs": lambda x: [x.relu(), x.clamp(0, 1), x.maximum(x.flip(2)), x.minimum(x.flip(2))],
    "extremes": lambda x: [x.amax(1), x.amin(2), x.amax((1, 2)), x.argmax(2), x.argmin(1)],
    "pools": lambda x: [F.max_pool1d(y, 2, *more) for y in (x, x.relu()) for more in ([], [1, 1], [1, 0, 2])],
}


def assert_all_agree(forward, path, x, rtol):
    model = Function(forward)
    model.sets_the_type = nn.Parameter(np.zeros(1, x.dtype))
    schuss.export_onnx(model, x, path)
    outputs = session(path).run(None, {"input": x})
    for output, expected in zip(outputs, forward(schuss.tensor(x)), strict=True):
        np.testing.assert_allclose(output, expected.numpy(), rtol, np.finfo(np.float32).tiny, strict=True)
        assert output.dtype.kind == "f" or output.tolist() == expected.tolist()


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-5), (np.float64, 1e-13)])
@pytest.mark.parametrize("name", AT_EXTREMES)
def test_extreme_values_give_the_eager_results(name, dtype, rtol, path):
    values = np.array([*EXTREMES, *np.negative(EXTREMES)], dtype)
    x = np.random.default_rng(0).choice(values, (300, 2, 4))
    x[0], x[1] = -np.inf, np.finfo(np.float32).min
    assert_all_agree(AT_EXTREMES[name], path, x, rtol)


def test_large_integers_keep_every_digit(path):
    def forward(x):
        x = x.long() * 2**40 + 1
        return [x.sum(1), x.sum(), x.prod(1), x // 3, x // -7, (x - 2**62 - 2**62) % 5]

    assert_all_agree(forward, path, np.array([[2**20, -3, 0], [2**22, 5, 1]], np.float32), 0)


def convolutional():
    block = nn.Residual(nn.Conv2d(4, 4, 3, padding=1, groups=2), nn.BatchNorm2d(4), nn.Dropout2d())
    pools = nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), block, *pools, nn.Flatten(), nn.Linear(4, 3)
    )


def test_a_network_uses_the_operators_that_runtimes_are_fast_at(path):
    model = convolutional()
    schuss.export_onnx(model, batch(1, 1, 12, 12, dtype=np.float64), path)
    assert model.training and model[2][1].num_batches_tracked.item() == 0
    graph = onnx.load(path).graph
    onnx.checker.check_model(path, full_check=True)
    operators = [node.op_type for node in graph.node]
    counts = [operators.count(op) for op in ("Conv", "MaxPool", "AveragePool", "MatMul", "Relu", "Gather")]
    assert counts == [2, 2, 3, 1, 1, 0]  # an average beside each maximum looks for NaN
    assert [d.dim_param or d.dim_value for d in graph.output[0].type.tensor_type.shape.dim] == ["batch", 3]
    assert "model.0.weight" in {initializer.name for initializer in graph.initializer}
    assert_agrees(model, path, batch(5, 1, 12, 12))


def test_float64_stays_float64(path):
    model = convolutional().double()
    schuss.export_onnx(model, batch(2, 1, 12, 12), path)
    assert_agrees(model, path, batch(3, 1, 12, 12, dtype=np.float64))


def test_several_inputs_and_outputs(path):
    schuss.export_onnx(Function(lambda a, b: (a + b, {"same": a})), (batch(2, 3), batch(2, 1)), path)
    a, b = batch(5, 3), batch(5, 1)
    outputs = session(path).run(["output_0", "output_1"], {"input_0": a, "input_1": b})
    np.testing.assert_array_equal(outputs, [a + b, a])


@pytest.mark.parametrize("model", [nn.Embedding(4, 2), Function(lambda x: F.one_hot(x, 4))])
def test_a_negative_index_or_label_fails(model, path):
    schuss.export_onnx(model, np.array([0]), path)
    with pytest.raises(Exception, match="out of data bounds"):
        session(path).run(None, {"input": np.array([-1])})


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x.reshape(4, 3),
        lambda x: x * len(x) ** 0.5,
        lambda x: x if len(x) < 100 else -x,
        lambda x: sum(x),
    ],
)
def test_a_model_tied_to_its_batch_size_exports_only_for_that_size(forward, path):
    model, x = Function(forward), batch(4, 3)
    with pytest.raises(files.ExportError, match="free_batch=False"):
        schuss.export_onnx(model, x, path)
    assert not path.exists()
    schuss.export_onnx(model, x, path, free_batch=False)
    assert_agrees(model, path, x)


def test_random_numbers_are_refused(path):
    with pytest.raises(files.ExportError, match="random"):
        schuss.export_onnx(Function(F.dropout), batch(2, 3), path)
