"""What a training loop of one's own needs besides a model and an optimiser."""

from schuss.utils import data

__all__ = ["data"]
