"""Hooks of modules and tensors: against PyTorch, and never skipped by `compile` or `fit`."""

import copy

import pytest
import torch

import schuss
from schuss import nn


def model_of(lib):
    model = lib.nn.Sequential(lib.nn.Linear(3, 4), lib.nn.Tanh(), lib.nn.Linear(4, 1))
    for parameter in model.parameters():
        parameter.data.copy_(lib.arange(parameter.numel()).reshape(parameter.shape).sin())
    return model


def batch_of(lib):
    return lib.arange(15).reshape(5, 3).cos()


def halve_output_gradient(module, args, output):
    output.register_hook(lambda g: g * 0.5)


# Each changes the gradients.
HOOKS = {
    "pre": lambda m: m[1].register_forward_pre_hook(lambda _, args: args[0] * 2),
    "pre with keywords": lambda m: m[2].register_forward_pre_hook(
        lambda _, args, kwargs: ((), {"input": -args[0]}), with_kwargs=True
    ),
    "forward": lambda m: m[0].register_forward_hook(lambda _, args, kwargs, y: y + 1, with_kwargs=True),
    "backward": lambda m: m[1].register_full_backward_hook(lambda _, inner, outer: (inner[0] + outer[0],)),
    "backward pre": lambda m: m[0].register_full_backward_pre_hook(lambda _, outer: (outer[0].clamp(min=0),)),
    "parameter": lambda m: m[0].weight.register_hook(lambda g: g.tril()),
    "accumulated": lambda m: m[0].bias.register_post_accumulate_grad_hook(
        lambda p: setattr(p, "grad", p.grad * 3)
    ),
    "activation": lambda m: m[1].register_forward_hook(halve_output_gradient),
}
pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook is firing")


def gradients(model, x):
    model.zero_grad()
    model(x).square().mean().backward()
    return [parameter.grad.clone() for parameter in model.parameters()]


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_acts_as_in_pytorch_from_registration_to_removal(kind, assert_close):
    model, peer, x = model_of(schuss), model_of(torch), batch_of(schuss)
    step, wrapped = schuss.compile(lambda x: gradients(model, x)), schuss.compile(model)

    def check():
        expected = gradients(peer, batch_of(torch))
        for _ in range(2):
            assert_close(gradients(model, x), expected, 1e-5)
            assert_close(step(x), expected, 1e-5)
            assert_close(gradients(wrapped, x), expected, 1e-5)

    check()
    with HOOKS[kind](model), HOOKS[kind](peer):
        check()
    check()


@pytest.mark.parametrize("kind", ["pre", "backward", "parameter", "accumulated"])
def test_fit_runs_hooks(kind, assert_close):
    model, peer = model_of(schuss), model_of(torch)
    HOOKS[kind](model), HOOKS[kind](peer)
    optimizer = torch.optim.SGD(peer.parameters(), 0.1)
    for _ in range(3):
        gradients(peer, batch_of(torch))
        optimizer.step()
    options = {"optimizer": schuss.optim.SGD(model.parameters(), 0.1), "batch_size": None, "progress": False}
    schuss.fit(model, batch_of(schuss), schuss.zeros(5, 1), loss=nn.MSELoss(), epochs=3, **options)
    assert_close(model.parameters(), peer.parameters(), 1e-5)


@pytest.mark.parametrize("run", [lambda f: f, schuss.compile])
def test_hooks_that_record_see_every_call(run, assert_close):
    def recorded(lib, run):
        model, seen, of_bias = model_of(lib), [], []
        model[0].register_forward_hook(lambda _, args, y: seen.append(y.detach()))
        model[0].register_backward_hook(lambda _, inner, outer: seen.append(outer[0]))
        model[2].bias.register_hook(of_bias.append)
        step = run(lambda x: gradients(model, x))
        for scale in range(4):
            step(batch_of(lib) * scale)
        return seen + of_bias

    with pytest.warns(FutureWarning):
        expected = recorded(torch, lambda f: f)
    assert_close(recorded(schuss, run), expected, 1e-5)


def test_a_backward_hook_has_none_for_what_gets_no_gradient():
    class Pair(nn.Module):
        def forward(self, x, factor, y):
            return x * factor, y + 1

    layer, seen = Pair(), []
    layer.register_full_backward_hook(lambda _, *gradients: seen.extend(gradients))
    layer(schuss.ones(1, requires_grad=True), 3, schuss.ones(1, requires_grad=True))[0].relu_().backward()
    assert [[g if g is None else g.item() for g in side] for side in seen] == [[3, None, None], [1, None]]


def test_a_hook_cannot_change_a_gradients_shape():
    x = schuss.ones(2, requires_grad=True)
    x.register_hook(lambda g: g.sum())
    with pytest.raises(TypeError, match=r"gradient of shape \(2,\)"):
        x.sum().backward()


def test_hooks_edit_the_state_on_its_way_out_and_in():
    def rename(old, new):
        return lambda module, state, prefix, *_: state.update({prefix + new: state.pop(prefix + old)})

    model, reports = model_of(schuss), []
    model[2].register_state_dict_post_hook(rename("bias", "offset"))
    model[2].register_load_state_dict_pre_hook(rename("offset", "bias"))
    model.register_load_state_dict_post_hook(lambda _, report: reports.append(report))
    state = copy.deepcopy(model.state_dict())
    state["2.offset"] += 5
    assert reports == [] and [model.load_state_dict(state)] == reports
    assert model[2].bias.item() == 5 and "2.offset" in state


def test_fit_and_predict_run_the_hooks_of_the_model_and_of_the_loss():
    model, loss, x = nn.Linear(1, 1), nn.MSELoss(), schuss.zeros(4, 1)
    model.register_forward_hook(lambda _, args, y: y * 0 + 3)
    loss.register_forward_pre_hook(lambda _, args: (args[0], args[1] + 1))
    history = schuss.fit(
        model, x, x, loss=loss, optimizer=schuss.optim.SGD(model.parameters(), 0.1), epochs=1, progress=False
    )
    assert history.loss == [4] and (schuss.predict(model, x) == 3).all()
