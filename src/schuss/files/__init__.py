"""Models on disk."""

from schuss.files.atomic import atomic_write
from schuss.files.onnx import ExportError, export_onnx
from schuss.files.weights import FileFormatError, load, load_metadata, save

__all__ = ["ExportError", "FileFormatError", "atomic_write", "export_onnx", "load", "load_metadata", "save"]
