"""What holds of every module: members, modes, errors, hooks and summaries."""

import copy
import pickle
from collections import OrderedDict

import numpy as np
import pytest

import schuss
from schuss import nn, optim, tensor
from schuss.nn import functional as F
from schuss.nn.inputs import example_inputs


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(schuss.ones(1))
        self.register_buffer("scratch", schuss.zeros(1), persistent=False)
        self.body = nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Linear(64, 10))

    def forward(self, x):
        return self.body(x) * self.gain


def test_members_are_found_by_path():
    net = Net()
    assert [name for name, _ in net.named_modules()] == ["", "body", "body.0", "body.1", "body.2"]
    assert [name for name, _ in net.named_parameters(recurse=False)] == ["gain"]
    assert "scratch" in dict(net.named_buffers()) and "scratch" not in net.state_dict()
    assert net.get_submodule("body.2") is net.body[-1]
    with pytest.raises(TypeError, match="gain is a Parameter"):
        net.gain = net.gain * 2


def test_double_converts_floats_in_place():
    net = Net()
    before = list(net.parameters())
    assert all(a is b for a, b in zip(before, net.double().parameters(), strict=True))
    assert {value.dtype.name for value in net.state_dict().values()} == {"float64", "int64"}
    with pytest.raises(ValueError, match="mps"):
        net.to("mps")


@pytest.mark.parametrize("copied", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_layer_used_twice_is_one_set_of_weights(copied):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, 3)
    model = copied(nn.Sequential(layer, layer))
    model(tensor([[1.0]])).sum().backward()
    (weight,) = model.parameters()
    assert weight.grad.item() == 6 and list(model.state_dict()) == ["0.weight", "1.weight"]


def test_lists_and_dictionaries_of_members():
    a, b, c = nn.ReLU(), nn.Tanh(), nn.Linear(1, 1)
    model = nn.Sequential(a, c).insert(1, b)
    assert list(model) == [a, b, c] and list(model[1:].append(a)) == [b, c, a]
    assert list(model[1:].state_dict()) == ["2.weight", "2.bias"]
    del model[0]
    model[0] = a
    assert list(model.state_dict()) == ["1.weight", "1.bias"] and model.pop() is c and list(model) == [a]
    assert nn.Sequential(OrderedDict(head=c)).head is c
    heads = nn.ModuleDict({"x": a})
    heads["y"] = c
    assert "y" in heads and list(heads.state_dict()) == ["y.weight", "y.bias"]
    assert list(nn.ParameterList([schuss.ones(2), c.bias]).state_dict()) == ["0", "1"]
    with pytest.raises(TypeError, match="Sequential holds"):
        nn.Sequential([a, b])


def test_a_module_without_forward_says_so():
    with pytest.raises(NotImplementedError, match="ModuleList has no forward"):
        nn.ModuleList()(schuss.ones(1))


def test_a_boolean_mask_in_an_example_stays_boolean():
    class Padded(nn.TransformerEncoderLayer):
        def forward(self, x, hidden):
            return super().forward(x, src_key_padding_mask=hidden)

    model, example = Padded(4, 2, 8, batch_first=True), (np.ones((2, 3, 4), int), np.zeros((2, 3), bool))
    assert [x.dtype for x in example_inputs(model, example)] == [np.int64, bool]


def test_a_residual_adds_its_input():
    assert nn.Residual(nn.ReLU())(tensor([-1.0, 2.0])).tolist() == [-1, 4]


