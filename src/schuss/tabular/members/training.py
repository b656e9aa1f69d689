"""Fits the members that suit each target, on the networks' own folds, and blends them with the networks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg
from threadpoolctl import threadpool_limits

from schuss import core
from schuss.core.jit.warmup import on_numpy
from schuss.ir.primitives import Array
from schuss.tabular.members import families, kernel, linear, trees, weighing
from schuss.tabular.members.blend import Blend
from schuss.tabular.members.member import Fitted, Member, Sample
from schuss.tabular.members.sampling import Dealt, flat, sampled
from schuss.tabular.network import Design
from schuss.tabular.objective import Objective
from schuss.tabular.targets import ClassTarget, CountTarget, QuantileTarget, Target

_LEAST_ROWS = 10  # of any fit
_MOST_OUTPUTS = 16  # the members' cost grows with them, and the networks' hardly does


class _Candidate(NamedTuple):
    """The target's outputs are its scores times `mix` plus `offsets`."""

    member: Member | None  # None for the networks
    held_scores: Array  # (held rows, width)
    mix: Array
    offsets: Array

    @property
    def outputs(self) -> Array:
        return np.asarray(self.held_scores @ self.mix + self.offsets)

    def scaled(self, gain: float, offsets: Array | float = 0.0) -> "_Candidate":
        return self._replace(mix=self.mix * gain, offsets=self.offsets * gain + offsets)


@on_numpy()
def blended(
    design: Design,
    objective: Objective,
    training: Dealt,
    held: Dealt,
    outputs: Array,
    effort: float,
    deadline: float,
    random: np.random.Generator,
) -> tuple[Blend | None, Array, Array]:
    """`outputs` are the networks' for the `held` rows. With the blend come its own outputs, and their `y`."""
    outputs = flat(outputs).astype(np.float64)
    if design.outputs > _MOST_OUTPUTS:
        return None, outputs, flat(held.y)
    rows, effort = sampled(design, training, held, random), effort / max(1, len(objective.targets) / 2)
    blend_outputs, by_target = outputs[rows.held_places], []
    with threadpool_limits(1):  # so that the thread count changes no bit
        for target, place, encoded, weights in objective.by_target(rows.y):
            known = weights[rows.held_rows] > 0
            own = rows.held_rows[known]
            folding = rows.trains * weights, rows.held_folds[known], own, weights[own]
            sample = Sample(rows.x, design.numbers, *_problem(target, encoded), *folding, effort, deadline)
            unchanged = np.eye(target.outputs), np.zeros(target.outputs)
            networks = _Candidate(None, blend_outputs[known, place], *unchanged)
            networks, *others = _weighed(target, sample, [networks, *_candidates(target, sample, random)])
            blend_outputs[known, place] = sum(each.outputs for each in (networks, *others))
            by_target.append([networks, *(each for each in others if each.mix.any())])
    if all(len(each) == 1 for each in by_target):
        return None, outputs, flat(held.y)
    return _assembled(by_target), blend_outputs, flat(held.y)[rows.held_places]


def _problem(target: Target, encoded: Array) -> tuple[Array, families.Family]:
    if not isinstance(target, ClassTarget):
        family = families.Tweedie(target.power) if isinstance(target, CountTarget) else families.Gaussian()
        return encoded.T.astype(np.float64), family
    goals = np.ascontiguousarray(target.signals(encoded).T, np.float64)
    return (goals[1:], families.Bernoulli()) if target.outputs == 2 else (goals, families.Multinomial())


def _candidates(target: Target, sample: Sample, random: np.random.Generator) -> Iterator[_Candidate]:
    """None for quantiles, for a handful of rows, or once the time is up."""
    least = min(len(sample.held_rows), *np.count_nonzero(sample.shares, axis=1))
    if isinstance(target, QuantileTarget) or least < _LEAST_ROWS or sample.is_late:
        return
    width, is_count = len(sample.goals), isinstance(target, CountTarget)
    mix = np.eye(width) if width == target.outputs else np.array([[-0.5, 0.5]])

    def candidate(fitted: Fitted) -> _Candidate:
        return _Candidate(fitted.member, fitted.held_scores.T, mix, np.zeros(target.outputs))

    if isinstance(target, ClassTarget) or is_count:
        yield candidate(linear.generalised(sample))
    else:
        yield candidate(linear.ridge(sample))
    if not is_count and not sample.is_late:
        yield candidate(kernel.gaussian_process(sample, random))
    if found := trees.boosted(sample, random):
        yield candidate(found)


def _weighed(target: Target, sample: Sample, candidates: list[_Candidate]) -> list[_Candidate]:
    """Each is scaled by its weight."""
    if len(candidates) == 1:
        return candidates
    truth, weights = sample.goals[:, sample.held_rows].T, sample.held_weights
    if isinstance(target, ClassTarget):
        truth = truth if target.outputs > 2 else np.hstack([1 - truth, truth])
        candidates = [each.scaled(*weighing.calibration(each.outputs, truth, weights)) for each in candidates]
    guesses = np.stack(
        [target.guesses(core.from_numpy(each.outputs)).numpy() for each in candidates], axis=-1
    )
    if isinstance(target, CountTarget):  # Pearson's residuals
        weights = weights / guesses[:, 0].mean(axis=1).clip(1e-6) ** target.power
    misses = (guesses - truth[..., None]) * np.sqrt(weights)[:, None, None]
    shares = weighing.shares_of(flat(misses))
    return [each.scaled(share) for each, share in zip(candidates, shares, strict=True)]


def _assembled(by_target: list[list[_Candidate]]) -> Blend:
    """The networks come first in each list."""
    mixes = [np.vstack([each.mix for each in own])[len(own[0].mix) :] for own in by_target]
    arrays = (
        np.concatenate([own[0].mix.diagonal() for own in by_target]),
        linalg.block_diag(*mixes),
        np.concatenate([np.sum([each.offsets for each in own], axis=0) for own in by_target]),
    )
    members = [each.member for own in by_target for each in own if each.member is not None]
    return Blend(members, *map(core.from_numpy, arrays))
