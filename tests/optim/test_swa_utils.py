import importlib

import numpy as np
import pytest
import torch

import schuss

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")


def utils(lib):
    return importlib.import_module(f"{lib.__name__}.optim.swa_utils")


@pytest.mark.parametrize("function", [None, "avg_fn", "multi_avg_fn"])
def test_an_averaged_model_follows_pytorch(function):
    def run(lib):
        rng, swa, model = np.random.default_rng(0), utils(lib), lib.nn.BatchNorm1d(2)
        options = {function: getattr(swa, f"get_ema_{function}")(0.7)} if function else {}
        average = swa.AveragedModel(model, **options)
        batches = [lib.tensor(rng.standard_normal((4, 2), np.float32)) for _ in range(3)]
        for batch in batches:
            model.weight.data.add_(model(batch).detach()[0])
            average.update_parameters(model)
        copied = average.module.running_var.tolist()
        swa.update_bn([(batch, None) for batch in batches], average)
        return {key: value.tolist() for key, value in average.state_dict().items()} | {"copied": copied}

    ours, theirs = run(schuss), run(torch)
    assert ours == {key: pytest.approx(value, rel=1e-5) for key, value in theirs.items()}


@pytest.mark.parametrize("arguments", [(0.05, 4), ([0.2], 3, "linear"), (0.05, 0)])
def test_the_rate_anneals_as_in_pytorch(arguments):
    def run(lib):
        schedule = utils(lib).SWALR(lib.optim.SGD([lib.zeros(1, requires_grad=True)], 0.1), *arguments)
        return [schedule.get_last_lr()] + [schedule.step() or schedule.get_last_lr() for _ in range(6)]

    np.testing.assert_allclose(run(schuss), run(torch))
