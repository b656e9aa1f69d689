"""With four products, minimal filtering only adds and halves, so on small whole numbers it is exact."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from cpu_targets import FIRST, SEEDS, TARGETS, compiled, targets
from interpreter import interpret
from random_graphs import RandomGraph, guarded

import schuss
from schuss import nn
from schuss.compiler import Program
from schuss.compiler.cpu import pipeline
from schuss.compiler.cpu.runtime import settings
from schuss.compiler.unit import CompileUnit
from schuss.core.tracing import Trace
from schuss.ir import primitives as p
from schuss.ir.primitives import Region, Window
from schuss.nn import functional as F


@pytest.fixture
def at_any_size(set_costs, threads_and_fusion_at_any_size):
    set_costs(winograd_start=-1e9, winograd_element=0, winograd_cached_element=0, winograd_weight=0)


def windows_of_three(program):
    return program.explain("winograd").count("size=3, step=1, dilation=1")


def three_products(name, x, w, dy, trains, **options):
    """Ours for a layer and its two gradients, as a program; and PyTorch's in float64."""
    operands = [torch.tensor(array).double().requires_grad_() for array in (x, w)]
    y = getattr(torch.nn.functional, name)(*operands, **options)
    dy = dy(y.shape)
    expected = y.detach(), *torch.autograd.grad(y, operands, torch.tensor(dy).double())

    weights = schuss.tensor(w, requires_grad=True)
    with Trace() as trace:
        signal, slopes = (trace.argument(array.shape, array.dtype) for array in (x, dy))
        y = getattr(F, name)(signal.requires_grad_(), weights, **options)
        gradients = schuss.autograd.grad(y, [signal, weights], slopes)
        if trains:
            weights.data -= gradients[1]
        program = Program(trace.finish([y, *gradients]))
    return program, zip(program(x, dy), (each.numpy() for each in expected), strict=True)


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(
    ("seed", "trains", "name", "shape", "weights", "options"),
    [
        (0, False, "conv2d", (3, 16, 8, 10), (16, 16, 3, 3), {"padding": 1}),
        (1, True, "conv2d", (2, 17, 7, 9), (14, 17, 3, 3), {"padding": 1}),
        (2, False, "conv2d", (2, 3, 1, 2), (18, 3, 3, 3), {"padding": 1}),
        (3, True, "conv2d", (4, 11, 12), (6, 4, 3, 3), {}),
        (4, False, "conv2d", (2, 6, 9, 8), (4, 3, 3, 3), {"padding": (3, 0), "groups": 2}),
        (5, True, "conv2d", (2, 8, 6, 9), (16, 8, 5, 4), {"padding": "same"}),
        (6, True, "conv2d", (2, 4, 9, 9), (5, 4, 3, 3), {"padding": (1, 2), "stride": (2, 1)}),
        (7, False, "conv3d", (2, 4, 3, 6, 7), (16, 4, 3, 3, 3), {"padding": 1, "dilation": (1, 1, 2)}),
        (8, True, "conv1d", (3, 7, 21), (16, 7, 3), {"padding": 1}),
        (9, False, "conv_transpose2d", (2, 4, 8, 9), (4, 5, 3, 3), {"padding": 1}),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding")
def test_all_three_products_of_a_layer_agree_with_pytorch(seed, trains, name, shape, weights, options):
    def draw(shape):
        return guarded(random.integers(-4, 5, shape).astype("f8" if seed == 1 else "f4"))

    random = np.random.default_rng(seed)
    settings.set_num_threads(1 + seed % 3)
    with settings.compiling_for(targets()[seed % 4]):
        program, pairs = three_products(name, draw(shape), draw(weights), draw, trains, **options)
    assert ("size=6" if trains else "size=4") in program.explain("winograd")
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours, theirs, 0, trains * 3e4 * np.finfo(ours.dtype).eps)


class RandomFilters(RandomGraph):
    """Contractions of windows, with every role for every axis."""

    def make_filter(self, x):
        axes = [axis for axis, length in enumerate(x.shape) if length and self.chance(0.6)][:2]
        if not axes or len(x.shape) > 4 or 0 in x.shape:
            return None
        windows = tuple(Window(axis, self.pick([3, 3, 3, 2])) for axis in axes)
        starts, shape = [0] * len(x.shape), list(x.shape)
        for axis, size, *_ in windows:
            starts[axis], shape[axis] = self.pick(range(size)), shape[axis] + size - 1 + self.chance(0.2)
        region = Region(tuple(starts), (1,) * len(shape))
        padded = self.apply(p.PLACE, self.whole(x), regions=(region,), shape=tuple(shape))
        patches = self.apply(p.UNFOLD, padded, windows=windows)

        lengths, taps = dict(enumerate(patches.shape)), range(len(shape), len(patches.shape))
        summed = list(axes if self.chance(0.5) else taps)
        others = [axis for axis in range(len(shape)) if axis not in axes]
        summed += [axis for axis in others if self.chance(0.4)]
        shared = [axis for axis in others if axis not in summed and self.chance(0.3)]
        right, out = (
            tuple(self.rng.permutation([*labels, 9]).tolist())
            for labels in (summed + shared, set(lengths) - set(summed))
        )
        lengths[9] = self.pick([1, 3, 16])
        if math.prod(lengths[label] for label in right) > 60_000:
            return None
        other = self.input(tuple(lengths[label] for label in right))
        labels = {"left": tuple(range(len(patches.shape))), "right": right, "out": out}
        return self.tamed(self.apply(p.ROUND, self.apply(p.CONTRACT, patches, other, **labels)))

    make_second_filter = make_third_filter = make_fourth_filter = make_filter

    def whole(self, x):
        return self.apply(p.ROUND, self.tamed(x))


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("seed", range(FIRST // 6, SEEDS // 6))
def test_random_filters_agree_with_numpy(seed):
    case = RandomFilters(seed, operations=8, dtypes=["f4", "f4", "f8"], specials=False)
    program = compiled(case, seed, threads=[1, 2, 3][seed % 3])
    outputs, state = interpret(case.graph, case.contents())
    for ours, theirs in zip(program(*case.arguments) + case.contents(), outputs + state, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.usefixtures("at_any_size")
def test_an_input_reaches_only_the_results_whose_windows_hold_it(traced):
    random = np.random.default_rng(0)
    x, w = random.standard_normal((1, 4, 9, 10), "f4"), random.standard_normal((5, 4, 3, 3), "f4")
    program = Program(traced(F.conv2d, x, w))
    (before,) = program(x, w)
    for row, column in np.ndindex(9, 10):
        spoiled = x.copy()
        spoiled[0, 1, row, column] = np.nan
        expected = before.copy()
        expected[..., max(0, row - 2) : row + 1, max(0, column - 2) : column + 1] = np.nan
        np.testing.assert_array_equal(program(spoiled, w)[0], expected)


@pytest.mark.parametrize(("trains", "bound"), [(False, 1.1), (True, 2.5)])
def test_it_rounds_about_as_well_as_the_direct_sum(trains, bound, set_costs):
    def errors():
        draw = partial(np.random.default_rng(0).standard_normal, dtype="f4")
        program, pairs = three_products(
            "conv2d", draw((8, 32, 16, 16)), draw((32, 32, 3, 3)), draw, trains, padding=1
        )
        return windows_of_three(program), np.array([(ours - exact).std() for ours, exact in pairs])

    left, ours = errors()
    set_costs(winograd_start=math.inf)
    assert left == 0
    assert (ours < bound * errors()[1]).all()


@pytest.mark.parametrize(("channels", "left"), [(3, 2), (96, 0)])
def test_more_channels_repay_the_transforms(channels, left, traced):
    x, w = np.empty((16, channels, 18, 18), "f4"), np.empty((channels, channels, 3, 3), "f4")
    assert windows_of_three(Program(traced(F.conv2d, x, w))) == left


@pytest.mark.parametrize("target", ["avx2", "avx512"])
def test_no_transform_is_kept_for_the_backward_pass(target, training_step):
    def arena(depth):
        layers = [m for _ in range(depth) for m in (nn.Conv2d(64, 64, 3, padding=1), nn.ReLU())]
        step = training_step(nn.Sequential(*layers, nn.Flatten()), (32, 64, 30, 30))
        return pipeline.compile_unit(CompileUnit(step), TARGETS[target], 2).arena_bytes

    padded_images = 32 * 64 * 32 * 32 * 4
    assert arena(6) - arena(3) < 3 * 2 * padded_images  # a transform alone is over twice that
