"""Models on disk."""

from schuss.files.atomic import atomic_write
from schuss.files.weights import FileFormatError, load, load_metadata, save

__all__ = ["FileFormatError", "atomic_write", "load", "load_metadata", "save"]
