"""How far each column moves a prediction from that for an average row: integrated gradients.

The path is a straight line between embeddings, so that it exists for categories too. The cost does not grow
with the number of columns, as it would if each were left out in turn.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from schuss import core
from schuss.core import Tensor
from schuss.core.jit.warmup import on_numpy
from schuss.ir.primitives import Array
from schuss.nn.calling import in_mode
from schuss.tabular.features import with_inputs
from schuss.tabular.members.blend import Blend
from schuss.tabular.model import TableModel, for_each_fold
from schuss.tabular.network import Ensemble
from schuss.tabular.targets import with_places

SAMPLED_ROWS = 256  # for the importances
_BATCH_ROWS = 64
_POINTS, _QUICK_POINTS = 6, 2  # along the path


@on_numpy()
def with_importances(model: TableModel, x: Array) -> TableModel:
    """Learns from a sample of encoded training rows what is average, and how much each column matters."""
    with core.no_grad():
        model = replace(model, average=_embedded(model.ensemble, x).mean(1, keepdim=True))
    # Each row speaks for one target. A column's share is taken within each, so that units play no part.
    turns, predictions = np.arange(len(x)) % len(model.targets), model.predict(x)
    directions = np.zeros_like(predictions)
    for index, (target, place) in enumerate(with_places(model.targets)):
        directions[turns == index, place] = target.direction(predictions[turns == index, place])
    sizes = np.zeros((len(model.targets), len(model.inputs)))
    np.add.at(sizes, turns, abs(_effects(model, x, directions, _QUICK_POINTS, compiled=False)))
    shares = (sizes / sizes.sum(axis=1, keepdims=True).clip(1e-300)).sum(axis=0)
    return replace(model, importances=(shares / (shares.sum() or 1)).tolist())


def main_reasons(
    model: TableModel, x: Array, predictions: Array, index: int, count: int
) -> tuple[Array, Array]:
    """For each row, the columns with the largest effects on the target of that `index`, and those effects."""
    target, place = list(with_places(model.targets))[index]
    directions = np.zeros_like(predictions)
    directions[:, place] = target.direction(predictions[:, place])
    effects = _effects(model, x, directions, _POINTS, compiled=len(x) > SAMPLED_ROWS)
    largest = np.argsort(-abs(effects), axis=1, kind="stable")[:, :count]
    columns = np.array([each.column for each in model.inputs], object)
    return columns[largest], np.take_along_axis(effects, largest, axis=1)


def _effects(model: TableModel, x: Array, directions: Array, points: int, compiled: bool) -> Array:
    """(rows, columns). A row of `directions` is the mix of the networks' outputs that is explained."""
    ensemble, average = model.ensemble, model.average
    if average is None:  # an older file: medians and unknown categories stand in
        average = _embedded(ensemble, np.zeros_like(x[:1])).detach()
    integrate = partial(_by_input, ensemble, average, model.blend, points)
    run = core.compile(integrate) if compiled else on_numpy()(integrate)
    starts = [inputs.start for _, inputs in with_inputs(model.inputs)]
    effects, size = np.empty((len(x), len(starts)), np.float32), min(len(x), _BATCH_ROWS)
    with in_mode(ensemble, training=False):
        for start in range(0, len(x), size):
            rows = slice(start := min(start, len(x) - size), start + size)
            inputs = np.ascontiguousarray(x[rows, : ensemble.design.inputs])
            by_input = run(core.from_numpy(inputs), core.from_numpy(directions[rows]))
            effects[rows] = np.add.reduceat(by_input.numpy(), starts, axis=1)
    return effects


def _embedded(ensemble: Ensemble, x: Array) -> Tensor:
    design = ensemble.design
    return ensemble.embed(core.from_numpy(for_each_fold(x[:, : design.inputs], design.folds)))


def _by_input(
    ensemble: Ensemble, average: Tensor, blend: Blend | None, points: int, x: Tensor, directions: Tensor
) -> Tensor:
    with core.no_grad():
        embedded = ensemble.embed(core.stack([x] * ensemble.design.folds, dim=1))
    own = directions if blend is None else directions * blend.network_weights
    parts = _integrated(
        lambda each: ensemble.respond(each).mean((1, 2)), average, embedded, own.float(), points
    )
    effects = ensemble.by_input(parts)
    if blend is not None:
        by_member = (directions @ blend.mix.T).split([each.width for each in blend.members], 1)
        for member, own in zip(blend.members, by_member, strict=True):
            parts = _integrated(member.respond, member.average, member.embed(x), own, points)
            effects = effects.index_add(1, member.sources, parts.float())
    return effects


def _integrated(
    respond: Callable[[Tensor], Tensor], start: Tensor, ends: Tensor, directions: Tensor, points: int
) -> Tensor:
    """Each entry's effect, by Gauss-Legendre quadrature. `ends` is (..., rows, entries)."""
    nodes, weights = np.polynomial.legendre.leggauss(points)
    path = ends - start
    with core.enable_grad():
        stops = core.cat([start + path * (node + 1) / 2 for node in nodes.tolist()], -2).requires_grad_()
        mixes = core.cat([directions * weight / 2 for weight in weights.tolist()])
        (slopes,) = core.autograd.grad((respond(stops) * mixes).sum(), [stops])
    effects: Tensor = slopes.unflatten(-2, (points, -1)).sum(-3) * path
    return effects
