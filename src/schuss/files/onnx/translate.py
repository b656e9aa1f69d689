"""Each primitive in ONNX operators, for fixed shapes."""

import functools
import math
import string
from collections.abc import Callable, Sequence

import numpy as np

from schuss.files.onnx import formulas, patterns, sorting
from schuss.files.onnx.draft import Draft, ExportError, Step
from schuss.ir import primitives as p
from schuss.ir.graph import Node
from schuss.ir.primitives import BOOL, DType, OpKind, Primitive, Region, Shape, Window
from schuss.ir.sorting import ARGSORT, CUMSUM

Rule = Callable[[Draft, Node], str]

_OPERATORS = {
    p.NEG: "Neg",
    p.ABS: "Abs",
    p.FLOOR: "Floor",
    p.ROUND: "Round",
    p.SQRT: "Sqrt",
    p.EXP: "Exp",
    p.LOG: "Log",
    p.TANH: "Tanh",
    p.SIN: "Sin",
    p.COS: "Cos",
    p.ADD: "Add",
    p.SUB: "Sub",
    p.MUL: "Mul",
    p.DIV: "Div",
    p.POW: "Pow",
    p.MAXIMUM: "Max",
    p.MINIMUM: "Min",
    p.LESS: "Less",
    p.LESS_EQUAL: "LessOrEqual",
    p.EQUAL: "Equal",
    p.WHERE: "Where",
    p.SUM: "ReduceSum",
    p.PROD: "ReduceProd",
    p.MAX: "ReduceMax",
    p.MIN: "ReduceMin",
}
_FORMULAS: dict[Primitive, Callable[..., str]] = {
    p.EXPM1: formulas.expm1,
    p.LOG1P: formulas.log1p,
    p.ERF: formulas.erf,
    p.FMOD: formulas.fmod,
    p.FLOOR_DIV: formulas.floor_divide,
}
_COMPARISONS = (p.LESS, p.LESS_EQUAL, p.EQUAL)
_LOGIC = {p.AND: "And", p.OR: "Or", p.XOR: "Xor"}


def translate(draft: Draft, node: Node) -> str:
    """Add the steps that compute `node` from its operands, and give the name of its value."""
    if node.op in _RULES:
        return _RULES[node.op](draft, node)
    return _reduction(draft, node) if node.op.kind is OpKind.REDUCTION else _elementwise(draft, node)


def _working_type(dtype: DType) -> DType:
    """Runtimes have few kernels for booleans and unsigned integers."""
    return p.INT64 if dtype.kind in "bu" else dtype


def _converted(draft: Draft, x: str, old: DType, new: DType) -> str:
    return x if old == new else draft.cast(x, new)


def _elementwise(draft: Draft, node: Node) -> str:
    # ONNX broadcasts by itself, as long as one operand has the whole shape.
    whole = next((arg for arg in node.args if arg.op is not p.BROADCAST), node.args[0])
    names = [draft[arg.args[0] if arg.op is p.BROADCAST and arg is not whole else arg] for arg in node.args]
    if node.op in _LOGIC and node.dtype == BOOL:
        return draft.add(_LOGIC[node.op], *names)
    condition = [names.pop(0)] if node.op is p.WHERE else []
    dtype = node.args[-1].dtype
    working = _working_type(dtype)
    result = _formula(
        draft, node.op, working, *condition, *(_converted(draft, x, dtype, working) for x in names)
    )
    return result if node.op in _COMPARISONS else _converted(draft, result, working, dtype)


def _formula(draft: Draft, op: Primitive, dtype: DType, *operands: str) -> str:
    if op in _OPERATORS:
        return draft.add(_OPERATORS[op], *operands)
    if op in _FORMULAS:
        return _FORMULAS[op](draft, dtype, *operands)
    raise ExportError(f"The model applies `{op}` to integers, which this version of ONNX cannot do.")


