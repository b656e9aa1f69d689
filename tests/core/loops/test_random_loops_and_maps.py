"""Seeded random programs of nested `scan` and `vmap`, against the same programs as Python loops."""

import os
import random

import numpy as np
import pytest
from interpreter import interpret

import schuss
from schuss.compiler.passes.hoist import hoist
from schuss.core.jit import pytree
from schuss.core.tracing import Trace

SEEDS = int(os.environ.get("FUZZ_SEEDS", "16"))
WIDTH = 3

straight_through = schuss.custom_gradient(lambda g, y, x: 2 * g)(lambda x: x.sin())


def python_scan(step, carry, xs, reverse):
    ys = {}
    for t in range(len(xs))[:: -1 if reverse else 1]:
        carry, ys[t] = step(carry, xs[t])
    return carry, schuss.stack([ys[t] for t in sorted(ys)])


def python_vmap(f):
    return lambda xs: schuss.stack([f(x) for x in xs])


def written(a, b, w):
    a = a.clone()
    a[1:] += b[:2]
    return a


OPERATIONS = [
    lambda a, b, w: a + b,
    lambda a, b, w: a * b.sigmoid(),
    lambda a, b, w: (a @ w).tanh(),
    lambda a, b, w: (w.T * 0.5) @ a - b,
    lambda a, b, w: (schuss.outer(a, b) * w).mean(0).tanh(),
    lambda a, b, w: a.softmax(0) * b.amax(),
    lambda a, b, w: a.detach() * 0.5 + w[0],
    lambda a, b, w: straight_through(a),
    lambda a, b, w: w[a.argmax()] + b[a.argsort()],
    lambda a, b, w: a.scatter_add(0, (b > 0).long(), b.sin()),
    lambda a, b, w: schuss.cat([a[2:], b.flip(0)[:2]]),
    lambda a, b, w: schuss.where(a > b, a, w[1]),
    lambda a, b, w: schuss.nn.functional.conv1d(a.view(1, 1, -1), w[:1, None], padding=1).flatten().tanh(),
    lambda a, b, w: schuss.grad(lambda x: (x @ w * b).sin().sum())(a),
    written,
]


class Program:
    """A function from vectors and a matrix to a vector. The seed decides all, whichever loops it is given."""

    def __init__(self, rng, depth=0):
        self.stages = [self.stage(rng, depth) for _ in range(rng.randint(1, 4 - depth))]

    def stage(self, rng, depth):
        picks = [rng.randrange(-3, 2) for _ in range(3)]
        if depth > 1 or rng.random() > (0.7, 0.3)[depth]:
            return rng.choice(OPERATIONS), picks
        bodies = [Program(rng, depth + 1) for _ in range(3)]
        return (
            rng.choice(["scan", "scan", "sum", "vmap"]),
            bodies,
            rng.randint(2, 3),
            rng.random() < 0.5,
        ), picks

    def __call__(self, loops, values, w):
        values = list(values)
        for stage, picks in self.stages:
            a, b, c = (values[pick % len(values)] for pick in picks)
            values.append(stage(a, b, w) if callable(stage) else self.loop(loops, a, b, c, w, *stage))
        return values[-1] + values[-2].sin()

    def loop(self, loops, a, b, c, w, kind, bodies, length, reverse):
        scan, vmap = loops
        xs = schuss.stack([a, b * 0.5, c.cos()][:length])

        def step(carry, x):
            first, second, count = carry
            new = bodies[0](loops, [b, first, x], w).tanh()
            y = bodies[1](loops, [c, x] if kind == "sum" else [second, new], w)
            return (new, second + y * count if kind == "sum" else first, count + 1), y

        if kind == "vmap":
            return vmap(lambda x: bodies[2](loops, [c, x], w))(xs).sin().mean(0)
        (first, second, _), ys = scan(step, (c, w[2], schuss.tensor(1)), xs, reverse=reverse)
        return (second + (ys[0] if length == 2 else first)).tanh()


def derivatives(seed, loops):
    """The value, the gradient, and for some seeds the gradient of a function of that."""
    program = Program(random.Random(seed))

    def value(x, w):
        return (program(loops, [x.cos(), x], w) * schuss.arange(1, WIDTH + 1)).sum()

    def penalty(x, w):
        return sum(g.sin().sum() for g in schuss.grad(value, (0, 1))(x, w))

    def all_of_them(x, w):
        result, gradients = schuss.value_and_grad(value if seed % 3 else penalty, (0, 1))(x, w)
        return [result, *gradients]

    return all_of_them


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_program_gives_what_python_loops_give(seed):
    rng = np.random.default_rng(seed)
    arrays = [rng.normal(size=WIDTH), rng.normal(size=(WIDTH, WIDTH))]
    point = list(map(schuss.tensor, arrays))
    expected = derivatives(seed, (python_scan, python_vmap))(*point)
    function = derivatives(seed, (schuss.scan, schuss.vmap))
    with Trace() as trace:
        graph = trace.finish(function(*(trace.argument(x.shape, x.dtype) for x in point)))
    runs = {"eager": function(*point), "traced": interpret(graph, arrays)[0]}
    runs["hoisted"] = interpret(hoist(graph), arrays)[0]
    if seed % 25 == 4:
        runs["compiled"] = schuss.compile(function)(*point)
    for name, results in runs.items():
        for result, truth in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, truth, rtol=1e-7, atol=1e-9, err_msg=name)


@pytest.mark.parametrize("seed", range(max(SEEDS // 12, 1)))
def test_a_random_loop_over_changing_sizes_shows_no_padding(seed):
    rng = random.Random(seed)
    program, reverse, is_mapped_outside = Program(rng, depth=1), rng.random() < 0.5, rng.random() < 0.5

    def value(loops, xs, w):
        scan, vmap = loops

        def step(h, x):
            new = program(loops, [h, x], w).tanh()
            return new, new * x

        def batched_step(h, x):
            new = vmap(lambda pair: step(*pair)[0])(schuss.stack([h, x - x.mean(0)], 1))
            return new, new.softmax(0)

        if is_mapped_outside:
            return vmap(lambda row: scan(step, w[0], row, reverse=reverse)[1].mean(0))(xs).amax(0).sum()
        last, ys = scan(batched_step, xs.mean(0), xs, reverse=reverse)
        return last.mean() + ys.sin().mean()

    def results(loops):
        return lambda *point: pytree.flatten(schuss.value_and_grad(value, (1, 2))(loops, *point))[0]

    compiled, normal = schuss.compile(results((schuss.scan, schuss.vmap))), np.random.default_rng(seed).normal
    for sizes in ((2, 2), (6, 5), (5, 4)):
        point = [schuss.tensor(normal(size=shape)) for shape in ((*sizes, WIDTH), (WIDTH, WIDTH))]
        for result, truth in zip(compiled(*point), results((python_scan, python_vmap))(*point), strict=True):
            np.testing.assert_allclose(result, truth, rtol=1e-7, atol=1e-9)
    assert compiled.traces == 2
