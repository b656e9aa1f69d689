"""The benchmark of operations leaves none out, and its large cases reach paths that small arrays do not."""

import time

import pytest

import operations
import schuss
from operations_cases import CASES, unaccounted


def test_every_public_name_has_a_case_or_a_reason():
    modules = [schuss, schuss.nn, schuss.nn.functional, schuss.linalg, schuss.special, schuss.distributions]
    assert unaccounted(modules) == []


@pytest.mark.parametrize("case", ["L.logical_not(mask)", "nn.Linear(64,1)(features)", "nn.Dropout()(x)"])
def test_a_case_is_measured(case):
    assert case in CASES
    assert operations.measure(case, 64, time.perf_counter).lead > 0


@pytest.mark.parametrize(
    "case",
    [
        "L.t(x[1:, 3:])",
        "L.rot90(x[:, 5:])",
        "L.flip(x[:, 15:].double(), (1,)) + L.flip(mask[:, 15:], (0, 1))",
        "L.index_select(x, 1, labels)",
        "[L.cat([x, x.exp()], 1)] * 2 + [L.roll(x, 3, 1)]",
        "L.isin(L.where(mask, i / bits, 0 / bits), L.cat([labels / 2, 0 / bits[0]]))",
        "L.isin(i, labels)",
        "F.multilabel_margin_loss(x, L.where(i < 30, -1, j // 9), reduction='none')",
        "L.stack([x[:, ::2] * 2, x[:, 1::2]], -1)",
        "L.einsum('ij,a,kj,k->ai', x, row[:3], y, column)",
        "L.linalg.multi_dot([column, x, y.T, z[:, :3], x[:3], row])",
        "nn.Conv2d(16, 4, 3, 1, 1)(image)",
        "F.interpolate(picture, (501, 150), mode='bicubic', antialias=True)",
        "F.interpolate(picture, (150, 501), mode='bilinear', align_corners=True)",
        "F.adaptive_avg_pool2d(picture, (7, 9))",
        "F.adaptive_max_pool2d(picture + (picture.round() - picture).detach(), (5, 7))",
    ],
)
def test_large_arrays_give_pytorchs_results(case):
    theirs, ours = operations.prepare(case, 576)
    for expected, found in zip(theirs(), ours(), strict=True):
        assert abs(found.numpy() * 1.0 - expected.numpy()).max() <= 1e-3 * abs(expected.numpy()).max()
