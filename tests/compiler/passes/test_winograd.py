"""Minimal filtering only adds and halves, so on small whole numbers its results are exact."""

import math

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
    set_costs(winograd_start=-math.inf)


def windows_of_three(program):
    return program.explain("winograd").count("size=3, step=1, dilation=1")


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(
    ("seed", "name", "shape", "weights", "options"),
    [
        (0, "conv2d", (3, 5, 8, 10), (9, 5, 3, 3), {"padding": 1}),
        (1, "conv2d", (2, 17, 7, 9), (4, 17, 3, 3), {"padding": 1}),
        (2, "conv2d", (2, 3, 1, 2), (18, 3, 3, 3), {"padding": 1}),
        (3, "conv2d", (4, 11, 12), (6, 4, 3, 3), {}),
        (4, "conv2d", (2, 6, 9, 8), (4, 3, 3, 3), {"padding": (3, 0), "groups": 2}),
        (5, "conv2d", (2, 4, 6, 9), (5, 4, 3, 4), {"padding": "same"}),
        (6, "conv2d", (2, 4, 9, 9), (5, 4, 3, 3), {"padding": 1, "stride": (2, 1)}),
        (7, "conv2d", (2, 4, 9, 9), (5, 4, 3, 3), {"padding": (1, 2), "dilation": (1, 2)}),
        (8, "conv1d", (3, 7, 21), (16, 7, 3), {"padding": 1}),
        (9, "conv_transpose2d", (2, 4, 8, 9), (4, 5, 3, 3), {"padding": 1}),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding")
def test_all_three_products_of_a_layer_agree_with_pytorch(seed, name, shape, weights, options):
    def draw(shape):
        return guarded(random.integers(-4, 5, shape).astype("f8" if seed == 1 else "f4"))

    random = np.random.default_rng(seed)
    x, w = draw(shape), draw(weights)
    operands = [torch.tensor(array, requires_grad=True) for array in (x, w)]
    y = getattr(torch.nn.functional, name)(*operands, **options)
    dy = draw(y.shape)
    expected = y.detach(), *torch.autograd.grad(y, operands, torch.tensor(dy))

    with Trace() as trace:
        *operands, slopes = (trace.argument(array.shape, array.dtype) for array in (x, w, dy))
        y = getattr(F, name)(*(operand.requires_grad_() for operand in operands), **options)
        graph = trace.finish([y, *schuss.autograd.grad(y, operands, slopes)])
    settings.set_num_threads(1 + seed % 3)
    with settings.compiling_for(targets()[seed % 4]):
        program = Program(graph)
    assert "size=4, step=2" in program.explain("winograd")
    for ours, theirs in zip(program(x, w, dy), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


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
        return self.tamed(self.apply(p.CONTRACT, patches, other, **labels))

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


def test_it_rounds_about_as_well_as_the_direct_sum(traced):
    random = np.random.default_rng(0)
    x, w = random.standard_normal((8, 64, 16, 16), "f4"), random.standard_normal((64, 64, 3, 3), "f4")
    program = Program(traced(F.conv2d, x, w))
    assert not windows_of_three(program)
    exact = torch.conv2d(torch.tensor(x).double(), torch.tensor(w).double()).numpy()
    direct = F.conv2d(schuss.tensor(x), schuss.tensor(w)).numpy()
    assert (program(x, w)[0] - exact).std() < 2 * (direct - exact).std()


@pytest.mark.parametrize(("channels", "left"), [(3, 2), (24, 1), (96, 0)])
def test_more_channels_repay_more_transforms(channels, left, traced):
    x, w = np.empty((16, channels, 18, 18), "f4"), np.empty((channels, channels, 3, 3), "f4")
    assert windows_of_three(Program(traced(F.conv2d, x, w))) == left


@pytest.mark.parametrize("target", ["avx2", "avx512"])
def test_no_transform_is_kept_for_the_backward_pass(target, training_step):
    def arena(depth):
        layers = [m for _ in range(depth) for m in (nn.Conv2d(32, 32, 3, padding=1), nn.ReLU())]
        step = training_step(nn.Sequential(*layers, nn.Flatten()), (32, 32, 30, 30))
        return pipeline.compile_unit(CompileUnit(step), TARGETS[target], 2).arena_bytes

    padded_images = 32 * 32 * 32 * 32 * 4
    assert arena(6) - arena(3) < 3 * 2 * padded_images  # a transform alone is twice or four times that
