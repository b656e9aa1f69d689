"""Random programs at random sizes, held against eager code, with NaN and wild integers in the padding.

Run more of them with FUZZ_SEEDS=2000.
"""

import math
import os
import random

import numpy as np
import pytest

import schuss
from schuss.compiler.buckets import ladder, program
from schuss.nn import functional as F

SEEDS = int(os.environ.get("FUZZ_SEEDS", "20"))
MOST_ELEMENTS = 20_000


@pytest.fixture(autouse=True)
def poisoned_padding(monkeypatch):
    def poison(like, shape):
        return np.full(shape, math.nan if like.dtype.kind == "f" else 10**6).astype(like.dtype)

    monkeypatch.setattr(program, "_blank", poison)
    monkeypatch.setattr(ladder, "_LARGEST_ROOMY", 1)  # small buckets, and many of them


def sliced(x, axis, *ends):
    return x[(slice(None),) * axis + (slice(*ends),)]


def written(x, axis, rng):
    x = x.clone()
    part = sliced(x, axis, *rng.choice([(1, None), (None, -1), (-1, None), (None, None, 2)]))
    part.copy_(part.flip(axis) * 2)
    return x


def scattered(x, axis, rng):
    n, rows = x.shape[axis], x.movedim(axis, 0)
    result = schuss.zeros_like(rows)
    result[schuss.arange(n) * rng.choice([2, 3]) % n] = rows
    return result


def attended(x, axis, rng):
    x = x.movedim(axis, -1).unsqueeze(-1).expand(*[-1] * x.ndim, 2)
    return F.scaled_dot_product_attention(x, x.sin(), x.cos(), is_causal=rng.random() < 0.5).sum(-1)


def as_signal(x, axis):
    return x.movedim(axis, -1).reshape(-1, 1, x.shape[axis])


def convolved(x, axis, rng):
    weight = (schuss.arange(6.0).double().view(2, 1, 3) + x.mean()).sin()
    return F.conv1d(as_signal(x, axis), weight, None, rng.choice([1, 2]), rng.choice([1, 2]))


def scanned(x, axis, rng):
    rows = x.movedim(axis, 0)

    def step(h, row):
        return (h * 0.5 + row).tanh(), h * row.mean()

    last, every = schuss.scan(step, rows[0], rows, reverse=rng.random() < 0.5)
    return every + last


