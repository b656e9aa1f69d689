"""Sorts as ONNX's `TopK`, which is stable but has no place for NaN."""

import numpy as np

from schuss.files.onnx.draft import Draft, Step
from schuss.ir.graph import Node
from schuss.ir.primitives import INT64

_FLOAT64 = np.dtype(np.float64)


def argsort(draft: Draft, node: Node) -> str:
    (operand,), count = node.args, node.shape[-1]

    def first(keys: str, count: int) -> str:
        order, options = draft.fresh("TopK"), {"axis": -1, "largest": int(node.attrs["descending"])}
        draft.steps.append(
            Step("TopK", (keys, draft.constant([count])), draft.fresh("TopK"), options, (order,))
        )
        return order

    if operand.dtype.kind != "f":
        return first(draft.cast(draft[operand], INT64), count)
    x, infinity = draft.cast(draft[operand], _FLOAT64), draft.constant(np.inf, _FLOAT64)
    is_nan = draft.add("Not", draft.add("Equal", x, x))
    if operand.dtype != _FLOAT64:  # the wider type has room between infinity and the numbers
        finite = draft.add("Min", x, draft.constant(np.finfo(_FLOAT64).max, _FLOAT64))
        return first(draft.add("Where", is_nan, infinity, finite), count)
    order = first(draft.add("Where", is_nan, infinity, x), operand.shape[-1])
    flags = draft.add("GatherElements", draft.cast(is_nan, INT64), order, axis=-1)
    return draft.add("GatherElements", order, first(flags, count), axis=-1)


def cumsum(draft: Draft, node: Node) -> str:
    wide = draft.cast(draft[node.args[0]], _FLOAT64 if node.dtype.kind == "f" else INT64)
    return draft.cast(draft.add("CumSum", wide, draft.constant(-1)), node.dtype)
