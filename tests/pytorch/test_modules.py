"""What a module of PyTorch's may hold or do besides its arithmetic is followed, or refused."""

import copy
import pickle
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import schuss

X = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))
OURS = schuss.tensor(X.numpy())


class Calling(nn.Linear):
    def __init__(self, function, **attributes):
        super().__init__(4, 3)
        self.function = function
        self.register_buffer("table", None, persistent=False)
        self.register_buffer("queue", torch.zeros(1, 3))
        vars(self).update(attributes)

    def forward(self, x):
        return self.function(self, super().forward(x))


def cached(self, y):
    if self.length < len(y):
        self.length, self.table = len(y), torch.arange(len(y))[:, None]
    return y * self.table[: len(y)]


def masked():
    model = nn.Linear(4, 3)
    model.weight.register_hook(lambda gradient: gradient * torch.tensor([1, 0, 2, 0]))
    return model


def distilled():
    teacher = nn.Linear(3, 3)
    return Calling(lambda self, y: y * torch.no_grad()(teacher)(y))


FOLLOWED = {
    "a cache in a buffer": lambda: Calling(cached, length=0),
    "a plain tensor as state": lambda: Calling(lambda self, y: y * self.n.add_(1) + self.n, n=torch.ones(3)),
    "a hook on a weight": masked,
    "a teacher": distilled,
    "checkpointing": lambda: Calling(lambda self, y: checkpoint(torch.sin, y, use_reentrant=False)),
    "reentrant checkpointing": lambda: Calling(lambda self, y: checkpoint(torch.sin, y, use_reentrant=True)),
    "pruning": lambda: prune.l1_unstructured(nn.Linear(4, 3), "weight", 0.5),
    "spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 3)),
    "DataParallel": lambda: nn.DataParallel(nn.Linear(4, 3)).cpu(),
    "torch.compile": lambda: torch.compile(nn.Linear(4, 3), backend=lambda *_: pytest.fail("compiled")),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_gradients_are_pytorchs_call_after_call(name):
    def gradients(model, x):
        for _ in range(3):
            model(x).square().sum().backward()
        return [weight.grad.numpy() for weight in model.parameters()]

    def made():
        torch.manual_seed(0)
        return FOLLOWED[name]()

    found = gradients(schuss.from_torch(made()), OURS)
    with torch.compiler.set_stance("force_eager"):
        for ours, theirs in zip(found, gradients(made(), X), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_what_would_be_lost_is_refused():
    tied, hooked = (nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 4)) for _ in range(2))
    tied[1].weight = nn.Parameter(tied[0].weight.t())
    hooked[0].register_full_backward_hook(print)
    growing = Calling(lambda self, y: setattr(self, "queue", torch.cat([self.queue, y.detach()])))
    for model, words in ((tied, "share memory"), (hooked, "backward hook"), (growing, "`queue` changes")):
        with pytest.raises(NotImplementedError, match=words):
            schuss.from_torch(model)(OURS)
    assert growing.queue.shape == (1, 3)
    model = schuss.from_torch(nn.Sequential(nn.Linear(4, 3)))
    model.add_module("0", schuss.nn.Linear(4, 2))
    with pytest.raises(ValueError, match="`0` was replaced"):
        model(OURS)


def test_a_weight_may_be_replaced_and_a_copy_has_its_own():
    model = schuss.from_torch(nn.Linear(4, 3, bias=False))
    assert not schuss.func.functional_call(model, {"weight": schuss.zeros(3, 4)}, OURS).any()
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        other.weight.data.zero_()
        assert not other(OURS).any() and model(OURS).all()


def test_a_result_that_the_module_keeps_can_be_read_and_copied():
    model = Calling(lambda self, y: setattr(self, "last", y) or y)
    expected = schuss.from_torch(model)(OURS).detach().numpy()
    for kept in model.last, copy.deepcopy(model).last, pickle.loads(pickle.dumps(model.last)):
        np.testing.assert_array_equal(kept.numpy(), expected)


def test_predict_follows_whatever_the_code_names():
    class Config:
        factor = 1.0

    class Model(nn.Module):
        shift = property(lambda self: shifts[0])

        def forward(self, x):
            return outsider(x) * Config.factor * settings.factor * weights + self.shift

    settings, weights, shifts = types.ModuleType("settings"), torch.ones(4), [0.0]
    settings.factor, model, outsider = 1.0, Model(), nn.Dropout(1.0).eval()
    for change in (
        lambda: None,
        lambda: setattr(Config, "factor", 2.0),
        lambda: setattr(settings, "factor", 3.0),
        lambda: weights.mul_(2),
        lambda: setattr(weights, "data", weights * 2),
        lambda: shifts.insert(0, 1.0),
        outsider.train,
    ):
        change()
        for _ in range(4):
            np.testing.assert_allclose(schuss.predict(model, X), model(X), rtol=1e-5)
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: -y):
        np.testing.assert_allclose(schuss.predict(model, X), model(X), rtol=1e-5)
