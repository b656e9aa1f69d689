"""Conversions of a PIL picture, or of a tensor of shape (..., channels, height, width)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from schuss import core
from schuss.core import Tensor
from schuss.nn import functional as F
from schuss.nn import options

InterpolationMode = Image.Resampling


class ToTensor:
    """A picture or an array, whose channels come last, as (channels, height, width). Bytes become 0 to 1."""

    def __call__(self, picture: Any) -> Tensor:
        if not isinstance(picture, Image.Image | np.ndarray):
            raise TypeError(f"ToTensor takes a PIL picture or a NumPy array, not a {type(picture).__name__}.")
        pixels = np.atleast_3d(picture).transpose(2, 0, 1)
        if pixels.dtype == np.uint8:
            return core.from_numpy(np.divide(pixels, 255, dtype=np.float32, order="C"))
        is_bilevel = isinstance(picture, Image.Image) and picture.mode == "1"
        return core.tensor(pixels, core.float32 if is_bilevel else None)


class ToPILImage:
    """Undoes `ToTensor`."""

    def __call__(self, image: Any) -> Image.Image:
        pixels = np.atleast_3d(
            image.movedim(0, -1) if isinstance(image, Tensor) and image.ndim == 3 else image
        )
        pixels = (pixels * 255).astype(np.uint8) if pixels.dtype.kind == "f" else pixels
        return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


class Normalize:
    """`(x - mean) / std`, with a pair for each channel."""

    def __init__(
        self, mean: Sequence[float] | float, std: Sequence[float] | float, inplace: bool = False
    ) -> None:
        self.mean, self.std, self.inplace = mean, std, inplace
        self._mean, self._std = (core.tensor(each, core.float64).reshape(-1, 1, 1) for each in (mean, std))
        options.require(bool(self._std.all()), self, "std", "other than 0", std)

    def __call__(self, images: Tensor) -> Tensor:
        if not isinstance(images, Tensor) or not images.is_floating_point():
            raise TypeError("Normalize takes a tensor of floats. Put ToTensor before it.")
        result = (images - self._mean.to(images)) / self._std.to(images)
        if result.shape != images.shape:
            raise ValueError(
                f"Normalize: {self.mean} and {self.std} do not fit images of shape {images.shape}."
            )
        return images.copy_(result) if self.inplace else result


class Resize:
    """To `size`, which is (height, width), or else the length of the shorter side."""

    def __init__(
        self,
        size: options.Sizes,
        interpolation: int = InterpolationMode.BILINEAR,
        *,
        antialias: bool | None = True,
    ) -> None:
        self.size, self.interpolation, self.antialias = size, InterpolationMode(interpolation), antialias

    def __call__(self, images: Any) -> Any:
        shape = _height_and_width(images)
        if np.size(self.size) == 1:
            height, width = (int(np.sum(self.size) * length / min(shape)) for length in shape)
        else:
            height, width = options.sizes(self, "size", self.size, axes=2)
        if isinstance(images, Image.Image):
            return images.resize((width, height), self.interpolation)
        mode = self.interpolation.name.lower()
        planes = (
            images.reshape(-1, 1, *shape)
            if images.is_floating_point()
            else images.reshape(-1, 1, *shape).float()
        )
        resized = F.interpolate(
            planes, (height, width), mode=mode, antialias=bool(self.antialias) and mode != "nearest"
        )
        if images.dtype == core.uint8:
            resized = resized.clamp(0, 255)
        resized = resized if images.is_floating_point() else resized.round()
        return resized.to(images.dtype).reshape(*images.shape[:-2], height, width)


class CenterCrop:
    """The middle `size` pixels. A smaller image is padded with zeros."""

    def __init__(self, size: options.Sizes) -> None:
        self.size = options.sizes(self, "size", size, axes=2)

    def __call__(self, images: Any) -> Any:
        (height, width), (rows, columns) = self.size, _height_and_width(images)
        top, left = (
            round(spare / 2) if spare > 0 else -(-spare // 2) for spare in (rows - height, columns - width)
        )
        if isinstance(images, Image.Image):
            return images.crop((left, top, left + width, top + height))
        return F.pad(images, (-left, left + width - columns, -top, top + height - rows))


@dataclass
class Grayscale:
    """Luminance, in one channel or in three equal ones."""

    num_output_channels: int = 1

    def __post_init__(self) -> None:
        options.require(
            self.num_output_channels in (1, 3),
            self,
            "num_output_channels",
            "1 or 3",
            self.num_output_channels,
        )

    def __call__(self, images: Any) -> Any:
        if isinstance(images, Image.Image):
            return images.convert("L").convert("L" if self.num_output_channels == 1 else "RGB")
        if images.shape[-3] != 1:
            red, green, blue = images.split(1, -3)
            images = (0.2989 * red + 0.587 * green + 0.114 * blue).to(images.dtype)
        return images.repeat_interleave(self.num_output_channels, -3)


@dataclass
class Lambda:
    lambd: Callable[[Any], Any]

    def __call__(self, images: Any) -> Any:
        return self.lambd(images)


def _height_and_width(images: Any) -> tuple[int, ...]:
    return images.size[::-1] if isinstance(images, Image.Image) else tuple(images.shape[-2:])
