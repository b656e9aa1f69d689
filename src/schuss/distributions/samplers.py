"""The draws that distributions are made of, as tensor code.

A compiled loop has a fixed length, so each search gets enough rounds to leave fewer than one element in 10¹⁶
unfinished. Eager code stops when all are finished, with the same result. The work is in float64.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from schuss import core
from schuss.core import Tensor
from schuss.core.jit.warmup import accelerated
from schuss.core.ops.special import xlog1py
from schuss.distributions.distribution import Shape
from schuss.distributions.utils import _standard_normal

State = tuple[Tensor, ...]  # of a search: whether each element is finished, its result so far, and any others

_SMALL_MEAN = 10  # below it, counts are found by inversion
_LARGEST_SMALL_COUNT = 50
_TERMS, _SERIES_BELOW, _DECAY = 24, 3.0, 25  # of the gamma gradient's sums; its integrand ends at e⁻²⁵


@accelerated
def normal(shape: Shape, like: Tensor) -> Tensor:
    return _standard_normal(shape, like.dtype, like.device)


@accelerated
def bernoulli(shape: Shape, probs: Tensor) -> Tensor:
    return core.bernoulli(probs.expand(shape))


@accelerated
def open_uniform(shape: Shape, like: Tensor, generator: core.Generator | None = None) -> Tensor:
    """Uniform, and never 0 or 1."""
    uniform = core.rand(shape, dtype=like.dtype, device=like.device, generator=generator)
    return uniform.clamp(min=float(core.finfo(like.dtype).eps) / 4)


def _search(step: Callable[[State, Tensor], State], state: State, rounds: Tensor) -> Tensor:
    if core.tracing.active():
        state, _ = core.scan(lambda state, x: (step(state, x), None), state, rounds)
    else:
        for x in rounds:
            if state[0].all():
                break
            state = step(state, x)
    return state[1]


def _by_rejection(
    propose: Callable[..., State], noises: int, wanted: Tensor, start: Tensor, acceptance: float
) -> Tensor:
    """`propose` makes `(is accepted, value)` of `noises` uniform draws, with at least that `acceptance`."""

    def attempt(state: State, seed: Tensor) -> State:
        uniform = open_uniform((*start.shape, noises), start, core.Generator(0).set_state(seed))
        (is_finished, earlier), (is_accepted, value) = state, propose(*uniform.unbind(-1))
        return is_finished | is_accepted, core.where(is_finished, earlier, value)

    # Each round has a seed of its own, so that the number of rounds that run does not affect later draws.
    seeds = core.randint(2**62, (math.ceil(-16 / math.log10(1 - acceptance)),))
    return _search(attempt, (~wanted, start), seeds)


def _by_inversion(of_zero: Tensor, ratio: Callable[[Tensor], Tensor], wanted: Tensor) -> Tensor:
    """A count with that probability of 0, in which `k + 1` is `ratio(k)` times as likely as `k`."""

    def advance(state: State, k: Tensor) -> State:
        is_finished, count, rest, mass = state
        is_finished = is_finished | (rest <= mass) | (mass == 0)
        return is_finished, core.where(is_finished, count, k + 1), rest - mass, mass * ratio(k)

    start = ~wanted, core.zeros_like(of_zero), open_uniform(of_zero.shape, of_zero), of_zero
    return _search(advance, start, core.arange(_LARGEST_SMALL_COUNT, dtype=core.float64))


def _by_transformed_rejection(
    mean: Tensor, a: Tensor, b: Tensor, log_ratio: Callable[[Tensor], Tensor], wanted: Tensor
) -> Tensor:
    """Hörmann's method for counts (1993). `log_ratio` is the log-probability over the hat's height."""

    def propose(u: Tensor, v: Tensor) -> State:
        margin = 0.5 - (u - 0.5).abs()
        k = ((2 * a / margin + b) * (u - 0.5) + mean).floor()
        return (k >= 0) & ((v / (a / (margin * margin) + b)).log() <= log_ratio(k)), k

    return _by_rejection(propose, 2, wanted, mean.floor(), acceptance=0.7)


@core.no_grad()
@accelerated
def poisson(rate: Tensor) -> Tensor:
    mean = rate.double()
    is_large = mean >= _SMALL_MEAN
    b, log_mean = 0.931 + 2.53 * mean.sqrt(), mean.log()
    offset = mean + (1.1239 + 1.1328 / (b - 3.4)).log()
    large = _by_transformed_rejection(
        mean + 0.43, 0.02483 * b - 0.059, b, lambda k: k * log_mean - core.lgamma(k + 1) - offset, is_large
    )
    small = _by_inversion((-mean).exp(), lambda k: mean / (k + 1), mean < _SMALL_MEAN)
    return core.where(mean < _SMALL_MEAN, small, large).to(rate.dtype)


@core.no_grad()
@accelerated
def binomial(count: Tensor, probs: Tensor) -> Tensor:
    n, is_mirrored = count.double(), probs > 0.5
    p = core.where(is_mirrored, 1 - probs.double(), probs.double())
    mean, odds, deviation = n * p, p / (1 - p), (n * p * (1 - p)).sqrt()
    b, mode = 1.15 + 2.53 * deviation, ((n + 1) * p).floor()

    def log_mass(k: Tensor) -> Tensor:
        return k * odds.log() - core.lgamma(k + 1) - core.lgamma(n - k + 1)  # −∞ above n

    offset = log_mass(mode) + ((2.83 + 5.1 / b) * deviation).log()
    a = 0.0248 * b + 0.01 * p - 0.0873
    large = _by_transformed_rejection(mean + 0.5, a, b, lambda k: log_mass(k) - offset, mean >= _SMALL_MEAN)
    small = _by_inversion(xlog1py(n, -p).exp(), lambda k: odds * (n - k) / (k + 1), mean < _SMALL_MEAN)
    k = core.where(mean < _SMALL_MEAN, small.minimum(n), large)
    return core.where(is_mirrored, n - k, k).to(probs.dtype)


@functools.cache
def _gauss_legendre() -> tuple[list[float], list[float]]:
    """Nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(_TERMS)
    return ((nodes + 1) / 2).tolist(), (weights / 2).tolist()


