"""PyTorch's optimisers and schedules as schuss's, and their progress handed back afterwards."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from schuss import core, optim
from schuss.core import Tensor
from schuss.ir.primitives import Array
from schuss.optim import lr_scheduler
from schuss.optim.lr_scheduler.base import ratio
from schuss.pytorch.proxies import array_of, mapped

_THEIRS = torch.optim.lr_scheduler
_WITHOUT_EFFECT = ("params", "foreach", "fused", "capturable", "differentiable")
_PLATEAU = ("mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "eps")


@contextmanager
def as_optimizer(theirs: Any, twins: Mapping[int, Tensor]) -> Iterator[optim.Optimizer]:
    name = type(theirs).__name__
    if type(theirs) is not getattr(torch.optim, name, None) or not hasattr(optim, name):
        raise TypeError(
            f"`fit` takes the optimisers of torch.optim that schuss has too, and not {name}. One of your own "
            "can be a subclass of schuss.optim.Optimizer, on the parameters of `from_torch(model)`."
        )
    if not all(id(weight) in twins for group in theirs.param_groups for weight in group["params"]):
        raise ValueError("The optimiser has a parameter that is neither the model's nor the loss's.")
    if theirs._optimizer_step_pre_hooks or theirs._optimizer_step_post_hooks:
        raise ValueError("The optimiser has hooks on its step, which `fit` would not call.")
    groups = [
        _settings(group) | {"params": [twins[id(x)] for x in group["params"]]}
        for group in theirs.param_groups
    ]
    ours: optim.Optimizer = getattr(optim, name)(groups)
    if name != "LBFGS":  # whose curvature the two keep in different forms, so that each starts afresh
        _take_state(ours, theirs)
    theirs.state.clear()  # or memory would hold it twice
    try:
        yield ours
    finally:
        ours.cache.entries.clear()  # its programs hold their working memory
        give_rates(ours, theirs)
        _give_state(ours, theirs)


def _take_state(ours: optim.Optimizer, theirs: Any) -> None:
    saved = theirs.state_dict()
    state = {number: _present(mapped(_ours, own)) for number, own in saved["state"].items()}
    numbers = [{"params": group["params"]} for group in saved["param_groups"]]
    ours.load_state_dict(ours.state_dict() | {"state": state, "param_groups": numbers})


def _give_state(ours: optim.Optimizer, theirs: Any) -> None:
    weights = [x for group in theirs.param_groups for x in group["params"]]
    for number, own in ours.state_dict()["state"].items():
        tensors = {key: torch.from_numpy(value.numpy(force=True)) for key, value in own.items()}
        theirs.state[weights[number]] = {
            key: x.float() if key == "step" else x.to(weights[number].device) for key, x in tensors.items()
        }


def give_rates(ours: optim.Optimizer, theirs: Any) -> None:
    for own, group in zip(ours.param_groups, theirs.param_groups, strict=True):
        group.update({name: own[name] for name in ("lr", "momentum", "betas") if name in group})


def take_settings(ours: optim.Optimizer, theirs: Any) -> None:
    if [len(group["params"]) for group in theirs.param_groups] != [
        len(own["params"]) for own in ours.param_groups
    ]:
        raise ValueError(
            "An optimiser of PyTorch's cannot gain parameters during `fit`. Call `fit` again for that."
        )
    for own, group in zip(ours.param_groups, theirs.param_groups, strict=True):
        own.update({name: value for name, value in _settings(group).items() if value != own.get(name)})


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    settings = {name: value for name, value in group.items() if name not in _WITHOUT_EFFECT}
    result: dict[str, Any] = mapped(lambda x: x.item() if isinstance(x, torch.Tensor) else x, settings)
    return result


def _ours(value: Any) -> Any:
    return core.as_tensor(array_of(value)) if isinstance(value, torch.Tensor) else value


def _present(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if value is not None}


@contextmanager
def as_schedule(theirs: Any, optimizer: optim.Optimizer) -> Iterator[Any]:
    if isinstance(theirs, _THEIRS.ReduceLROnPlateau):
        options = {name: getattr(theirs, name) for name in _PLATEAU}
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, min_lr=theirs.min_lrs, **options)
        plateau.load_state_dict(plateau.state_dict() | theirs.state_dict())
        try:
            yield plateau
        finally:
            vars(theirs).update(
                {name: value for name, value in plateau.state_dict().items() if name in vars(theirs)}
            )
        return
    replay = _Replay(theirs, optimizer)
    try:
        yield replay
    finally:
        _step(theirs, replay.last_epoch)


class _Replay(lr_scheduler.LRScheduler):
    """Reads its rates off a copy of the original, which it steps ahead as far as it is asked."""

    def __init__(self, theirs: Any, optimizer: optim.Optimizer) -> None:
        shared = {id(x): x for group in theirs.optimizer.param_groups for x in group["params"]}
        self._copy = copy.deepcopy(theirs, shared | {id(theirs.optimizer.state): {}})
        self._rows = [self._row()]
        self._first_bases = np.array(
            [group.get("initial_lr", group["lr"]) for group in optimizer.param_groups]
        )
        super().__init__(optimizer, interval=_interval(theirs))

    def rates(self, counts: Array, bases: Array) -> Array:
        rates: Array = self._at(counts)[..., 0] * ratio(bases, self._first_bases)
        return rates

    def momenta(self, counts: Array) -> Array | None:
        return self._at(counts)[..., 1] if getattr(self._copy, "cycle_momentum", False) else None

    def _at(self, counts: Array) -> Array:
        places = np.maximum(counts[:, 0], 0).astype(int)
        while len(self._rows) <= places.max(initial=0):
            _step(self._copy, 1)
            self._rows.append(self._row())
        return np.array([self._rows[place] for place in places])

    def _row(self) -> list[tuple[float, float]]:
        groups = self._copy.optimizer.param_groups
        return [
            (float(group["lr"]), float(group.get("betas", [group.get("momentum", 0)])[0])) for group in groups
        ]


def _interval(schedule: Any) -> str:
    """PyTorch's schedules do not say what they count, so this goes by their manuals unless the user does."""
    if stated := getattr(schedule, "interval", None):
        return str(stated)
    functions = [getattr(each, "func", each) for each in getattr(schedule, "lr_lambdas", ())]
    by_step = isinstance(schedule, _THEIRS.OneCycleLR | _THEIRS.CyclicLR) or any(
        getattr(function, "__module__", None) == "transformers.optimization" for function in functions
    )
    parts = getattr(schedule, "_schedulers", ())
    return "step" if by_step or any(_interval(part) == "step" for part in parts) else "epoch"


def _step(schedule: Any, count: int) -> None:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that its optimiser has not stepped
        for _ in range(count):
            schedule.step()
