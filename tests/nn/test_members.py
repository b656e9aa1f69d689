"""How a module's tensors are placed, reached, made late, and computed from others."""

import copy

import numpy as np
import pytest
import torch

import schuss
from schuss import nn
from schuss.nn import functional as F
from schuss.nn.utils import parametrizations, parametrize


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Linear(2, 3, device="cpu", dtype=schuss.float64),
        lambda: nn.Linear(2, 3, True, None, schuss.float64),
        lambda: nn.BatchNorm2d(2, dtype=schuss.float64),
        lambda: nn.LSTM(2, 3, dtype=schuss.float64),
        lambda: nn.Embedding(2, 3, dtype=schuss.float64),
        lambda: nn.Transformer(4, 2, 1, 1, 4, dtype=schuss.float64),
        lambda: nn.PReLU().type(schuss.float64),
    ],
)
def test_a_layer_takes_a_type(build):
    assert {x.dtype.name for x in build().state_dict().values() if x.is_floating_point()} == {"float64"}


def test_a_compiled_loss_notices_a_changed_option():
    loss = nn.HuberLoss()
    compiled, x, y = schuss.compile(loss), schuss.tensor([4.0]), schuss.zeros(1)
    assert compiled(x, y).item() == 3.5
    loss.delta = 2.0
    assert compiled(x, y).item() == 6


def test_members_are_reached_as_in_pytorch():
    def facts(lib):
        model = lib.nn.Sequential(lib.nn.Linear(1, 2), lib.nn.BatchNorm1d(2)) + lib.nn.Sequential(
            lib.nn.ReLU()
        )
        model.set_submodule("2", model[0])
        model._modules["last"] = lib.nn.ParameterDict({"b": lib.ones(1), "a": lib.nn.Parameter(lib.ones(2))})
        model[1].scale = lib.nn.Buffer(lib.ones(1), persistent=False)
        layers = lib.nn.ModuleList([None])
        layers += [model[0]]
        return [
            *map(list, (model._modules, model[0]._parameters, model[1]._buffers, layers.state_dict())),
            [name for name, _ in model.named_parameters(remove_duplicate=False)],
            [(key, x.requires_grad) for key, x in model.state_dict(prefix="m.", keep_vars=True).items()],
            [x is None for x in reversed(layers)],
            (model.get_parameter("2.bias") is model[0].bias, model.get_buffer("1.scale") is model[1].scale),
            (isinstance(model, lib.nn.ModuleList), len(model[:2] * 2)),
        ]

    assert facts(schuss) == facts(torch)


def test_extra_state_and_assigned_tensors_are_loaded():
    class Counting(nn.Linear):
        count = 0

        def get_extra_state(self):
            return self.count

        def set_extra_state(self, count):
            self.count = count

    saved, model = Counting(1, 1).double(), nn.Sequential(Counting(1, 1))
    saved.count = 7
    model.load_state_dict(saved.state_dict(prefix="0."), assign=True)
    assert model[0].count == 7 and model[0].weight.dtype == np.float64 and model[0].weight.equal(saved.weight)


def test_parameters_go_to_a_vector_and_back():
    layer = nn.Linear(2, 2)
    nn.utils.vector_to_parameters(schuss.arange(6.0), layer.parameters())
    assert layer.bias.tolist() == [4, 5] and nn.utils.parameters_to_vector(layer.parameters()).tolist() == [
        *range(6)
    ]


def lazy_model(lib):
    layers = lib.nn.LazyConv2d(4, 3, groups=2), lib.nn.LazyBatchNorm2d(), lib.nn.LazyConvTranspose2d(2, 2)
    return lib.nn.Sequential(*layers, lib.nn.Flatten(), lib.nn.LazyLinear(3))


def test_lazy_layers_take_their_sizes_from_a_call_or_a_state(assert_close):
    model, loaded, peer, x = (
        lazy_model(schuss),
        lazy_model(schuss),
        lazy_model(torch),
        schuss.randn(2, 6, 5, 5),
    )
    optimizer = schuss.optim.Adam(model.parameters())
    with pytest.raises(schuss.TraceError, match="Call the model on a batch"):
        schuss.compile(model)(x)
    model(x).sum().backward()
    optimizer.step()
    assert model[-1].bias.all() and type(model[0]) is nn.Conv2d and model[-1].in_features == 32
    loaded.load_state_dict(model.state_dict())
    peer.load_state_dict({key: torch.tensor(value.numpy()) for key, value in model.state_dict().items()})
    assert_close([loaded(x)], [peer(torch.tensor(x.numpy()))], 1e-5)


