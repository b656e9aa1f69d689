"""Tensors, layers, optimisers and files on the GPU, held against the CPU."""

import copy
import pickle
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import schuss
from schuss import nn, optim
from schuss.core.dispatch import apply
from schuss.ir import arrays
from schuss.ir import primitives as p
from schuss.nn import functional as F

pytestmark = pytest.mark.usefixtures("gpu")


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_close(got, expected, device="cuda"):
    assert (got.device, got.dtype, got.shape) == (device, expected.dtype, expected.shape)
    got, expected = got.numpy(force=True), expected.numpy()
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(got, expected, rtol=2e-4, atol=2e-5)
    else:
        np.testing.assert_array_equal(got, expected)


def assert_all_close(got, expected, device="cuda"):
    for pair in zip(got, expected, strict=True):
        assert_close(*pair, device)


def with_gradients(output, leaves):
    if not output.requires_grad:
        return [output]
    output.backward(normal(*output.shape, seed=9))
    return [output, *(leaf.grad for leaf in leaves if leaf.grad is not None)]


def rows(*numbers, like):
    return schuss.tensor(numbers, device=like.device)


# Each takes floats x and y of shape (4, 6), and integers n of that shape.
OPERATIONS = """
    -x.abs() + y.floor() + x.round()
    x.abs().sqrt() * y.exp() - x.expm1()
    x.abs().log() / (y.abs().log1p() + 1)
    x.tanh() + x.sin() * y.cos()
    x.erf()
    x.double().erf()
    x.abs() ** y
    (-x.abs()) ** (n * 0.0 + 3)
    schuss.maximum(x, y) - schuss.minimum(x, 0.5)
    schuss.maximum(x.detach().log(), y.detach())
    n // 3 + n % -4 + apply(p.FLOOR_DIV, n, n - n)
    (x < y) & (x <= 0) | (n == 2) ^ (y > 1)
    (n.to(np.uint64) * 0xBF58476D1CE4E5B9) >> 31
    (n.to(np.uint32) * 0x735A2D97) >> 15
    n.to(np.uint8).abs().int() >> 1
    schuss.where(x > 0, y, 2.0)
    (x * 3).long() + y.bool()
    x.sum() * 2 + y[0, 0]
    x.T.reshape(3, 8)
    x.T.view(24)
    x[:, None].expand(4, 5, 6) * 1
    x[1:, ::-2].clone()
    x.flip(0, 1).roll(2, 1)
    x[2:2].sum(0)
    x[:0] @ y.T
    x[:, :0] @ y[:, :0].T
    schuss.core.unfold(x, [p.Window(0, 2), p.Window(1, 2, 2, 2)]) * 1
    schuss.core.unfold(x[:, ::-1], [p.Window(1, 3)]).sum(-1)
    x.view(2, 2, 6).sum((0, 2))
    x.T.prod(1)
    x.amax(1) + y.amin((0, 1))
    x.detach().log().amax(0)
    x.detach().log().amin()
    (x > 1).amax(1)
    n.int().sum(0, dtype=np.int32) + n.prod(0)
    x.max(1).values * y.argmin(1)
    x.var(0) + x.norm() + y.cumsum(0)
    x.softmax(1) + y.log_softmax(0) + x.logsumexp(0)
    x @ y.T
    n @ n.T
    x[0] @ y[1]
    x.view(2, 2, 6) @ y.view(2, 6, 2)
    x[0].expand(3, 6) @ y.T
    schuss.einsum("ij,ik->ijk", x, y)
    schuss.cat([x, y[:, :2]], 1)
    schuss.cat([schuss.ones(1, 6), x])
    schuss.tensor([x[0, 0], y[1, 1]])
    F.pad(x, (1, 2))
    x[rows(3, 0, 3, -1, like=x)]
    x[[3, 0, 3], [1, 2, 1]]
    x[rows(2, like=x)[0]]
    x[rows(2, like=x)[0], rows(1, like=x)[0]]
    x[rows(1, like=x)[:0]]
    schuss.arange(10.0)[n.abs() % 10]
    x[x > 0]
    (x > 0).nonzero()
    x.gather(1, n.abs() % 6)
    x.scatter(1, n.abs() % 2, y)
    x.scatter_add(1, n.abs() % 2, y)
    n.scatter_add(1, n.abs() % 2, n)
    (x > 0).scatter(1, n.abs() % 2, y > 0)
    x.sort(1).values
    n.argsort(0, descending=True)
    x.detach().log().argsort(1)
    x.tril() + schuss.diag(y[0])[:4]
    x + np.ones(6, np.float32)
    schuss.zeros_like(x) + x.new_ones(6) + schuss.rand_like(x) + schuss.randn_like(x)
    schuss.bernoulli(x.detach().sigmoid())
    schuss.multinomial(x.abs(), 3)
"""


