"""A line search for the strong Wolfe conditions: bracket an acceptable step, then narrow the bracket."""

import math
from collections.abc import Callable
from typing import NamedTuple

from schuss.ir.primitives import Array

_DECREASE = 1e-4  # the share of the decrease that the first slope promises, which a step must deliver
_FLATTENING = 0.9  # the share of that slope which may be left


class LinePoint(NamedTuple):
    step: float
    value: float  # infinite where the function is not finite
    slope: float  # along the line
    gradient: Array


def search(
    probe: Callable[[float], LinePoint], origin: LinePoint, step: float, tries: int, finest: float
) -> LinePoint:
    """The best point found in `tries` probes after the first. Steps closer than `finest` count as one."""
    before, point = origin, probe(step)
    for used in range(tries):
        if _too_high(point, origin) or (used > 1 and point.value >= before.value):
            return _narrow(probe, origin, before, point, tries - used, finest)
        if _flat(point, origin):
            return point
        if point.slope >= 0:
            return _narrow(probe, origin, before, point, tries - used, finest)
        further = point.step + 0.01 * (point.step - before.step), 10 * point.step
        before, point = point, probe(_cubic_minimum(before, point, *further))
    return min(origin, point, key=_value)


def _narrow(
    probe: Callable[[float], LinePoint],
    origin: LinePoint,
    one: LinePoint,
    other: LinePoint,
    tries: int,
    finest: float,
) -> LinePoint:
    best, worst = sorted((one, other), key=_value)
    was_near_end = False
    for _ in range(tries):
        left, right = sorted((best.step, worst.step))
        if right - left < finest:
            break
        step, margin = _cubic_minimum(best, worst, left, right), 0.1 * (right - left)
        near_end = not left + margin <= step <= right - margin
        if near_end and (was_near_end or step in (left, right)):  # the bracket would hardly shrink
            step, near_end = min(max(step, left + margin), right - margin), False
        point, was_near_end = probe(step), near_end
        if _too_high(point, origin) or point.value >= best.value:
            best, worst = sorted((best, point), key=_value)
        elif _flat(point, origin):
            return point
        else:
            best, worst = point, best if point.slope * (worst.step - best.step) >= 0 else worst
    return best


def _value(point: LinePoint) -> float:
    return point.value


def _too_high(point: LinePoint, origin: LinePoint) -> bool:
    return point.value > origin.value + _DECREASE * point.step * origin.slope


def _flat(point: LinePoint, origin: LinePoint) -> bool:
    return abs(point.slope) <= -_FLATTENING * origin.slope


def _cubic_minimum(one: LinePoint, other: LinePoint, low: float, high: float) -> float:
    """Where the cubic through both points is least, within the bounds; their middle if it has no minimum."""
    left, right = sorted((one, other), key=lambda point: point.step)
    try:
        width = right.step - left.step
        bend = left.slope + right.slope - 3 * (right.value - left.value) / width
        root = math.sqrt(bend * bend - left.slope * right.slope)
        step = right.step - width * (right.slope + root - bend) / (right.slope - left.slope + 2 * root)
    except (ValueError, ZeroDivisionError):
        step = math.nan
    return min(max(step, low), high) if math.isfinite(step) else (low + high) / 2
