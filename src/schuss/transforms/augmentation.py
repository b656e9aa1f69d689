"""Random changes to one picture, or to a batch of them in tensor code, with a draw for each."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from PIL import Image, ImageOps

from schuss import core
from schuss.core import Tensor
from schuss.nn import options


class Compose:
    """One transform after another."""

    def __init__(self, transforms: Iterable[Callable[[Any], Any]]) -> None:
        self.transforms = list(transforms)

    def __call__(self, images: Any) -> Any:
        single = not isinstance(images, Tensor)
        for transform in self.transforms:
            if single and isinstance(transform, _Augmentation) and isinstance(images, Tensor):
                images = transform(images[None])[0]
            else:
                images = transform(images)
        return images


class _Augmentation:
    def __call__(self, images: Any) -> Any:
        if isinstance(images, Image.Image):
            return self._picture(images)
        if images.ndim < 3:
            raise ValueError(
                f"{type(self).__name__} takes a picture or a batch of images, "
                f"(rows, channels, height, width) or (rows, height, width), not shape {images.shape}."
            )
        is_one_in_colour = images.ndim == 3 and images.shape[0] == 3
        return self._batch(images[None])[0] if is_one_in_colour else self._batch(images)

    def _picture(self, picture: Image.Image) -> Image.Image:
        raise NotImplementedError

    def _batch(self, images: Tensor) -> Tensor:
        raise NotImplementedError


def _uniform() -> float:
    return core.random.current().next_float()


@dataclass
class _RandomFlip(_Augmentation):
    p: float = 0.5

    _axis: ClassVar[int]
    _turn: ClassVar[Image.Transpose]

    def __post_init__(self) -> None:
        options.share(self, "p", self.p)

    def _picture(self, picture: Image.Image) -> Image.Image:
        return picture.transpose(self._turn) if _uniform() < self.p else picture

    def _batch(self, images: Tensor) -> Tensor:
        flipped = core.random.keep_mask((len(images),) + (1,) * (images.ndim - 1), self.p)
        return core.where(flipped, images.flip(self._axis), images)


class RandomHorizontalFlip(_RandomFlip):
    """Mirrors each image from left to right, with probability `p`."""

    _axis, _turn = -1, Image.Transpose.FLIP_LEFT_RIGHT


class RandomVerticalFlip(_RandomFlip):
    """Turns each image upside down, with probability `p`."""

    _axis, _turn = -2, Image.Transpose.FLIP_TOP_BOTTOM


class RandomCrop(_Augmentation):
    """Surrounds each image with `padding` pixels of `fill`, and cuts out `size` pixels at a random place."""

    def __init__(self, size: options.Sizes, padding: int = 0, *, fill: float = 0) -> None:
        self.size = options.sizes(self, "size", size, axes=2)
        self.padding, self.fill = options.count(self, "padding", padding, least=0), fill

    def _spare(self, shape: tuple[int, ...]) -> list[int]:
        """The rows and the columns that a crop leaves out."""
        spare = [
            length + 2 * self.padding - wanted for length, wanted in zip(shape[-2:], self.size, strict=True)
        ]
        if min(spare) < 0:
            raise ValueError(
                f"RandomCrop: {self.size} does not fit in images of shape {shape} "
                f"with a padding of {self.padding}."
            )
        return spare

    def _picture(self, picture: Image.Image) -> Image.Image:
        top, left = (int(_uniform() * (spare + 1)) for spare in self._spare(picture.size[::-1]))
        padded = ImageOps.expand(picture, self.padding, (int(self.fill),) * len(picture.getbands()))
        return padded.crop((left, top, left + self.size[1], top + self.size[0]))

    def _batch(self, images: Tensor) -> Tensor:
        count, (height, width), (spare_rows, spare_columns) = (
            len(images),
            self.size,
            self._spare(images.shape),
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