@pytest.mark.parametrize("run", [lambda f: f, schuss.compile])
def test_a_shape_error_names_the_layer_and_both_shapes(run):
    net = Net()
    net.body[1] = nn.Linear(64, 50)
    with pytest.raises(ValueError, match=r"^body\.2: Linear\(64, 10\): .*\(3, 50\).*\(10, 64\)"):
        run(net)(schuss.zeros(3, 4))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(3, 8, 3), (2, 1, 9, 9)),
        (nn.Conv2d(3, 8, 5), (2, 3, 9, 4)),
        (nn.Conv1d(3, 8, 3), (2, 3, 9, 9)),
        (nn.MaxPool2d(3), (2, 3, 2, 2)),
        (nn.AdaptiveAvgPool2d(1), (2, 3)),
        (nn.BatchNorm2d(3), (2, 4, 5, 5)),
        (nn.BatchNorm1d(3), (1, 3)),
        (nn.LayerNorm(8), (2, 1)),
        (nn.GroupNorm(2, 4), (2, 6)),
        (nn.Residual(nn.Linear(4, 1)), (2, 4)),
        (nn.RMSNorm(4), (3, 2, 6)),
        (nn.Softmax(), (2, 3, 4)),
    ],
)
def test_an_impossible_shape_names_the_layer(layer, shape):
    with pytest.raises(ValueError, match=r"^1[.:]") as caught:
        nn.Sequential(nn.Identity(), layer)(schuss.zeros(shape))
    assert str(shape) in str(caught.value) and type(layer).__name__ in str(caught.value)


@pytest.mark.parametrize(
    ("layer", "arguments", "option"),
    [
        (nn.Linear, (2.5, 3), "in_features"),
        (nn.Dropout, (1.5,), "p"),
        (nn.GELU, ("fast",), "approximate"),
        (nn.Conv2d, (3, 8, 3, 1, 0, 1, 2), "groups"),
        (nn.Conv2d, (3, 8, 3, 2, "same"), "stride"),
        (nn.Conv2d, (3, 8, (3, 3, 3)), "kernel_size"),
        (nn.Conv1d, (3, 8, 3, 1, -1), "padding"),
        (nn.MaxPool2d, (2, 2, 2), "padding"),
        (nn.AvgPool1d, (2, 0), "stride"),
        (nn.AdaptiveMaxPool2d, (0,), "output_size"),
        (nn.BatchNorm2d, (3, 1e-5, 2), "momentum"),
        (nn.GroupNorm, (3, 4), "num_groups"),
        (nn.Embedding, (4, 2, 4), "padding_idx"),
        (nn.MultiheadAttention, (8, 3), "num_heads"),
        (nn.TransformerEncoderLayer, (8, 3), "nhead"),
        (nn.HuberLoss, ("mean", 0), "delta"),
    ],
)
def test_an_impossible_option_names_the_layer(layer, arguments, option):
    with pytest.raises(ValueError, match=f"^{layer.__name__}: {option} must be"):
        layer(*arguments)


@pytest.mark.parametrize("run", [lambda f: f, schuss.compile])
def test_an_index_outside_the_table_is_named(run):
    embed = run(nn.Embedding(5, 2))
    for index in (5, -1):
        with pytest.raises(IndexError, match=f"index {index} "):
            embed(tensor([0, index]))


@pytest.mark.parametrize("run", [lambda f: f, schuss.compile])
@pytest.mark.parametrize("mask", [[[True, True], [False, False]], [[0.0, 0.0], [-np.inf, -np.inf]]])
def test_a_query_with_every_key_masked_gives_zeros(run, mask):
    def attend(*qkv):
        qkv = [x.detach().requires_grad_() for x in qkv]
        output = F.scaled_dot_product_attention(*qkv, tensor(mask))
        return output, *schuss.autograd.grad(output.sum(), qkv)

    output, *gradients = run(attend)(*schuss.randn(3, 2, 4))
    assert output[0].all() and not output[1].any()
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_a_fully_padded_sequence_has_zero_weights():
    x = schuss.randn(3, 2, 4)
    output, weights = nn.MultiheadAttention(4, 2)(x, x, x, tensor([[False] * 3, [True] * 3]))
    assert output.isfinite().all() and weights[0].all() and not weights[1].any()


def test_attention_drops_weights_only_in_training():
    layer, x = nn.MultiheadAttention(4, 1, dropout=0.5), schuss.randn(40, 4)
    assert 0.45 < (layer(x, x, x)[1] == 0).float().mean() < 0.55
    assert layer.eval()(x, x, x)[1].all()


@pytest.mark.parametrize("run", [lambda f: f, schuss.compile])
def test_dropout_draws_new_masks_and_repeats_them_under_a_seed(run):
    layer, ones = nn.Dropout(0.75), schuss.ones(10_000)
    drop = run(layer)
    schuss.manual_seed(1)
    first, second = drop(ones), drop(ones)
    assert set(first.tolist()) == {0, 4} and abs(first.mean() - 1) < 0.06 and not first.equal(second)
    schuss.manual_seed(1)
    assert drop(ones).equal(first)
    layer.eval()
    assert drop(ones).equal(ones)