# Each takes a tensor, one of its axes and that axis's length, and random numbers.
OPERATIONS = [
    lambda x, a, n, r: (x * 0.7).tanh() + 1 / n,
    lambda x, a, n, r: x * n**-0.5 - n % 3,
    lambda x, a, n, r: x / len(x) + math.log(n),
    lambda x, a, n, r: x + 1 if n > 6 else x * 2,
    lambda x, a, n, r: x * {4: 2.0, 9: 3.0}.get(n, 1.5),
    lambda x, a, n, r: x - x.mean(a, keepdim=True),
    lambda x, a, n, r: x.sum(a, keepdim=r.random() < 0.5) / n,
    lambda x, a, n, r: x.amax(a) - x.amin(a),
    lambda x, a, n, r: (x.tanh() / 4 + 1).prod(a),
    lambda x, a, n, r: x + x.var(a, False, keepdim=True),
    lambda x, a, n, r: x.softmax(a) + x.log_softmax(a),
    lambda x, a, n, r: x + (x > 0).all(a, keepdim=True) + (x > 1).any(a, keepdim=True),
    lambda x, a, n, r: x.cumsum(a) / n,
    lambda x, a, n, r: x.flip(a) * x,
    lambda x, a, n, r: x.roll(r.choice([1, -2, n // 2]), a),
    lambda x, a, n, r: x.transpose(a, -1),
    lambda x, a, n, r: x.flatten(a),
    lambda x, a, n, r: x.flatten(0, a),
    lambda x, a, n, r: x.reshape(-1, n),
    lambda x, a, n, r: x.flatten().sin().view(x.shape[::-1]),
    lambda x, a, n, r: x.unsqueeze(a).squeeze(),
    lambda x, a, n, r: sliced(x, a, None, n // 2 * 2).unflatten(a, r.choice([(2, -1), (-1, 2)])),
    lambda x, a, n, r: sliced(x, a, *r.choice([(1, None), (None, -1), (-3, None), (None, 4), (n // 2, n)])),
    lambda x, a, n, r: sliced(x, a, r.choice([None, 1, -2]), None, r.choice([2, 3, -1, -2, n // 2 + 1])),
    lambda x, a, n, r: x.select(a, r.choice([0, -1, n // 2])),
    lambda x, a, n, r: x.chunk(2, a)[-1],
    lambda x, a, n, r: schuss.cat(
        [x, x.sum(a, keepdim=True), sliced(x, a, 1, None)][:: r.choice([1, -1])], a
    ),
    lambda x, a, n, r: schuss.stack([x, x.cos()], a),
    lambda x, a, n, r: x.repeat_interleave(2, a),
    lambda x, a, n, r: x.unsqueeze(a).expand(*x.shape[:a], n + 1, *x.shape[a:]),
    lambda x, a, n, r: F.pad(as_signal(x, a), (1, 1), r.choice(["constant", "reflect", "circular"])),
    lambda x, a, n, r: F.pad(x, (0, r.choice([-x.shape[-1] % 4, 30 - x.shape[-1]])), value=1.0),
    lambda x, a, n, r: x.movedim(a, 0).flatten(1).T @ x.movedim(a, 0).flatten(1).sin() / n,
    lambda x, a, n, r: (x.unsqueeze(-1) * x.unsqueeze(-2)).triu(1),
    lambda x, a, n, r: x.movedim(a, -1) @ schuss.eye(n).double().flip(0),
    lambda x, a, n, r: x.movedim(a, -1) * schuss.linspace(0, 1, n) + schuss.arange(3, n + 3),
    lambda x, a, n, r: x.index_select(a, schuss.arange(2 * n) // 3),
    lambda x, a, n, r: x.movedim(a, 0)[schuss.arange(n) - 1],
    lambda x, a, n, r: x.scatter_add(a, (x > 0).long() * (n - 1), x),
    lambda x, a, n, r: x.gather(a, (x + schuss.rand_like(x)).argmax(a, keepdim=True)),
    lambda x, a, n, r: F.dropout(x, 0.3) + schuss.randn(x.shape[a:], dtype=x.dtype),
    lambda x, a, n, r: F.max_pool1d(as_signal(x, a), r.choice([2, n])),
    lambda x, a, n, r: F.avg_pool1d(as_signal(x, a), 3, 2, 1),
    lambda x, a, n, r: F.batch_norm(as_signal(x, a), None, None, eps=0.1, training=True),
    lambda x, a, n, r: (x + schuss.rand_like(x)).sort(a, descending=r.random() < 0.5).values,
    lambda x, a, n, r: (x + schuss.rand_like(x)).topk(2, a).values,
    lambda x, a, n, r: x.index_add(a, schuss.arange(n) // 2, x.sin()),
    lambda x, a, n, r: x.scatter_reduce(a, (x > 0).long() * (n - 1), x + schuss.rand_like(x), "amax"),
    lambda x, a, n, r: schuss.vmap(lambda row: row.cumsum(0) * row.mean(), 1)(x.flatten(a).reshape(n, -1)),
    lambda x, a, n, r: F.interpolate(as_signal(x, a), scale_factor=r.choice([2, 1.5]), mode="linear"),
    lambda x, a, n, r: F.adaptive_avg_pool1d(as_signal(x, a), r.choice([1, 3])),
    lambda x, a, n, r: F.conv_transpose1d(as_signal(x, a), x.mean().expand(1, 2, 3), None, 2),
    lambda x, a, n, r: written(x, a, r),
    lambda x, a, n, r: scattered(x, a, r),
    lambda x, a, n, r: attended(x, a, r),
    lambda x, a, n, r: convolved(x, a, r),
    lambda x, a, n, r: scanned(x, a, r),
]


def random_step(seed):
    draws = random.Random(seed)
    plan = [
        (draws.choice(OPERATIONS), draws.randrange(12), draws.random()) for _ in range(draws.randint(2, 5))
    ]
    weight = schuss.tensor(np.linspace(-1, 1, 9).reshape(3, 3), requires_grad=True)

    class Choices:
        """The guards do not trust `random`."""

        def __init__(self, share):
            self.random = lambda: share
            self.choice = lambda options: options[int(share * len(options))]

    plan = [(operation, axis, Choices(share)) for operation, axis, share in plan]

    def step(given, mask, shift):
        x = given.requires_grad_() @ weight + mask[:, 1:, None] + shift / 8
        for operation, axis, choices in plan:
            if x.ndim and x.ndim < 5 and 0 < x.numel() < MOST_ELEMENTS:
                x = operation(x, axis % x.ndim, x.shape[axis % x.ndim], choices)
        return x.detach(), *schuss.autograd.grad(x.sin().sum(), (given, weight)), x.shape, shift + 1

    return step


def outcome(function, arrays, shift):
    schuss.manual_seed(shift)
    try:
        return function(*map(schuss.tensor, arrays), shift)
    except (ValueError, IndexError) as error:
        return str(error)


def check(seed, calls):
    step, rng = random_step(seed), np.random.default_rng(seed)
    compiled = schuss.compile(step)
    for _ in range(calls):
        rows, length = rng.integers(1, 6) if seed % 2 else 2, rng.integers(1, 20)
        arrays = rng.standard_normal((rows, length, 3)), rng.standard_normal((rows, length + 1))
        shift = int(rng.integers(9))
        expected, found = outcome(step, arrays, shift), outcome(compiled, arrays, shift)
        if isinstance(expected, str) or isinstance(found, str):
            assert found == expected
            continue
        assert found[3:] == expected[3:]
        assert {type(n) for n in (*found[3], found[4])} == {int}
        for ours, theirs in zip(found[:3], expected[:3], strict=True):
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-5, atol=1e-5, strict=True)
    assert not any(family.refusals for family in compiled._dispatcher.families.values())


@pytest.mark.filterwarnings("ignore::schuss.SlowCompileWarning")
@pytest.mark.parametrize("seed", {38, *range(SEEDS)})
def test_a_random_program_gives_each_size_its_own_result(seed, interpreted):
    check(seed, calls=8)


@pytest.mark.parametrize("seed", range(1000, 1000 + SEEDS // 20))
def test_so_does_its_native_code(seed):
    check(seed, calls=4)
