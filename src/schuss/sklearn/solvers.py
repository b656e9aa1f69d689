"""scikit-learn's solvers, as optimisers and a call of `fit`."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from schuss import nn, optim
from schuss.ir.primitives import Array, DType
from schuss.nn.calling import float_type
from schuss.optim.adaptive import adam_update
from schuss.optim.group import ParamGroup
from schuss.optim.parts import Slope
from schuss.sklearn.network import Design, Network, Weights
from schuss.sklearn.rows import Rows
from schuss.sklearn.sparse import SparseRows
from schuss.train import fit
from schuss.train.arguments import AtMost
from schuss.train.step.snapshot import Snapshot

if TYPE_CHECKING:
    from schuss.sklearn.base import BaseMLP


class _LBFGS(optim.LBFGS):
    def first_step(self, gradient: Array) -> float:
        """A move of length 1, as in SciPy, so that the search sets out as scikit-learn's does."""
        return 1 / float(np.linalg.norm(gradient))


class _Adam(optim.Adam):
    def update(self, group: ParamGroup, slopes: Sequence[Slope], everyone: Sequence[Slope]) -> None:
        adam_update(self, group, slopes, raw_eps=True)


_OPTIMIZERS: dict[str, type[optim.Optimizer]] = {"adam": _Adam, "sgd": optim.SGD, "lbfgs": _LBFGS}


def _settings(mlp: "BaseMLP") -> dict[str, Any]:
    if mlp.solver == "lbfgs":
        limits = {"max_iter": mlp.max_iter, "max_eval": mlp.max_fun, "history_size": 10}
        return {**limits, "tolerance_grad": mlp.tol, "tolerance_change": 1e-12}
    if mlp.solver == "adam":
        return {"lr": mlp.learning_rate_init, "betas": (mlp.beta_1, mlp.beta_2), "eps": mlp.epsilon}
    momentum = min(mlp.momentum, math.nextafter(1, 0))  # scikit-learn allows 1, and SGD does not
    nesterov = bool(mlp.nesterovs_momentum and momentum)
    return {"lr": mlp.learning_rate_init, "momentum": momentum, "nesterov": nesterov}


class Solver:
    """A network and its optimiser. They last from call to call, and `fit` reuses their compiled step."""

    def __init__(self, mlp: "BaseMLP", weights: Weights, design: Design) -> None:
        self.network = Network(weights, design)
        self._name, self._settings = mlp.solver, _settings(mlp)
        self.optimizer: Any = _OPTIMIZERS[mlp.solver](self.network.parameters(), **self._settings)

    def serves(self, mlp: "BaseMLP", weights: Weights, design: Design) -> bool:
        same_shapes = [each.shape for each in weights.coefs] == [each.shape for each in self.network.coefs]
        return same_shapes and (mlp.solver, design) == (self._name, self.network.design)

    def prepare(self, mlp: "BaseMLP", weights: Weights, dtype: DType, carry_on: bool) -> None:
        """Take up the estimator's weights and settings, which its user may have changed."""
        if float_type(self.network) != dtype:
            self.network.to(dtype)
        self.network.load(weights)
        if not carry_on:
            self.optimizer.reset()
        group, settings = self.optimizer.param_groups[0], _settings(mlp)
        present = self._settings if carry_on else group  # a rate that has been lowered stays so
        group.update({name: value for name, value in settings.items() if value != present[name]})
        self._settings = settings
        self._device, self._precision = mlp.device, "bfloat16" if mlp.precision == "bfloat16" else "float32"

    def rewinding(self) -> Callable[[], None]:
        """A function that takes the optimiser back to where it is now. The weights are the estimator's."""
        state, group, settings = self.optimizer.state, self.optimizer.param_groups[0], self._settings
        moments, present = {weight: dict(own) for weight, own in state.items()}, group.settings()
        contents = Snapshot([group.steps, *(each for own in moments.values() for each in own.values())])

        def rewind() -> None:
            contents.restore()
            state.clear()
            state.update(moments)
            group.update(present)
            self._settings = settings

        return rewind

    @property
    def rate(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def set_rate(self, rate: float) -> None:
        """In scikit-learn's SGD, past gradients keep the rate of their time. So rescale the velocity."""
        for state in self.optimizer.state.values():
            for velocity in state.values():
                velocity.mul_(self.rate / rate)
        self.optimizer.param_groups[0]["lr"] = rate

    def run(self, rows: Rows, alpha: float, batch_size: int, shuffle: bool, **options: Any) -> None:
        model: nn.Module = self.network
        dtype, whole = float_type(model), self._name == "lbfgs"
        if sparse.issparse(rows.x):
            source = SparseRows(rows.x, dtype)
            model, rows = nn.Sequential(source, model), rows._replace(x=source.spans)
        x, target = (each.astype(dtype, copy=False) if each.dtype.kind == "f" else each for each in rows[:2])
        # The penalty is divided by the total weight of the rows in a step. `fit` scales their mean to 1.
        batches = np.split(rows.weights, range(batch_size, rows.size, batch_size) if whole else 1)
        self.network.alpha.fill_(alpha / sum(map(np.mean, batches)))
        fit(
            model,
            x,
            target,
            sample_weight=rows.weights,
            loss=self.network.loss,
            optimizer=self.optimizer,
            batch_size=AtMost(batch_size),
            shuffle=shuffle,
            progress=False,
            device=self._device,
            precision=self._precision,
            **options,
        )
