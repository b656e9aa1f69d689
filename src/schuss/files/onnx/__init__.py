"""Export to ONNX: trace the model, translate each primitive, and set the batch size free."""

from schuss.files.onnx.draft import ExportError
from schuss.files.onnx.export import export_onnx

__all__ = ["ExportError", "export_onnx"]