def _log_gamma_slope(log_x: Tensor, alpha: Tensor) -> Tensor:
    """d log x / dα at a fixed quantile F(x; α), which is −(∂F/∂α) / (x·density)."""
    digamma, edge = core.digamma(alpha), math.log(_SERIES_BELOW)

    # For a small x, the derivative of F's power series. Each term is the last one times x / (α + k).
    low = log_x.clamp(max=edge)
    small, term, slope, series = low.exp(), core.ones_like(low), digamma - low, core.zeros_like(low)
    for k in range(_TERMS):
        reciprocal = 1 / (alpha + k)
        term, slope = term * reciprocal, slope + reciprocal
        term, series = term * small, series + term * slope

    # Else the integral over the nearer tail, in s = log(t / x), as far as the density matters.
    digamma, high, alpha = (each.unsqueeze(-1) for each in (digamma, log_x.clamp(min=edge), alpha))
    x = high.exp()
    gap = (x - alpha).abs()
    upward = 2 * _DECAY / (gap + (gap * gap + 2 * _DECAY * x).sqrt())
    downward = 4 * _DECAY / (_DECAY - 2 * gap - ((_DECAY - 2 * gap) ** 2 + 8 * _DECAY * alpha).sqrt())
    reach = core.where(x >= alpha, upward, downward).detach()
    nodes, weights = (core.tensor(each, core.float64) for each in _gauss_legendre())
    s = reach * nodes
    integral = (reach * weights * (alpha * s - x * s.expm1()).exp() * (high + s - digamma)).sum(-1)
    return core.where(log_x < edge, series, integral)


@core.custom_gradient(lambda g, y, alpha: g * _log_gamma_slope(y, alpha))
def _log_gamma(alpha: Tensor) -> Tensor:
    """Marsaglia and Tsang's method (2000), which draws for α + 1 where α is below 1."""
    d = core.where(alpha < 1, alpha + 1, alpha) - 1 / 3
    c = core.rsqrt(9 * d)

    def propose(radius: Tensor, angle: Tensor, u: Tensor) -> State:
        z = (-2 * radius.log()).sqrt() * (math.tau * angle).cos()
        log_v = 3 * (c * z).log1p()  # NaN, and so rejected, where v is negative
        return u.log() < 0.5 * z * z + d * (log_v - log_v.expm1()), log_v

    log_v = _by_rejection(propose, 3, d > 0, core.zeros_like(d), acceptance=0.95)
    return d.log() + log_v + core.where(alpha < 1, open_uniform(d.shape, d).log() / alpha, 0)


@accelerated
def log_gamma(concentration: Tensor, shape: Shape) -> Tensor:
    """The logarithm of a standard gamma draw, which for a small concentration would itself underflow.

    Its gradient is the implicit one: how the draw would move if it kept its quantile.
    """
    return _log_gamma(concentration.double().expand(shape))
