"""Augmentation for `fit(transform=...)`: tensor code on a batch of images, each with its own draw."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from schuss import core
from schuss.core import Tensor
from schuss.nn import options

__all__ = ["Compose", "RandomCrop", "RandomHorizontalFlip", "RandomVerticalFlip"]


class Compose:
    """One transform after another."""

    def __init__(self, transforms: Iterable[Callable[[Tensor], Tensor]]) -> None:
        self.transforms = list(transforms)

    def __call__(self, images: Tensor) -> Tensor:
        for transform in self.transforms:
            images = transform(images)
        return images


@dataclass
class _RandomFlip:
    p: float = 0.5

    def __post_init__(self) -> None:
        options.share(self, "p", self.p)

    def _flip(self, images: Tensor, axis: int) -> Tensor:
        _check_images(self, images)
        flipped = core.random.keep_mask((len(images),) + (1,) * (images.ndim - 1), self.p)
        return core.where(flipped, images.flip(axis), images)


class RandomHorizontalFlip(_RandomFlip):
    """Mirrors each image from left to right, with probability `p`."""

    def __call__(self, images: Tensor) -> Tensor:
        return self._flip(images, -1)


class RandomVerticalFlip(_RandomFlip):
    """Turns each image upside down, with probability `p`."""

    def __call__(self, images: Tensor) -> Tensor:
        return self._flip(images, -2)


class RandomCrop:
    """Surrounds each image with `padding` pixels of `fill`, and cuts out `size` pixels at a random place."""

    def __init__(self, size: options.Sizes, padding: int = 0, *, fill: float = 0) -> None:
        self.size = options.sizes(self, "size", size, axes=2)
        self.padding, self.fill = options.count(self, "padding", padding, least=0), fill

    def __call__(self, images: Tensor) -> Tensor:
        _check_images(self, images)
        count, (height, width) = len(images), self.size
        spare_rows, spare_columns = (
            length + 2 * self.padding - wanted
            for length, wanted in zip(images.shape[-2:], self.size, strict=True)
        )
        if min(spare_rows, spare_columns) < 0:
            raise ValueError(
                f"RandomCrop: {self.size} does not fit in images of shape {images.shape} "
                f"with a padding of {self.padding}."
            )
        rows = (
            core.randint(0, spare_rows + 1, (count, 1, 1)) + core.arange(height).unsqueeze(1) - self.padding
        )
        columns = core.randint(0, spare_columns + 1, (count, 1, 1)) + core.arange(width) - self.padding
        return self._pixels(images, rows, columns)

    def _pixels(self, images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """`images[n, ..., rows[n], columns[n]]`, or `fill` outside the image. No padded copy is made."""
        count, *channels, height, width = images.shape
        inner_rows, inner_columns = rows.clamp(0, height - 1), columns.clamp(0, width - 1)
        places = (core.arange(count).reshape(-1, 1, 1) * height + inner_rows) * width + inner_columns
        pixels = images.reshape(count, -1, height * width).transpose(1, 2).flatten(0, 1)  # (n·h·w, c)
        inside = ((rows == inner_rows) & (columns == inner_columns)).unsqueeze(-1)
        fill = core.tensor(self.fill, images.dtype) if float(self.fill).is_integer() else self.fill
        crops = core.where(inside, core.take_rows(pixels, places), fill)  # (n, h', w', c)
        return crops.permute(0, 3, 1, 2).reshape(count, *channels, *self.size)


def _check_images(transform: object, images: Tensor) -> None:
    if images.ndim < 3:
        raise ValueError(
            f"{type(transform).__name__} takes a batch of images, (rows, channels, height, width) or "
            f"(rows, height, width), not shape {images.shape}."
        )
