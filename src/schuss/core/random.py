"""Random numbers as tensor code, so that eager and compiled runs draw the same bits.

A generator's state is one counter. Each draw advances it and scrambles it into a key, by SplitMix64.
Element `i` of the draw is a 32-bit hash of `i` under that key, so elements can be made in any order.
"""

from __future__ import annotations

import functools
import math
import operator
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
from numpy.typing import DTypeLike

from schuss.core import dtypes
from schuss.core.arithmetic import cos, log, sqrt
from schuss.core.base import Operand, wrap
from schuss.core.creation import Leaf, as_tensor, dtype_or, leaf, require_room, shape_of
from schuss.core.dispatch import NUMBERS, apply, as_type, cast, constant, ensure_tensor, insist, move, promote
from schuss.core.distributed import batch_shard
from schuss.core.jit import warmup
from schuss.core.memory import devices
from schuss.core.memory.buffers import TensorStorage
from schuss.core.modes import modes
from schuss.core.ops.sorting import argsort, searchsorted
from schuss.core.shapes import Dims, broadcast_tensors, view
from schuss.core.tracing import suspended
from schuss.ir import primitives as p
from schuss.ir.primitives import DType, Shape

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

__all__ = [
    "Generator", "bernoulli", "initial_seed", "manual_seed", "multinomial", "normal", "rand", "rand_like",
    "randint", "randint_like", "randn", "randn_like", "randperm",
]  # fmt: skip

_GOLDEN_STEP = 0x9E3779B97F4A7C15
_EAGER_BLOCK = 1 << 16  # large eager draws are made in pieces that stay in the cache

# Not in the generators, since a compiled function that uses one is traced again when an attribute changes.
_seeds: weakref.WeakKeyDictionary[Generator, int] = weakref.WeakKeyDictionary()


class Generator:
    """A stream of random numbers. Without a seed, it starts from the operating system's entropy.

    One stream serves every device, so PyTorch's `Generator(device)` is `Generator()`.
    """

    def __init__(self, seed: int | str | None = None, *, device: str | None = None) -> None:
        seed = None if isinstance(seed, str) else seed
        if seed is None and modes.trace is not None:
            modes.trace.unrepeatable = "makes a generator without a seed"
        _seeds[self] = int.from_bytes(os.urandom(8)) if seed is None else seed
        self.state = constant(_first_state(_seeds[self]), dtypes.uint64)

    def manual_seed(self, seed: int) -> Self:
        self.state.fill_(_first_state(seed))
        _seeds[self] = seed
        return self

    def seed(self) -> int:
        """Start again from the operating system's entropy, and give the seed."""
        return self.manual_seed(Generator().initial_seed()).initial_seed()

    def initial_seed(self) -> int:
        if self not in _seeds:
            raise RuntimeError("A copy of a generator has its state, but not its seed. Use `get_state()`.")
        return operator.index(_seeds[self])

    def get_state(self) -> Tensor:
        return self.state.clone()

    def set_state(self, state: Tensor) -> Self:
        self.state.copy_(state)
        return self

    def next_float(self) -> float:
        """Uniform on [0, 1), for a choice that is made in Python."""
        return (
            int(modes.quietly(_scrambled, np.uint64(self.state.add_(_GOLDEN_STEP).item())) >> 11) * 2.0**-53
        )

    def _next_key(self) -> tuple[Tensor, Tensor]:
        key = self.state.add_(_GOLDEN_STEP)
        if modes.trace is not None:
            key = modes.trace.for_this_sample(key)
        key = _scrambled(key)
        return cast(key, dtypes.uint32), cast(key >> 32, dtypes.uint32)


def _scrambled(key: Any) -> Any:
    key = (key ^ (key >> 30)) * 0xBF58476D1CE4E5B9
    key = (key ^ (key >> 27)) * 0x94D049BB133111EB
    return key ^ (key >> 31)


def _first_state(seed: int) -> int:
    """An odd multiple, so that neighbouring seeds start far apart."""
    return operator.index(seed) * 0xD1342543DE82EF95 % 2**64


