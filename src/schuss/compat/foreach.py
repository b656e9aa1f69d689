"""`_foreach_add_` and its kin, which optimisers and moving averages call on lists of tensors."""

from collections.abc import Callable, Sequence
from typing import Any

from schuss.core import Tensor

_METHODS = "abs add addcdiv addcmul clamp_max clamp_min div lerp mul neg pow reciprocal sign sqrt sub"


def _over_lists(method: str) -> Callable[..., list[Tensor]]:
    def apply(tensors: Sequence[Tensor], *operands: Any, **options: Any) -> list[Tensor]:
        """Each operand is a list with an item for each tensor, or one value for all."""
        columns = [each if isinstance(each, list | tuple) else [each] * len(tensors) for each in operands]
        results = []
        for tensor, *row in zip(tensors, *columns, strict=True):
            factor = {"value": row.pop()} if method.startswith("addc") and len(row) == 3 else {}
            results.append(getattr(tensor, method)(*row, **factor, **options))
        return results

    return apply


FUNCTIONS = {
    f"_foreach_{method}": _over_lists(method)
    for method in ("copy_", "norm", "zero_", *(name + end for name in _METHODS.split() for end in ("", "_")))
}
