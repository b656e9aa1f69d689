"""Operations that PyTorch's dispatcher spells in its own way, in value and gradient."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import schuss

ADJACENCY = (torch.eye(4) + torch.eye(4).roll(1, 0)).to_sparse()


def reshaped_in_place(x, y):
    z = x * y
    z.unsqueeze_(1).transpose_(0, 2)
    return z.squeeze_(1) * z.shape[0] * z.dim()


def with_other_data(x, y):
    z = x.detach().clone()
    z.data = z.data[:1]
    return x * y * z * len(z) * (z.is_leaf + (z.grad_fn is None) + (x * y).is_leaf)


OPERATIONS = {
    "mse_loss": F.mse_loss,
    "l1_loss": F.l1_loss,
    "smooth_l1_loss": F.smooth_l1_loss,
    "huber_loss": lambda x, y: F.huber_loss(x, y, reduction="none", delta=0.5),
    "distributions": lambda x, y: torch.distributions.Normal(x, y.exp()).log_prob(y),
    "cdist": lambda x, y: torch.cdist(x, y, 1) + torch.cdist(x, y, compute_mode="use_mm_for_euclid_dist"),
    "unfold": lambda x, y: (x * y).unfold(1, 3, 2),
    "searchsorted": lambda x, y: torch.searchsorted(x.detach().sort().values, y.detach()) * x * y,
    "cartesian_prod": lambda x, y: torch.cartesian_prod(x[0], y[1]),
    "squeeze": lambda x, y: (x * y)[None].squeeze(()),
    "uniform_": lambda x, y: torch.empty_like(x).uniform_(2, 3).floor() * x * y,
    "grid_sample": lambda x, y: F.grid_sample(x[None, None], y.view(1, 3, 4, 2), "bicubic", "border", False),
    "sparse": lambda x, y: torch.sparse.mm(ADJACENCY, x) + torch.spmm(ADJACENCY, y) + ADJACENCY @ x,
    "with_other_data": with_other_data,
    "reshaped_in_place": reshaped_in_place,
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation(name, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)  # other tests turn it off
    arrays = np.random.default_rng(0).standard_normal((2, 4, 6), np.float32)

    def results(library, function):
        inputs = [library.tensor(array, requires_grad=True) for array in arrays]
        output = function(*inputs)
        return [x.detach().numpy() for x in (output, *library.autograd.grad(output.sin().sum(), inputs))]

    function = OPERATIONS[name]
    for ours, theirs in zip(
        results(schuss, schuss.from_torch(function)), results(torch, function), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4, strict=True)


def test_pytorchs_default_type_holds():
    def made():
        return torch.full((2,), 0.1), torch.linspace(0, 1, 4), torch.arange(3) / 3, torch.ones(2).float() / 3

    torch.set_default_dtype(torch.float64)
    try:
        for ours, theirs in zip(schuss.from_torch(made)(), made(), strict=True):
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-15, strict=True)
    finally:
        torch.set_default_dtype(torch.float32)
