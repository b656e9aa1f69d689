"""Reading an image or a volume at given places. Coordinates run from -1 to 1, the last axis's first."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from schuss import core
from schuss.core import Tensor
from schuss.core.jit.warmup import accelerated
from schuss.nn import options
from schuss.nn.activations import hardtanh
from schuss.nn.upsampling import cubic_taps


@accelerated
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """Where the maps `theta`, `(N, 2, 3)` or `(N, 3, 4)`, send each element of a tensor of shape `size`."""
    lengths = tuple(size[2:])
    if len(lengths) not in (2, 3) or theta.shape != (size[0], len(lengths), len(lengths) + 1):
        raise ValueError(f"Maps of shape {theta.shape} do not fit a result of shape {tuple(size)}.")

    def centres(length: int) -> Tensor:
        odd = 2 * core.arange(length, dtype=theta.dtype) - (length - 1)
        return odd / max(length - bool(align_corners), 1)

    places = core.meshgrid(*map(centres, lengths), indexing="ij")
    points = core.stack([*places[::-1], core.ones_like(places[0])], -1)
    return core.einsum("pi,noi->npo", points.flatten(0, -2), theta).unflatten(1, lengths)


@dataclass(frozen=True)
class _Axis:
    length: int
    padding_mode: str
    align_corners: bool

    def taps(self, coordinate: Tensor, mode: str) -> list[tuple[Tensor, Tensor]]:
        """The indices that a coordinate reads along this axis, each with its weight."""
        place = ((coordinate + 1) * (self.length - self.align_corners) - (not self.align_corners)) / 2
        if mode == "nearest":
            return [self._tap(self._padded(place).round(), core.ones_like(place))]
        if mode == "bicubic":
            below = place.floor()
            return [self._tap(self._padded(below + tap), weight) for tap, weight in cubic_taps(place - below)]
        place = self._padded(place)
        below = place.floor()
        return [self._tap(below, 1 - (place - below)), self._tap(below + 1, place - below)]

    def _padded(self, place: Tensor) -> Tensor:
        """The place inside that stands for one outside."""
        if self.padding_mode == "zeros":
            return place
        if self.padding_mode == "reflection" and self.length > 1:
            low, span = (0, self.length - 1) if self.align_corners else (-0.5, self.length)
            place = low + span - ((place - low) % (2 * span) - span).abs()
        return hardtanh(place, 0, self.length - 1)

    def _tap(self, index: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        is_inside = (index >= 0) & (index < self.length)
        return core.where(is_inside, index.detach(), 0).long(), weight * is_inside


@accelerated
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """`(N, C, H, W)` read at `(N, H', W', 2)` gives `(N, C, H', W')`, and likewise with three axes."""
    options.choice("grid_sample", "mode", mode, ("bilinear", "nearest", "bicubic"))
    options.choice("grid_sample", "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    lengths = input.shape[2:]
    if (
        grid.ndim != input.ndim
        or grid.shape[0] != input.shape[0]
        or grid.shape[-1] != len(lengths)
        or 0 in lengths
    ):
        raise ValueError(f"A grid of shape {grid.shape} does not fit an input of shape {input.shape}.")
    taps = [
        _Axis(length, padding_mode, bool(align_corners)).taps(coordinate, mode)
        for length, coordinate in zip(lengths, grid.unbind(-1)[::-1], strict=True)
    ]
    pixels = input.movedim(1, -1).flatten(0, -2)
    images = core.arange(input.shape[0]).reshape(-1, *[1] * len(lengths))

    def read(corner: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        row = images
        for length, (index, _) in zip(lengths, corner, strict=True):
            row = row * length + index
        return core.take_rows(pixels, row) * reduce(core.mul, (weight for _, weight in corner)).unsqueeze(-1)

    return reduce(core.add, map(read, itertools.product(*taps))).movedim(-1, 1).contiguous()
