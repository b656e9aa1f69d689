"""torchvision's everyday transforms, for one picture in a data set or for a batch in `fit(transform=...)`."""

from typing import TYPE_CHECKING

from schuss import namespaces
from schuss.transforms.augmentation import Compose, RandomCrop, RandomHorizontalFlip, RandomVerticalFlip
from schuss.transforms.pictures import (
    CenterCrop,
    Grayscale,
    InterpolationMode,
    Lambda,
    Normalize,
    Resize,
    ToPILImage,
    ToTensor,
)

__all__ = [
    "CenterCrop",
    "Compose",
    "Grayscale",
    "InterpolationMode",
    "Lambda",
    "Normalize",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomVerticalFlip",
    "Resize",
    "ToPILImage",
    "ToTensor",
]

if not TYPE_CHECKING:
    __getattr__ = namespaces.fallback(__name__)