@pytest.mark.parametrize("formula", OPERATIONS.strip().split("\n    "))
def test_an_operation_and_its_gradients(formula):
    def run(device):
        schuss.manual_seed(0)
        x, y = (schuss.tensor(normal(4, 6, seed=seed), device=device, requires_grad=True) for seed in (0, 1))
        n = schuss.tensor(normal(4, 6, seed=2) * 5, schuss.int64, device=device)
        return with_gradients(
            eval(formula, {**globals(), "apply": apply, "p": p, "x": x, "y": y, "n": n}), [x, y]
        )

    assert_all_close(run("cuda"), run("cpu"))


WRITES = """
    x.add_(1).clamp_(max=1.5)
    x[1:] = x[:-1]
    x.copy_(x.T.reshape(4, 6))
    x.T.view(24)[::5] = 7
    x[0] = np.arange(6)
    x[x < 0] = 0
    x[[0, 2, 0, 0]] = x.flip(0)
    x.T[rows(1, 5, 1, like=x), [2, 0, 2]] = schuss.tensor([1.0, 2.0, 3.0])
    x[rows(1, like=x)[0]] = 3
    x[rows(1, like=x)[0]].zero_()
    x[rows(1, like=x)[:0]] = 3
    x.uniform_()
"""


@pytest.mark.parametrize("statement", WRITES.strip().split("\n    "))
def test_a_write(statement):
    def run(device):
        schuss.manual_seed(0)
        x = schuss.tensor(normal(4, 6), device=device)
        exec(statement, {**globals(), "x": x})
        return x

    assert_close(run("cuda"), run("cpu"))


def test_a_write_into_a_host_tensor_stays_on_the_host():
    total, x = schuss.zeros(3), schuss.ones(3, device="cuda")
    total += x
    total[rows(1, like=x)] = 5 * x[:1]
    assert total.numpy().tolist() == [1, 5, 1]


def test_an_index_out_of_range_is_named():
    x = schuss.ones(3, device="cuda")
    with pytest.raises(IndexError, match="Index 7"):
        x[rows(0, 7, like=x)]


CREATIONS = {
    **dict.fromkeys(("zeros", "ones", "arange", "eye", "rand", "randn", "randperm"), (3,)),
    "full": ((2,), 3),
    "linspace": (0, 1, 3),
    "randint": (7, (3,)),
}


@pytest.mark.parametrize("name", CREATIONS)
def test_new_tensors_have_the_same_values(name):
    def run(device):
        schuss.manual_seed(0)
        return getattr(schuss, name)(*CREATIONS[name], device=device)

    assert_close(run("cuda"), run("cpu"))


def test_moving_and_reading():
    x = schuss.tensor([[1.0, 2.0], [3.0, 4.0]]).T.cuda()
    assert schuss.cuda.is_available() and x.is_cuda and x.to("cuda:0") is x
    assert x.device.type == schuss.device("cuda:0").type == "cuda"
    schuss.cuda.synchronize()
    assert x.tolist() == x.cpu().numpy().tolist() == [[1, 3], [2, 4]] and x[1, 0].item() == 2
    assert "device='cuda'" in repr(x) and f"{x.sum():.1f}" == "10.0"
    assert_close(schuss.ones(2).to(x.double()), schuss.ones(2).double())
    assert_close(x.to("cpu", schuss.int64), schuss.tensor([[1, 3], [2, 4]]), "cpu")
    for read in (schuss.Tensor.numpy, np.asarray):
        with pytest.raises(TypeError, match=r"\.cpu\(\)"):
            read(x)
    with pytest.raises(ValueError, match="CUDA_VISIBLE_DEVICES"):
        x.to("cuda:1")


