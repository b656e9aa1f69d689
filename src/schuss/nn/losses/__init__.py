"""Losses. Each function has a module of the same options, and `reduction="none"` gives every term."""

from schuss.nn.losses.base import builtin, per_row
from schuss.nn.losses.classification import is_classification, label_weights

__all__ = ["builtin", "is_classification", "label_weights", "per_row"]