@functools.cache
def _default() -> Generator:
    with suspended():
        return Generator()


def current() -> Generator:
    """The generator that this thread draws from."""
    return modes.generator or _default()


@contextmanager
def using(generator: Generator) -> Iterator[Generator]:
    """Draw from `generator` within the block."""
    before, modes.generator = modes.generator, generator
    try:
        yield generator
    finally:
        modes.generator = before


def manual_seed(seed: int) -> Generator:
    warmup.restart()
    return current().manual_seed(seed)


def initial_seed() -> int:
    return current().initial_seed()


def _hashed(index: Tensor, key: tuple[Tensor, Tensor]) -> Tensor:
    """Two rounds of xor-shift and multiply, with multipliers from the hash-prospector project's search.

    The index is spread first. Without that, elements that lie a power of two apart are measurably related.
    """
    x = index * (_GOLDEN_STEP >> 32) + key[0]
    x = (x ^ (x >> 16)) * 0x21F0AAAD + key[1]
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@warmup.accelerated
def _words(
    shape: Shape, count: int, generator: Generator | None, device: str, shard: batch_shard.BatchShard | None
) -> list[Tensor]:
    keys, size = [(generator or current())._next_key() for _ in range(count)], math.prod(shape)
    index = view(move(apply(p.ARANGE, length=size, dtype=dtypes.uint32), device), shape)
    if shard is not None and shape and size % shard.rows == 0:
        index = index + cast(shard.first * (size // shard.rows), dtypes.uint32)  # as in the whole batch
    return [_hashed(index, key) for key in keys]


def _draw(
    shape: Shape, words: int, finish: Callable[..., Tensor], generator: Generator | None, device: str = "cpu"
) -> Tensor:
    """`finish` makes each element from `words` independent 32-bit words."""
    size = math.prod(shape)
    if size > 2**32:
        raise ValueError(f"One draw has at most 2³² elements, but shape {shape} has {size}.")
    if modes.trace is not None or size <= _EAGER_BLOCK or device == "cuda":
        return finish(*_words(shape, words, generator, device, batch_shard.current()))
    keys = [(generator or current())._next_key() for _ in range(words)]
    for start in range(0, size, _EAGER_BLOCK):
        index = apply(p.ARANGE, length=min(_EAGER_BLOCK, size - start), dtype=dtypes.uint32) + start
        block = finish(*(_hashed(index, key) for key in keys)).numpy()
        if not start:
            require_room(shape, block.dtype, copies=2)  # it is nearly always scaled next
            result = np.empty(shape, block.dtype)
        result.reshape(-1)[start : start + _EAGER_BLOCK] = block
    return wrap(TensorStorage(result))


def _joined(high: Tensor, low: Tensor, width: int) -> Tensor:
    """An int64 of `width` random bits."""
    return cast(high >> (64 - width), dtypes.int64) * 2**32 + cast(low, dtypes.int64)


def _unit(*words: Tensor) -> Tensor:
    """Uniform on [0, 1): float32 from one word, float64 from two."""
    if len(words) == 1:
        return cast(cast(words[0] >> 8, dtypes.int32), dtypes.float32) * 2.0**-24
    return cast(_joined(words[0], words[1], 53), dtypes.float64) * 2.0**-53


def _words_in(dtype: DType) -> int:
    if dtype.kind != "f":
        raise TypeError(f"This distribution needs a float type, not {dtype}. For integers, use `randint`.")
    return dtype.itemsize // 4


def _require_between(value: Operand, low: float, high: float, rule: str) -> None:
    if not isinstance(value, NUMBERS):
        value = ensure_tensor(value)
        insist((value >= low) & (value <= high), f"{rule}, but one is out of that range or NaN.")
    elif not low <= value <= high:
        raise ValueError(f"{rule}, unlike {value}.")


def _require_deviation(std: Operand) -> None:
    _require_between(std, 0, math.inf, "A standard deviation is at least 0")


def bits(shape: Dims, *, generator: Generator | None = None, device: str = "cpu") -> Tensor:
    """Uniform uint32 values."""
    return _draw(shape_of(shape), 1, lambda word: word, generator, devices.device(device))


def keep_mask(
    shape: Dims, probability: Operand, *, generator: Generator | None = None, device: str = "cpu"
) -> Tensor:
    """Booleans that are true with the given probability, to within 2⁻³¹."""
    _require_between(probability, 0, 1, "A probability lies between 0 and 1")
    # The bound is computed from a float, so that another probability is data to the same program.
    bound = cast(cast(as_type(probability, dtypes.float64) * 2.0**31, dtypes.int64), dtypes.uint32)
    return (bits(shape, generator=generator, device=device) >> 1) < bound


def bernoulli(probabilities: Tensor, p: float | None = None, *, generator: Generator | None = None) -> Tensor:
    """Ones with these probabilities. With `p`, the tensor gives only the shape and the type."""
    chance = probabilities if p is None else p
    kept = keep_mask(probabilities.shape, chance, generator=generator, device=probabilities.device)
    return cast(kept, probabilities.dtype)


def rand(
    *size: Dims, generator: Generator | None = None, dtype: DTypeLike | None = None, **options: Unpack[Leaf]
) -> Tensor:
    """Uniform on [0, 1)."""
    words = _words_in(dtype_or(dtype, dtypes.float32))
    return leaf(_draw(shape_of(*size), words, _unit, generator), **options)


def randn(
    *size: Dims, generator: Generator | None = None, dtype: DTypeLike | None = None, **options: Unpack[Leaf]
) -> Tensor:
    """Standard normal, by the Box–Muller transform."""
    half = _words_in(dtype_or(dtype, dtypes.float32))

    def transformed(*words: Tensor) -> Tensor:
        return sqrt(-2 * log(1 - _unit(*words[:half]))) * cos(2 * math.pi * _unit(*words[half:]))

    return leaf(_draw(shape_of(*size), 2 * half, transformed, generator), **options)


class Draw(Leaf, total=False):
    generator: Generator | None
    dtype: DTypeLike | None


def _like(x: Tensor, options: Draw) -> Draw:
    return options | {
        "dtype": dtype_or(options.get("dtype"), x.dtype),
        "device": options.get("device") or x.device,
    }


def rand_like(x: Tensor, **options: Unpack[Draw]) -> Tensor:
    return rand(x.shape, **_like(x, options))


def randn_like(x: Tensor, **options: Unpack[Draw]) -> Tensor:
    return randn(x.shape, **_like(x, options))


def randint_like(x: Tensor, low: int = 0, high: int | None = None, **options: Unpack[Draw]) -> Tensor:
    return randint(low, high, x.shape, **_like(x, options))


def normal(
    mean: Operand = 0.0,
    std: Operand = 1.0,
    size: Dims | None = None,
    *,
    generator: Generator | None = None,
    dtype: DTypeLike | None = None,
    **options: Unpack[Leaf],
) -> Tensor:
    """Without `size`, one draw for each element of `mean` and `std`. No gradient flows to them."""
    _require_deviation(std)
    operands = (
        promote(mean, std, floating=True) if dtype is None else (as_tensor(x, dtype) for x in (mean, std))
    )
    mean, std = broadcast_tensors(*operands)
    noise = randn(mean.shape if size is None else size, generator=generator, dtype=mean.dtype)
    return leaf((noise * std + mean).detach(), **options)


def randint(
    low: Any = 0,
    high: Any = None,
    size: Dims | None = None,
    *,
    generator: Generator | None = None,
    dtype: DTypeLike | None = None,
    **options: Unpack[Leaf],
) -> Tensor:
    """Uniform integers in [low, high): `randint(high, size)` or `randint(low, high, size)`."""
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    dtype = dtype_or(dtype, dtypes.int64)
    if low >= high:
        raise ValueError(f"There are no integers from {low} up to {high}.")
    if not all(dtypes.holds(dtype, end) for end in (low, high - 1) if isinstance(end, NUMBERS)):
        raise ValueError(f"The integers from {low} up to {high} do not all fit {dtype}.")
    values = _draw(shape_of(size), 2, lambda a, b: _joined(a, b, 63) % (high - low) + low, generator)
    return leaf(cast(values, dtype), **options)


def randperm(
    n: int, *, generator: Generator | None = None, dtype: DTypeLike | None = None, **options: Unpack[Leaf]
) -> Tensor:
    dtype = dtype_or(dtype, dtypes.int64)
    if n > 0 and not dtypes.holds(dtype, n - 1):
        raise ValueError(f"The integers below {n} do not all fit {dtype}.")
    order = argsort(_draw(shape_of(n), 2, lambda a, b: _joined(a, b, 63), generator))
    return leaf(cast(order, dtype), **options)


def multinomial(
    weights: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Indices along the last axis, drawn in proportion to `weights`."""
    weights = weights.detach()
    insist(
        (weights >= 0) & weights.isfinite(), "`multinomial` got a weight that is negative, infinite or NaN."
    )
    insist((weights > 0).any(-1), "`multinomial` got weights that are all zero.")
    if replacement:
        edges = weights.cumsum(-1, dtype=dtypes.float64)
        points = rand(*weights.shape[:-1], num_samples, generator=generator, dtype=dtypes.float64)
        return searchsorted(edges[..., :-1], points * edges[..., -1:], right=True)
    # The winners of a race in which each index arrives after an exponential time.
    times = -log(1 - rand(weights.shape, generator=generator, dtype=dtypes.float64)) / weights
    return times.topk(num_samples, largest=False).indices


def uniform_(x: Tensor, a: float = 0.0, b: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    _require_between(b - a, 0, math.inf, "The width `b - a` of a uniform distribution is at least 0")
    return x.copy_(rand_like(x, generator=generator).mul_(b - a).add_(a))


def normal_(x: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    _require_deviation(std)
    return x.copy_(randn_like(x, generator=generator).mul_(std).add_(mean))


def bernoulli_(x: Tensor, p: Operand = 0.5, *, generator: Generator | None = None) -> Tensor:
    return x.copy_(keep_mask(x.shape, p, generator=generator))


def random_(
    x: Tensor, start: int = 0, to: int | None = None, *, generator: Generator | None = None
) -> Tensor:
    """Whole numbers, as from `randint`. Without bounds, any from 0 up that the type holds exactly."""
    if not start and to is None:
        digits = (
            np.finfo(x.dtype).nmant + 1
            if x.dtype.kind == "f"
            else 8 * x.dtype.itemsize - (x.dtype.kind == "i")
        )
        to = 2 if x.dtype.kind == "b" else min(2**digits, 2**63 - 1)
    return x.copy_(randint(start, to, x.shape, generator=generator, dtype=x.dtype))


def _exponential(x: Tensor, generator: Generator | None) -> Tensor:
    """Of rate 1, and never 0, since programs divide by it and take its logarithm."""
    return -log(rand(x.shape, generator=generator, dtype=dtypes.float64, device=x.device).clamp(min=2.0**-54))


def exponential_(x: Tensor, lambd: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    _require_between(lambd, math.ulp(0), math.inf, "A rate is above 0")
    return x.copy_(_exponential(x, generator) / lambd)


def geometric_(x: Tensor, p: float, *, generator: Generator | None = None) -> Tensor:
    """The number of trials up to the first success."""
    _require_between(p, math.ulp(0), 1 - 2**-53, "A probability of success lies strictly between 0 and 1")
    return x.copy_((_exponential(x, generator) / -math.log1p(-p)).ceil())


def log_normal_(
    x: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Generator | None = None
) -> Tensor:
    return normal_(x, mean, std, generator=generator).exp_()


def cauchy_(
    x: Tensor, median: float = 0.0, sigma: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    return x.copy_((math.pi * (rand_like(x, generator=generator) - 0.5)).tan() * sigma + median)
