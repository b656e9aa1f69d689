"""Random functions with `backward()` outside, compiled and eager. `FUZZ_SEEDS=2000` draws more."""

import os
import random

import numpy as np
import pytest

import schuss
from schuss.nn import functional as F


def written(a, b):
    result = a.clone()
    result[1:, ::2] = b[:2, 1:]
    return result


def looped(a, b):
    last, rows = schuss.scan(lambda h, x: ((h @ b + x).tanh(),) * 2, a[0], a)
    return rows + last


STEPS = [
    lambda a, b, state: a + b,
    lambda a, b, state: a * b.sigmoid(),
    lambda a, b, state: (a @ b).tanh(),
    lambda a, b, state: a.T,
    lambda a, b, state: a.relu() + b.detach(),
    lambda a, b, state: a.softmax(0),
    lambda a, b, state: a - b.amax(1, keepdim=True),
    lambda a, b, state: a[schuss.tensor([2, 0, 0])],
    lambda a, b, state: a[0].expand(3, 3),
    lambda a, b, state: F.conv1d(a[None], b[..., None].expand(3, 3, 3), padding=1)[0] / 4,
    lambda a, b, state: F.dropout(a, 0.3),
    lambda a, b, state: F.layer_norm(a, 3, b[0], eps=0.1),
    lambda a, b, state: a * state[0].clone(),
    lambda a, b, state: a * state[0].mul_(0.5).add_(b.detach()).clone(),
    lambda a, b, state: a * state[1].copy_(b.detach()).clone(),
    lambda a, b, state: written(a, b),
    lambda a, b, state: looped(a, b),
]


def run(seed, wrap):
    draw = random.Random(seed)
    schuss.manual_seed(seed)
    weights = [schuss.nn.Parameter(schuss.randn(3, 3, dtype=schuss.float64)) for _ in range(2)]
    state = [schuss.randn(3, 3, dtype=schuss.float64) for _ in range(2)]
    plan = [(draw.choice(STEPS), draw.randrange(4 + n), draw.randrange(4 + n)) for n in range(6)]
    returned = [9, *draw.sample(range(9), 2)]

    @wrap
    def function(x, y):
        values = [x, y, *weights]
        for step, a, b in plan:
            values.append(step(values[a], values[b], state))
        return [values[place] for place in returned]

    found = []
    for _ in range(3):
        leaf, other = (schuss.randn(3, 3, dtype=schuss.float64) for _ in range(2))
        results = function(leaf.requires_grad_() * 2, other)
        results += function(results[0] * 1, other) if draw.random() < 0.5 else []
        loss = sum((x * schuss.randn(3, 3)).sum() for x in draw.sample(results, 2)) + leaf.sum()
        wanted = draw.sample([leaf, *weights], draw.randint(1, 3))
        found += [*results, *schuss.autograd.grad(loss, wanted, allow_unused=True)]
    return found + state


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_SEEDS", "20"))))
def test_gradients_are_those_of_eager_code(seed, interpreted):
    for expected, found in zip(run(seed, lambda f: f), run(seed, schuss.compile), strict=True):
        assert (found is None) == (expected is None)
        if found is not None:
            np.testing.assert_allclose(found.detach(), expected.detach(), rtol=1e-6, atol=1e-8)
