"""The peers in the benchmarks are given the same networks as schuss."""

import numpy as np
import pytest
import torch

import networks
import schuss
from workloads import WORKLOADS, parse

NAMES = [*WORKLOADS, "physics", *(f"random/0/{number}" for number in range(12))]


def built(lib, name):
    """The model without its dropout, its loss and a few rows."""
    workload = parse(name)
    model = networks.network(lib, workload)
    for module in model.modules():
        module.training = not isinstance(module, lib.nn.Dropout)
    x, y = type(workload)(workload.kind, workload.dims, 4, 1).data()
    return model, networks.loss(lib, workload), lib.from_numpy(x), lib.from_numpy(y)


@pytest.mark.parametrize("name", NAMES)
def test_pytorch_gives_the_same_loss(name):
    ours, our_loss, x, y = built(schuss, name)
    theirs, their_loss, their_x, their_y = built(torch, name)
    ours.load_state_dict({key: schuss.tensor(value.numpy()) for key, value in theirs.state_dict().items()})
    expected = their_loss(theirs(their_x), their_y).item()
    assert our_loss(ours(x), y).item() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_jax_gives_the_same_loss(name, monkeypatch):
    jax = pytest.importorskip("jax")
    import jax_layers
    import with_jax

    design, (model, loss, x, y) = parse(name).design, built(torch, name)
    params = {}
    for number, (key, value) in enumerate(model.named_parameters()):
        layer, array = model.get_submodule(key.rpartition(".")[0]), value.detach().numpy()
        is_product = isinstance(layer, torch.nn.Linear | torch.nn.Conv1d | torch.nn.Conv2d)
        params[number] = np.moveaxis(array, [1, 0], [-2, -1]) if is_product and array.ndim > 1 else array
    monkeypatch.setitem(jax_layers.PLAIN, "Dropout", lambda x, share: x)
    if len(design.row) > 1:  # the channels come first in PyTorch's flattened rows
        monkeypatch.setitem(
            jax_layers.PLAIN, "Flatten", lambda x: jax.numpy.moveaxis(x, -1, 1).reshape(len(x), -1)
        )

    @jax.jit
    def their_loss(params, x, y):
        return with_jax.LOSSES[design.loss](
            jax_layers.Network(params, None, "float32")(x, design.layers), y
        ).mean()

    got = their_loss(params, np.moveaxis(x.numpy(), 1, -1), y.numpy())
    assert float(got) == pytest.approx(loss(model(x), y).item(), rel=1e-3)
