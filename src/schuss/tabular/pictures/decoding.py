"""Files to squares of bytes in red, green and blue. Stored models depend on every detail of this."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from schuss.ir.primitives import Array
from schuss.tabular.pictures.paths import SUFFIXES, is_file
from schuss.tabular.table import TableError

MOST_PIXELS = 1 << 26  # as decoded, which a JPEG is at up to an eighth of its width
_SURVEYED_FILES = 100


class UnreadableError(Exception):
    """The message follows the file's name."""


class Look(NamedTuple):
    """What a sample of the files has in common."""

    width: int  # the medians
    height: int
    levels: list[float] | None  # black and white in those of more than 8 bits, if there are any


def look_of(files: Sequence[Path]) -> Look:
    """Cameras and scanners put 10, 12 or 14 bits into a file of 16, so the levels are those that occur."""
    sizes, ends, faults = [], [], []
    for file in files[:: len(files) // _SURVEYED_FILES + 1]:
        try:
            with quietly(), _opened(file) as picture:
                if _is_deep(picture):
                    values = _deep_values(_within_limit(picture, file))
                    ends += [float(values.min()), float(values.max())]
                sizes.append(picture.size)
        except UnreadableError as error:
            faults.append(f"{file} {error}")
    if not sizes:
        raise TableError(f"The pictures cannot be read. For example, {faults[0]}.")
    width, height = np.median(sizes, axis=0).astype(int).tolist()
    return Look(width, height, [min(0.0, *ends), _full_scale(max(ends))] if ends else None)


def square(file: Path, side: int, levels: Sequence[float] | None) -> Array:
    """The whole picture, stretched to (side, side, 3)."""
    return np.asarray(
        upright(file, side, levels).resize((side, side), Image.Resampling.BICUBIC, reducing_gap=3)
    )


def upright(file: Path, side: int, levels: Sequence[float] | None) -> Image.Image:
    """As a viewer shows its first frame, though perhaps shrunk to no less than twice the `side`."""
    with _opened(file) as picture:
        picture.draft(None, (2 * side, 2 * side))
        ImageOps.exif_transpose(_within_limit(picture, file), in_place=True)
        if _is_deep(picture):
            values = _deep_values(picture)
            black, white = levels or (0, _full_scale(values.max()) if picture.mode == "F" else 0xFFFF)
            picture = Image.fromarray(
                np.uint8(((values - black) * (255 / (white - black))).clip(0, 255).round())
            )
        if picture.mode in ("RGBA", "LA", "PA") or "transparency" in picture.info:
            return _on_paper(picture.convert("RGBA"))
        return picture.convert("RGB")


@contextmanager
def quietly() -> Iterator[None]:
    """Pillow warns of odd metadata, and of sizes that have a limit here. Enter it outside any threads."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    """By its contents, whatever its name. But some of Pillow's other formats would start a program."""
    if not is_file(file):
        raise UnreadableError("is missing")
    formats = sorted({name for suffix, name in Image.registered_extensions().items() if suffix in SUFFIXES})
    try:
        with Image.open(file, formats=formats) as picture:
            yield picture
    except Image.DecompressionBombError:
        raise _too_large(file) from None
    except Image.UnidentifiedImageError:
        raise UnreadableError("is no picture of a known format") from None
    except (MemoryError, TableError):
        raise
    except Exception as error:  # each decoder fails in ways of its own
        problem = "may not be read" if isinstance(error, PermissionError) else f"is damaged ({error})"
        raise UnreadableError(problem) from None


def _within_limit(picture: Image.Image, file: Path) -> Image.Image:
    if math.prod(picture.size) > MOST_PIXELS:
        raise _too_large(file)
    return picture


def _too_large(file: Path) -> TableError:
    return TableError(
        f"{file} is too large: it has over {MOST_PIXELS // 10**6} million pixels. Shrink or remove it."
    )


def _is_deep(picture: Image.Image) -> bool:
    """Pillow would clip such greys at 255."""
    return bool(picture.mode.startswith(("I", "F")))


def _deep_values(picture: Image.Image) -> Array:
    return np.asarray(np.nan_to_num(np.asarray(picture, np.float32), posinf=0, neginf=0))


def _full_scale(peak: float) -> float:
    """The largest number with as many bits."""
    return float((1 << max(1, math.ceil(peak)).bit_length()) - 1)


def _on_paper(picture: Image.Image) -> Image.Image:
    """White paper, or black for a drawing that would vanish on it."""
    for colour in ("white", "black"):
        paper = Image.new("RGB", picture.size, colour)
        paper.paste(picture, mask=picture)
        if min(low for low, _ in paper.getextrema()) < 255 or not picture.getbbox():
            break
    return paper