def test_a_tensor_shares_the_memory_of_a_cupy_array():
    array = arrays.to_cuda(np.zeros(3, np.float32))
    schuss.as_tensor(array).add_(1)
    schuss.tensor(array).add_(1)
    assert array.get().tolist() == [1, 1, 1]


def test_gradients_cross_devices_to_any_order():
    x = schuss.tensor([1.0, 2.0], requires_grad=True)
    w = schuss.tensor([3.0, 4.0], device="cuda", requires_grad=True)
    (x.cuda().square().cpu() * w).sum().backward()
    assert_close(x.grad, schuss.tensor([6.0, 16.0]), "cpu")
    assert_close(w.grad, schuss.tensor([1.0, 4.0]))
    assert_close(schuss.grad(schuss.grad(lambda t: t.cuda() ** 3))(2.0), schuss.tensor(12.0), "cpu")


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x, attn_mask=schuss.ones(5, 5).triu(1).bool())[0]


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


IMAGES, LINES, ROWS = (3, 4, 6, 6), (3, 5, 8), (5, 8)
LAYERS = {
    "Linear(8, 3)": LINES,
    "Conv1d(5, 2, 3, stride=2, padding=1)": LINES,
    "Conv2d(4, 6, 3, padding=2, dilation=2, groups=2)": IMAGES,
    "ConvTranspose2d(4, 2, 3, 2, 1, 1)": IMAGES,
    "Upsample((7, 4), mode='bilinear')": IMAGES,
    "Recurrent(8, 3, 2, dropout=0.5, bidirectional=True)": LINES,
    "MaxPool2d(3, 2, 1)": IMAGES,
    "AvgPool2d(2)": IMAGES,
    "AdaptiveAvgPool2d(4)": IMAGES,
    "AdaptiveMaxPool1d(3)": LINES,
    "BatchNorm1d(8, momentum=None)": ROWS,
    "BatchNorm2d(4)": IMAGES,
    "GroupNorm(2, 4)": IMAGES,
    "LayerNorm(8)": LINES,
    "RMSNorm(8)": LINES,
    "Dropout(0.5)": LINES,
    "Dropout2d(0.5)": IMAGES,
    "TransformerEncoderLayer(8, 2, 16, batch_first=True)": LINES,
    "SelfAttention(8, 2, batch_first=True)": LINES,
    "Embedding(4, 3, padding_idx=0)": ROWS,
    **dict.fromkeys(("ReLU()", "LeakyReLU()", "ELU()", "GELU()", "SiLU()", "Mish()", "Softplus()"), ROWS),
}


@pytest.mark.parametrize("source", LAYERS)
def test_a_layer_and_its_gradients(source):
    def run(device):
        schuss.manual_seed(0)
        layer = eval(source, vars(nn) | globals()).to(device)
        x = schuss.tensor(normal(*LAYERS[source]), device=device, requires_grad=True)
        output = layer(x.abs().long() if isinstance(layer, nn.Embedding) else x)
        return [*with_gradients(output, [x, *layer.parameters()]), *layer.buffers()]

    assert_all_close(run("cuda"), run("cpu"))


@pytest.mark.parametrize(
    "formula",
    [
        "F.cross_entropy(x, labels)",
        "F.cross_entropy(x, labels, weight=y[0], ignore_index=1, label_smoothing=0.1)",
        "F.nll_loss(x, labels)",
        "F.mse_loss(x, y) + F.l1_loss(x, y) + F.huber_loss(x, y)",
        "F.binary_cross_entropy_with_logits(x, y) + F.binary_cross_entropy(x.sigmoid(), y)",
    ],
)
def test_a_loss_and_its_gradient(formula):
    def run(device):
        x = schuss.tensor(normal(4, 3), device=device, requires_grad=True)
        y = schuss.tensor(normal(4, 3, seed=1), device=device).sigmoid()
        return with_gradients(
            eval(formula, {"F": F, "x": x, "y": y, "labels": rows(0, 2, 1, 2, like=x)}), [x]
        )

    assert_all_close(run("cuda"), run("cpu"))