def _check(draft: Draft, node: Node) -> str:
    """ONNX cannot raise, and lets negative indices wrap. So a bad value looks past the end of a table."""
    x, low, high = draft[node.args[0]], draft.constant(node.attrs["low"]), draft.constant(node.attrs["high"])
    inside = draft.add("And", draft.add("LessOrEqual", low, x), draft.add("Less", x, high))
    zeros = draft.add("Gather", draft.constant([0]), draft.cast(draft.add("Not", inside), p.INT64))
    return draft.add("Add", x, zeros)


def _reduction(draft: Draft, node: Node) -> str:
    if pooled := patterns.pooling(draft, node):
        return pooled
    (operand,), axes, working = node.args, node.attrs["axes"], _working_type(node.dtype)
    x = _converted(draft, draft[operand], node.dtype, working)
    is_count = operand.op is p.CAST and operand.args[0].dtype == BOOL
    if working.kind == "i" and node.op in (p.SUM, p.PROD) and not is_count and 0 not in operand.shape:
        result = _exactly(draft, node, x)
    elif node.op is p.SUM:
        result = draft.add(_OPERATORS[node.op], x, draft.constant(axes), keepdims=0)
    else:
        result = draft.add(_OPERATORS[node.op], x, axes=axes, keepdims=0)
    if working.kind == "f" and node.op in (p.MAX, p.MIN):
        sizes = draft.add("ReduceSum", draft.add("Abs", x), draft.constant(axes), keepdims=0)
        result = formulas.with_nans_of(draft, sizes, result)
    return _converted(draft, result, working, node.dtype)


def _exactly(draft: Draft, node: Node, x: str) -> str:
    """A sum or product of integers. onnxruntime's own reductions round them to float64."""
    for axis in reversed(node.attrs["axes"]):
        if node.op is p.SUM:
            x = draft.add(
                "Gather", draft.add("CumSum", x, draft.constant(axis)), draft.constant(-1), axis=axis
            )
        else:
            places = map(draft.constant, range(node.args[0].shape[axis]))
            factors = [draft.add("Gather", x, place, axis=axis) for place in places]
            x = functools.reduce(functools.partial(draft.add, "Mul"), factors)
    return x


def _contraction(draft: Draft, node: Node) -> str:
    working = _working_type(node.dtype)
    if working == node.dtype and (
        product := patterns.convolution(draft, node) or patterns.matrix_product(draft, node)
    ):
        return product
    terms = (
        "".join(string.ascii_letters[label] for label in node.attrs[key]) for key in ("left", "right", "out")
    )
    operands = [_converted(draft, draft[arg], node.dtype, working) for arg in node.args]
    product = draft.add("Einsum", *operands, equation="{},{}->{}".format(*terms))
    return _converted(draft, product, working, node.dtype)


def _slice(draft: Draft, x: str, region: Region, shape: Shape, whole: Shape) -> str:
    if not shape:
        return x
    # A backward slice counts its end from the far side, since the place before the first has no number.
    layout = zip(region.starts, region.steps, shape, whole, strict=True)
    ends = [start + step * length - (size if step < 0 else 0) for start, step, length, size in layout]
    return draft.add("Slice", x, *map(draft.constant, (region.starts, ends, range(len(shape)), region.steps)))


def _unfold(draft: Draft, x: str, windows: Sequence[Window], whole: Shape) -> str:
    for rank, window in enumerate(windows, len(whole) + 1):
        starts = np.arange(window.positions(whole[window.axis])) * window.step
        taps = draft.constant(starts[:, None] + np.arange(window.size) * window.dilation)
        others = [axis for axis in range(rank) if axis != window.axis + 1]
        x = draft.transpose(draft.add("Gather", x, taps, axis=window.axis), [*others, window.axis + 1])
    return x


def _gather(draft: Draft, x: str, indices: Sequence[Node]) -> str:
    if len(indices) == 1:
        return draft.add("Gather", x, draft[indices[0]])
    columns = [draft.reshape(draft[index], (*index.shape, 1)) for index in indices]
    return draft.add("GatherND", x, draft.add("Concat", *columns, axis=-1))


