"""Making tensors of a data set's items."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from schuss import core
from schuss.core import Tensor


def default_collate(items: Sequence[Any]) -> Any:
    """Stacks tensors, arrays and numbers. Tuples give a list of such stacks, and mappings a dictionary."""
    first = items[0]
    if isinstance(first, Tensor):
        return core.stack(items)
    if isinstance(first, int | float | np.number | np.bool_):
        return core.as_tensor(np.array(items))
    if isinstance(first, str | bytes):
        return items
    if hasattr(first, "__array__"):  # NumPy's arrays, or the tensors that torchvision's data sets give
        return core.as_tensor(np.stack(items))
    if isinstance(first, Mapping):
        return {key: default_collate([item[key] for item in items]) for key in first}
    if isinstance(first, Sequence):
        if len(lengths := set(map(len, items))) > 1:
            raise ValueError(
                f"A batch's items have the lengths {sorted(lengths)}. Pad them in a `collate_fn`."
            )
        return _rebuilt(first, list(map(default_collate, zip(*items, strict=True))))
    raise TypeError(
        f"A batch cannot be made of {type(first).__name__} items. Give tensors, or pass a `collate_fn`."
    )


def default_convert(item: Any) -> Any:
    """One item, with tensors in place of NumPy's arrays and numbers."""
    if isinstance(item, np.ndarray | np.generic) and item.dtype.kind in "biuf":
        return core.as_tensor(item)
    if isinstance(item, Mapping):
        return {key: default_convert(value) for key, value in item.items()}
    return _rebuilt(item, list(map(default_convert, item))) if isinstance(item, list | tuple) else item


def _rebuilt(like: Any, members: list[Any]) -> Any:
    """A named tuple stays one."""
    return type(like)(*members) if hasattr(like, "_fields") else members