def network():
    schuss.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2))


def trained(method, route, wrap=lambda step: step):
    """A model after two steps on each device of `route`, with its average and its last loss."""
    model = network()
    optimizer, average = method(model.parameters()), optim.WeightAverage(model.parameters(), 0.5)

    @wrap
    def step(x, y):
        def closure():
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            return loss

        loss = optimizer.step(closure)
        average.update()
        return loss

    for device in route:
        model.to(device)
        for seed in range(2):
            loss = step(*(schuss.tensor(normal(16, width, seed=seed), device=device) for width in (8, 2)))
        assert all(slot.device == device for state in optimizer.state.values() for slot in state.values())
    return [loss, *model.state_dict().values(), *average.averages]


METHODS = {
    "SGD": lambda weights: optim.SGD(weights, 0.1, momentum=0.9, dampening=0.1),
    "RMSprop": lambda weights: optim.RMSprop(weights, normwise=True),
    "AdamW": lambda weights: optim.AdamW(weights, 0.01),
    "Muon": lambda weights: optim.Muon(weights, 0.01),
    "LBFGS": lambda weights: optim.LBFGS(weights, 0.1, max_iter=1),
}


@pytest.mark.parametrize("name", METHODS)
def test_an_optimiser_follows_its_model(name):
    assert_all_close(trained(METHODS[name], ["cuda", "cpu", "cuda"]), trained(METHODS[name], ["cpu"] * 3))


@pytest.mark.parametrize("route", [["cpu", "cuda"], ["cuda", "cpu"]])
def test_a_compiled_step_follows_its_model(route):
    expected = trained(METHODS["AdamW"], ["cpu"] * 2)
    assert_all_close(trained(METHODS["AdamW"], route, schuss.compile), expected, route[-1])


def test_compiled_results_are_where_eager_ones_are():
    def function(x, host):
        host.add_(x.sum())
        return x.T * 2, x.sum().cpu(), host * 3, host.cuda(), schuss.zeros(2, device=x.device)

    compiled = schuss.compile(function)
    for device in ("cuda", "cuda", "cpu"):
        x, hosts = schuss.tensor(normal(3, 4), device=device)[:, 1:], [schuss.ones(2), schuss.ones(2)]
        for got, expected in zip(compiled(x, hosts[0]), function(x, hosts[1]), strict=True):
            assert_close(got, expected.cpu(), expected.device)
        assert_close(*hosts, "cpu")
    assert compiled.traces == 2


def test_a_compiled_function_leaves_gradients_with_their_tensors():
    host, w = schuss.ones(2, requires_grad=True), schuss.ones(2, device="cuda", requires_grad=True)
    accumulate = schuss.compile(lambda x: (host * w * x).sum().backward())
    for _ in range(3):
        accumulate(np.float32([1, 2]))
    assert_close(host.grad, schuss.tensor([3.0, 6.0]), "cpu")
    assert_close(w.grad, schuss.tensor([3.0, 6.0]))


def test_a_compiled_function_refuses_an_alias_of_what_it_writes():
    state = schuss.ones(4, device="cuda")
    with pytest.raises(schuss.TraceError, match="Pass a copy"):
        schuss.compile(lambda x: state.add_(1)[:2] + x)(state[2:])


@pytest.mark.parametrize("count", [0, 1, 41])
@pytest.mark.parametrize(("home", "device"), [("cuda", None), ("cpu", "cuda"), ("cuda", "cpu")])
def test_predict_gives_numpy_and_leaves_the_model_where_it_is(home, device, count):
    x, model = normal(count, 8), network().to(home)
    got = schuss.predict(model, x, device=device)
    np.testing.assert_allclose(got, network().eval()(schuss.tensor(x)).numpy(), rtol=1e-4, atol=1e-5)
    assert type(got) is np.ndarray and model[0].weight.device == home


