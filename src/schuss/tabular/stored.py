"""Checks on what a model file holds, so that a damaged one is refused quickly and never predicts."""

import hashlib
import json
import math
from collections.abc import Mapping
from enum import Enum
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from schuss.core import Tensor

_Record = TypeVar("_Record")


def checksum(metadata: Mapping[str, Any], weights: Mapping[str, Tensor]) -> str:
    """Of the weights, and of all else in the metadata."""
    arrays = {name: weights[name].numpy(force=True) for name in sorted(weights)}
    header = {key: value for key, value in metadata.items() if key != "checksum"}
    layout = {name: (array.dtype.str, array.shape) for name, array in arrays.items()}
    digest = hashlib.sha256(json.dumps([header, layout]).encode())
    for array in arrays.values():
        digest.update(array.tobytes())
    return digest.hexdigest()


def record(kind: type[_Record], fields: Mapping[str, Any]) -> _Record:
    """A dataclass from JSON that has the types of its annotations."""
    hints = get_type_hints(kind)
    return kind(**{name: _typed(name, value, hints[name]) for name, value in fields.items()})


def _typed(name: str, value: Any, hint: Any) -> Any:
    if isinstance(hint, UnionType):  # something or None
        return None if value is None else _typed(name, value, get_args(hint)[0])
    if get_origin(hint) is not None:
        require(isinstance(value, list), f"{name} is no list")
        return [_typed(name, each, *get_args(hint)) for each in value]
    if hint is not Any and issubclass(hint, Enum):
        return hint(value)
    allowed = {Any: (str, bool, int, float), float: (int, float)}.get(hint, (hint,))
    finite = not isinstance(value, float) or math.isfinite(value)
    require(type(value) in allowed and finite, f"{name} holds {str(value)[:40]!r}")
    return float(value) if hint is float else value


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
