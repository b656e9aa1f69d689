"""Formulas of the batch size as ONNX operators, which work in float64."""

import ast

import numpy as np

from schuss.files.onnx.draft import Draft, Step

_FLOAT64 = np.dtype(np.float64)

_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Div: "Div", ast.Pow: "Pow"}
_FUNCTIONS = {"ceil": "Ceil", "floor": "Floor", "round": "Round"}


def compute_sizes(draft: Draft, first_input: str) -> None:
    """Begin the draft with the steps that work out its `formulas`."""
    later, draft.steps = draft.steps, []
    batch = draft.cast(draft.add("Squeeze", draft.add("Shape", first_input, end=1)), _FLOAT64)
    for source, name in draft.formulas.items():
        value = _computed(draft, ast.parse(source, mode="eval").body, batch)
        draft.steps.append(Step("Identity", (value,), name, {}))
    draft.steps += later


def _computed(draft: Draft, formula: ast.expr, batch: str) -> str:
    def visit(part: ast.expr) -> str:
        match part:
            case ast.Name("s0"):
                return batch
            case ast.BinOp(left, ast.FloorDiv(), right):
                return draft.add("Floor", draft.add("Div", visit(left), visit(right)))
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return draft.add(_OPERATORS[type(operator)], visit(left), visit(right))
            case ast.Call(ast.Name("trunc"), [argument]):
                return draft.cast(draft.cast(visit(argument), np.dtype(np.int64)), _FLOAT64)
            case ast.Call(ast.Name(name), [argument]):
                return draft.add(_FUNCTIONS[name], visit(argument))
        return draft.constant(ast.literal_eval(part), _FLOAT64)

    return visit(formula)