def test_weights_move_through_files(tmp_path):
    expected, blank = network().state_dict(), network().cuda()
    schuss.save(network().cuda().state_dict(), tmp_path / "weights")
    assert_all_close(map(schuss.load(tmp_path / "weights").get, expected), expected.values(), "cpu")
    nn.init.zeros_(blank[0].weight)
    blank.load_state_dict(schuss.load(tmp_path / "weights"))
    assert_all_close(blank.state_dict().values(), expected.values())


def test_a_deep_copy_stays_and_a_pickle_opens_without_a_gpu(monkeypatch):
    model, expected = network().cuda(), network().state_dict().values()
    assert_all_close(copy.deepcopy(model).state_dict().values(), expected)
    pickled = pickle.dumps(model)
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert_all_close(pickle.loads(pickled).state_dict().values(), expected, "cpu")


def test_an_optimiser_loads_the_state_of_another_device():
    def stepped(model, state=None):
        optimizer = optim.Adam(model.parameters())
        if state:
            optimizer.load_state_dict(state)
        model(schuss.tensor(normal(4, 8))).square().sum().backward()
        optimizer.step()
        return optimizer.state_dict()

    got = stepped(network().cuda(), stepped(network(), stepped(network().cuda())))
    expected = stepped(network(), stepped(network(), stepped(network())))
    assert_close(got["state"][0]["exp_avg"], expected["state"][0]["exp_avg"])


def test_the_exported_file_is_the_same(tmp_path):
    pytest.importorskip("onnx")
    for device in ("cpu", "cuda"):
        schuss.export_onnx(network().to(device), schuss.zeros(2, 8, device=device), tmp_path / device)
    assert (tmp_path / "cuda").read_bytes() == (tmp_path / "cpu").read_bytes()


def test_a_full_device_is_explained():
    with pytest.raises(MemoryError, match="GPU is full"):
        schuss.zeros(1 << 40, device="cuda")
    assert schuss.ones(2, device="cuda").sum().item() == 2


def without_device(status):
    """A CuPy whose runtime fails with one of CUDA's error codes, or else finds only a V100."""

    class CUDARuntimeError(RuntimeError):
        pass

    def count():
        if status:
            raise CUDARuntimeError
        return 1

    CUDARuntimeError.status = status
    package = ModuleType("cupy")
    package.ndarray = type("ndarray", (), {})
    runtime = SimpleNamespace(getDeviceCount=count, CUDARuntimeError=CUDARuntimeError)
    package.cuda = SimpleNamespace(runtime=runtime, Device=lambda: SimpleNamespace(compute_capability="70"))
    return package


@pytest.mark.parametrize(
    ("package", "cause"),
    [
        (None, r"schuss\[cuda\]"),
        (without_device(35), "driver is missing"),
        (without_device(100), "no GPU"),
        (without_device(0), r"capability 7\.0.*Turing"),
    ],
)
def test_what_is_missing_is_named(monkeypatch, package, cause):
    monkeypatch.setitem(sys.modules, "cupy", package)
    model = network()
    assert not schuss.cuda.is_available()
    for ask in (model.cuda, lambda: schuss.predict(model, normal(1, 8), device="cuda")):
        with pytest.raises(schuss.DeviceError, match=cause):
            ask()


@pytest.mark.parametrize("wrap", [lambda step: step, schuss.compile])
def test_sparse_gradients_matrices_and_reducing_scatters(wrap):
    def run(device):
        schuss.manual_seed(0)
        table = nn.Embedding(5000, 4, sparse=True).to(device)
        optimizer = schuss.optim.SparseAdam(table.parameters(), 0.1)
        mixing = schuss.sparse_coo_tensor([[0, 2, 2], [1, 1, 3]], [1.0, 2.0, 3.0], (4, 4), device=device)

        @wrap
        def step(ids):
            optimizer.zero_grad()
            vectors = table(ids)
            (mixing @ vectors.index_reduce(0, ids % 3, vectors.sin(), "amax")).square().sum().backward()
            optimizer.step()

        for ids in ([7, 4999, 7, 0], [1, 7, 2, 2]):
            step(schuss.tensor(ids, device=device))
        return [table.weight]

    assert_all_close(run("cuda"), run("cpu"))
