"""Optimisers that users write as for PyTorch, with a `step` of their own."""

import copy

import pytest
import torch

import schuss


def averaging(lib):
    class Averaging(lib.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.1, "betas": (0.0, 0.5, 0.9), "beta": 10, "eps": None})

        def __setstate__(self, state):
            super().__setstate__(state)

        @lib.no_grad()
        def step(self):
            for group in self.param_groups:
                for weight in group["params"]:
                    state = self.state[weight]
                    state["step"] = state.get("step", 0) + 1
                    means = state.setdefault("means", [lib.zeros_like(weight) for _ in group["betas"]])
                    for mean, beta in zip(means, group["betas"], strict=True):
                        weight -= (
                            mean.mul_(beta).add_(weight.grad) * group["lr"] / group["beta"] / state["step"]
                        )

    return Averaging


def resumed_run(lib):
    weight = lib.nn.Parameter(lib.tensor([1.0, -2.0]))
    optimizer = averaging(lib)([("weight", weight)])
    for _ in range(4):
        optimizer.zero_grad()
        weight.square().sum().backward()
        optimizer.step()
        saved, optimizer = optimizer.state_dict(), averaging(lib)([weight])
        optimizer.load_state_dict(saved)
    group, state = copy.deepcopy(optimizer).param_groups[0], optimizer.state[weight]
    return weight.tolist(), (group["param_names"], group["eps"], group["betas"], repr(state["step"]))


def test_any_settings_and_any_state_are_kept_as_by_pytorch():
    (weights, rest), (expected_weights, expected_rest) = resumed_run(schuss), resumed_run(torch)
    assert weights == pytest.approx(expected_weights)
    assert rest == expected_rest