def test_dropout_of_channels_and_of_everything():
    dropped = nn.Dropout2d()(schuss.ones(8, 8, 2, 3))
    assert set(dropped.sum((2, 3)).flatten().tolist()) == {0, 12}
    assert F.dropout(tensor([np.inf, 1.0]), 1.0).tolist() == [0, 0]


def test_batch_norm_is_accurate_far_from_zero():
    output = nn.BatchNorm1d(1)(schuss.randn(256, 1) + 10_000)
    assert abs(output.std() - 1) < 0.01


def test_one_hot():
    assert F.one_hot(tensor([[2], [0]])).tolist() == [[[0, 0, 1]], [[1, 0, 0]]]
    with pytest.raises(IndexError, match="Label 2 "):
        F.one_hot(tensor([2]), 2)


@pytest.mark.parametrize("run", [lambda f: f, schuss.compile])
def test_clipping_limits_the_step(run):
    a, b = nn.Parameter(schuss.zeros(1)), nn.Parameter(schuss.zeros(1))
    optimizer = optim.SGD([a, b], lr=1.0)

    def step(limit):
        optimizer.zero_grad()
        (3 * a + 4 * b).sum().backward()
        norm = nn.utils.clip_grad_norm_([a, b], limit)
        nn.utils.clip_grad_value_(b, 2.0)
        optimizer.step()
        return norm

    assert [run(step)(limit).item() for limit in (1.0, 10.0)] == [5, 5]
    assert (a.item(), b.item()) == pytest.approx((-0.6 - 3, -0.8 - 2))


def test_a_hook_can_replace_the_output_until_it_is_removed():
    layer, x = nn.ReLU(), tensor([1.0])
    compiled = schuss.compile(layer)
    assert compiled(x).item() == 1
    handle = layer.register_forward_hook(lambda module, args, output: output + args[0])
    assert layer(x).item() == compiled(x).item() == 2
    handle.remove()
    assert layer(x).item() == compiled(x).item() == 1


def test_the_summary_counts_each_parameter_once_and_changes_nothing():
    net = Net()
    net.body[0].requires_grad_(False)
    summary = schuss.summary(net, np.ones((5, 4)))
    assert [tuple(row) for row in summary.rows] == [
        ("body.0", "Linear(4, 64)", ((5, 64),), 320),
        ("body.1", "BatchNorm1d(64)", ((5, 64),), 128),
        ("body.2", "Linear(64, 10)", ((5, 10),), 650),
        ("", "Net()", ((5, 10),), 1),
    ]
    assert str(summary).endswith("1,099 parameters, 779 trainable")
    assert net.training and net.body[1].num_batches_tracked.item() == 0


def test_a_pretrained_embedding_is_frozen():
    table = schuss.randn(4, 2)
    layer = nn.Embedding.from_pretrained(table)
    assert layer(schuss.tensor([3])).equal(table[3:]) and not layer.weight.requires_grad


def test_padding_by_nothing_gives_a_copy():
    x = schuss.zeros(3)
    nn.functional.pad(x, (0, 0)).add_(1)
    nn.functional.pad(x, (0, -1)).add_(1)
    assert not x.any()


def test_a_buffer_that_forward_assigns_is_carried_from_step_to_step():
    class Centred(nn.Linear):
        def forward(self, x):
            before = self.mean
            self.mean = (before + x.mean(0)) / 2
            return super().forward(x - before)

    model = Centred(2, 1)
    model.register_buffer("mean", schuss.zeros(2))
    eager, x, y = copy.deepcopy(model), schuss.randn(6, 2), schuss.randn(6)
    optimizer = schuss.optim.SGD(eager.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.mse_loss(eager(x), y).backward()
        optimizer.step()
    options = {"optimizer": schuss.optim.SGD(model.parameters(), 0.1), "batch_size": None, "progress": False}
    schuss.fit(model, x, y, loss=nn.MSELoss(), epochs=3, **options)
    assert model.mean.allclose(eager.mean) and model.weight.allclose(eager.weight)
