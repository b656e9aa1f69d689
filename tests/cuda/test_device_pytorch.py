"""PyTorch's own modules train on the GPU, wherever they lie."""

import copy

import numpy as np
import pytest
import torch

import schuss


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_a_module_and_its_optimiser_end_as_in_pytorchs_own_loop(home):
    if home == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU.")
    torch.manual_seed(0)
    ours = torch.nn.Sequential(torch.nn.Embedding(9, 2), torch.nn.Flatten(), torch.nn.Linear(6, 2)).to(home)
    theirs, x, y = copy.deepcopy(ours), torch.randint(9, (8, 3), device=home), torch.randn(8, 2, device=home)
    first, second = (torch.optim.SGD(model.parameters(), 0.1, momentum=0.9) for model in (ours, theirs))
    loss = torch.nn.MSELoss()
    schuss.fit(ours, x, y.requires_grad_(), loss=loss, optimizer=first, epochs=3, batch_size=8, device="cuda")
    for _ in range(3):
        second.zero_grad()
        loss(theirs(x), y).backward()
        second.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(first.state_dict()["state"], second.state_dict()["state"])
    np.testing.assert_allclose(schuss.predict(ours, x, device="cuda"), theirs(x).detach().cpu(), atol=1e-5)
