"""A table of a model's layers."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from schuss import core
from schuss.core import Tensor
from schuss.core.jit import pytree
from schuss.ir.primitives import Shape
from schuss.nn.calling import as_module, by_position, in_mode, keywords_of, taking
from schuss.nn.inputs import example_inputs
from schuss.nn.module import Module, Parameter


class Row(NamedTuple):
    """One call of a module. `parameters` leaves out those of its children, and those of earlier rows."""

    path: str
    layer: str
    output_shapes: tuple[Shape, ...]
    parameters: int


@dataclass(frozen=True, repr=False)
class Summary:
    rows: list[Row]
    parameters: int
    trainable: int

    def __repr__(self) -> str:
        cells = [("Path", "Layer", "Output", "Parameters")]
        for path, layer, shapes, parameters in self.rows:
            cells.append((path, layer, ", ".join(map(str, shapes)), f"{parameters:,}"))
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map("{:{}{}}".format, line, "<<<>", widths)) for line in cells]
        rule = "-" * len(lines[0])
        total = f"{self.parameters:,} parameters, {self.trainable:,} trainable"
        return "\n".join([lines[0], rule, *lines[1:], rule, total])


def _size(parameters: Iterable[Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def summary(model: Module, example: Any) -> Summary:
    """Run `model` on an example batch in evaluation mode, and list its layers in the order they finish.

    Print the result to see the table. For several arguments, `example` is a tuple or a dictionary.
    """
    model = as_module(model)
    paths = {id(module): path for path, module in model.named_modules()}
    rows: list[Row] = []
    counted: set[Parameter] = set()

    def record(module: Module, args: tuple[Any, ...], output: Any) -> None:
        # Children have had their rows, so what is left is what this module used itself.
        own = set(module.parameters()) - counted
        counted.update(own)
        if own or next(module.children(), None) is None:
            shapes = tuple(leaf.shape for leaf in pytree.flatten(output)[0] if isinstance(leaf, Tensor))
            rows.append(Row(paths[id(module)], module._title(), shapes, _size(own)))

    with in_mode(model, training=False), core.no_grad():
        called = taking(model, keywords_of(example))
        inputs = example_inputs(called, by_position(example))
        handles = [module.register_forward_hook(record) for module in model.modules()]
        try:
            called(*inputs)
        finally:
            for handle in handles:
                handle.remove()
    return Summary(rows, _size(model.parameters()), _size(p for p in model.parameters() if p.requires_grad))