def _written(draft: Draft, node: Node) -> str:
    """PLACE, COL2IM and SCATTER: the transpose of each, run on element numbers, says where to write."""
    size, attrs, working = math.prod(node.shape), node.attrs, _working_type(node.dtype)
    numbers = draft.reshape(draft.arange(size), node.shape)
    if node.op is p.PLACE:
        pairs = zip(node.args, attrs["regions"], strict=True)
        targets = [_slice(draft, numbers, region, part.shape, node.shape) for part, region in pairs]
    elif node.op is p.COL2IM:
        targets = [_unfold(draft, numbers, attrs["windows"], node.shape)]
    else:
        targets = [_gather(draft, numbers, node.args[1:])]
    reduction = "add" if attrs.get("add", node.op is p.COL2IM) else "none"
    result = draft.expand(draft.constant(0, working), [size])
    for part, target in zip(node.args, targets, strict=False):
        values = _converted(draft, draft[part], node.dtype, working)
        flat = [draft.reshape(x, [math.prod(part.shape)]) for x in (target, values)]
        result = draft.add("ScatterElements", result, *flat, reduction=reduction)
    return _converted(draft, draft.reshape(result, node.shape), working, node.dtype)


def _combined(draft: Draft, node: Node) -> str:
    """Opset 17 scatters no extremes, so those are sorted until the one that should stay comes last."""
    (base, x, *indices), size, working = node.args, math.prod(node.shape), _working_type(node.dtype)
    numbers, total = draft.arange(size), size + math.prod(x.shape)
    targets = draft.reshape(_gather(draft, draft.reshape(numbers, node.shape), indices), [total - size])
    own, terms = (
        draft.reshape(_converted(draft, draft[each], node.dtype, working), [math.prod(each.shape)])
        for each in (base, x)
    )
    if node.attrs["combine"] is p.MUL:
        result = draft.add("ScatterElements", own, targets, terms, reduction="mul")
    else:
        terms, targets = (
            draft.add("Concat", own, terms, axis=0),
            draft.add("Concat", numbers, targets, axis=0),
        )
        ordered, order, descending = (
            draft.fresh("TopK"),
            draft.fresh("TopK"),
            node.attrs["combine"] is p.MINIMUM,
        )
        draft.steps.append(
            Step("TopK", (terms, draft.constant([total])), ordered, {"largest": int(descending)}, (order,))
        )
        result = draft.add("ScatterElements", own, draft.add("Gather", targets, order), ordered)
    return _converted(draft, draft.reshape(result, node.shape), working, node.dtype)


def _place(draft: Draft, node: Node) -> str:
    if widths := patterns.margins(node):
        return draft.add("Pad", draft[node.args[0]], draft.constant(np.transpose(widths).ravel()))
    return patterns.concatenation(draft, node) or _written(draft, node)


_RULES: dict[Primitive, Rule] = {
    p.CONSTANT: lambda d, n: d.constant(n.attrs["value"], n.dtype),
    p.ARANGE: lambda d, n: _converted(d, d.arange(n.shape[0]), p.INT64, n.dtype),
    p.CAST: lambda d, n: d.cast(d[n.args[0]], n.dtype),
    p.CHECK: _check,
    ARGSORT: sorting.argsort,
    CUMSUM: sorting.cumsum,
    p.MAXIMUM: lambda d, n: patterns.rectifier(d, n) or _elementwise(d, n),
    p.RESHAPE: lambda d, n: d.reshape(d[n.args[0]], n.shape),
    p.BROADCAST: lambda d, n: d.expand(d[n.args[0]], n.shape),
    p.PERMUTE: lambda d, n: d.transpose(d[n.args[0]], n.attrs["order"]),
    p.SLICE: lambda d, n: _slice(d, d[n.args[0]], n.attrs["region"], n.shape, n.args[0].shape),
    p.UNFOLD: lambda d, n: _unfold(d, d[n.args[0]], n.attrs["windows"], n.args[0].shape),
    p.GATHER: lambda d, n: _gather(d, d[n.args[0]], n.args[1:]),
    p.CONTRACT: _contraction,
    p.PLACE: _place,
    p.COL2IM: _written,
    p.SCATTER: _written,
    p.SCATTER_ONTO: _combined,
}
