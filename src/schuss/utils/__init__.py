"""What a training loop of one's own needs besides a model and an optimiser."""

from typing import TYPE_CHECKING

from schuss import namespaces
from schuss.utils import data

__all__ = ["data"]

if not TYPE_CHECKING:
    __getattr__ = namespaces.fallback(__name__)