@pytest.mark.parametrize(
    ("normalize", "remove"),
    [
        (nn.utils.weight_norm, nn.utils.remove_weight_norm),
        (nn.utils.spectral_norm, nn.utils.remove_spectral_norm),
        (parametrizations.weight_norm, lambda layer: parametrize.remove_parametrizations(layer, "weight")),
        (parametrizations.spectral_norm, lambda layer: parametrize.remove_parametrizations(layer, "weight")),
    ],
)
def test_a_normalised_layer_is_fitted_copied_and_made_plain(normalize, remove, assert_close):
    layer, x, y = normalize(nn.Linear(3, 2)), schuss.randn(8, 3), schuss.randn(8, 2)
    eager = copy.deepcopy(layer)
    optimizer = schuss.optim.SGD(eager.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        F.mse_loss(eager(x), y).backward()
        optimizer.step()
    options = {"optimizer": schuss.optim.SGD(layer.parameters(), 0.1), "batch_size": None, "progress": False}
    schuss.fit(layer, x, y, loss=nn.MSELoss(), epochs=3, **options)
    assert_close(layer.state_dict().values(), eager.state_dict().values(), 1e-5)
    assert type(remove(layer.eval())) is nn.Linear and sorted(layer.state_dict()) == ["bias", "weight"]
    assert_close([layer(x)], [eager.eval()(x)], 1e-5)


def test_a_normalised_weight_can_be_set():
    spectral, magnitude = (
        nn.utils.spectral_norm(nn.Linear(2, 2)),
        parametrizations.weight_norm(nn.Linear(2, 1)),
    )
    nn.init.eye_(spectral.weight)
    assert spectral.weight_orig.tolist() == [[1, 0], [0, 1]]
    magnitude.weight = schuss.tensor([[3.0, 4.0]])
    assert magnitude.parametrizations.weight.original0.item() == 5
    older = nn.utils.weight_norm(nn.Linear(2, 1))
    magnitude.load_state_dict(older.state_dict())
    assert magnitude.weight.equal(older.weight)


@pytest.mark.parametrize("layer", [nn.AlphaDropout(0.3), nn.FeatureAlphaDropout(0.3)])
def test_alpha_dropout_keeps_the_moments(layer):
    x = schuss.randn(200, 200, 2)
    dropped = layer(x)
    assert abs(dropped.mean()) < 0.02 and abs(dropped.std() - 1) < 0.02
    assert (
        abs(np.unique(dropped.numpy(), return_counts=True)[1].max() / x.numel() - 0.3) < 0.01
        and layer.eval()(x) is x
    )


@pytest.mark.parametrize(("layer", "shape"), [(nn.Dropout1d(), (50, 4)), (nn.Dropout3d(), (5, 9, 2, 1, 2))])
def test_whole_channels_are_dropped(layer, shape):
    assert set(layer(schuss.ones(shape)).view(-1, 4).sum(1).tolist()) == {0, 8}


def test_a_hard_gumbel_draw_is_one_hot_with_the_softmaxs_odds():
    logits = schuss.tensor([0.1, 0.2, 0.7]).log().expand(10_000, 3).clone().requires_grad_()
    draws = F.gumbel_softmax(logits, 0.5, hard=True)
    assert set(draws.flatten().tolist()) == {0, 1} and draws.mean(0).allclose(logits[0].exp(), atol=0.02)
    assert schuss.autograd.grad(draws[:, 0].sum(), logits)[0][:, 0].mean() > 0


def test_a_module_compiles_in_place_and_its_copy_has_its_own_weights():
    layer, x = nn.Linear(schuss.tensor(2), np.int64(1)), schuss.ones(2)
    layer.compile()
    twin = copy.deepcopy(layer)
    nn.init.ones_(twin.weight), nn.init.zeros_(layer.weight)
    assert (layer(x).item(), twin(x).item(), layer.forward.traces) == (0, 2, 1)
