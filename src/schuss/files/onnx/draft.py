"""An ONNX graph under construction, in plain Python values that are easy to compare."""

from collections.abc import Iterable
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from schuss.ir.graph import Node
from schuss.ir.primitives import INT64, Array, DType
from schuss.ir.sizes import any_symbolic, is_symbolic


class ExportError(ValueError):
    """A model does something that an ONNX file cannot."""


class Step(NamedTuple):
    op: str
    inputs: tuple[str, ...]
    output: str
    attrs: dict[str, Any]
    more_outputs: tuple[str, ...] = ()

    def reads(self) -> set[str]:
        steps = self.attrs["body"].steps if "body" in self.attrs else ()
        return set(self.inputs).union(*(step.reads() for step in steps))


class Declared(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[()] | None = None  # only a scalar's is stated


class Body(NamedTuple):
    """The graph within a loop. It sees every name of the graphs around it."""

    inputs: list[Declared]
    steps: list[Step]
    outputs: list[Declared]


class Draft:
    """Every number that may depend on the batch size goes through `constant`, and never into an attribute."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.constants: dict[str, Array] = {}
        self.formulas: dict[str, str] = {}  # the name of each formula of the batch size
        self.names: dict[Node, str] = {}
        self._numbers = count()

    def __getitem__(self, node: Node) -> str:
        return self.names[node]

    def fresh(self, stem: str) -> str:
        return f"/{stem}_{next(self._numbers)}"

    def add(self, op: str, *inputs: str, **attrs: Any) -> str:
        self.steps.append(Step(op, inputs, self.fresh(op), attrs))
        return self.steps[-1].output

    def constant(self, value: ArrayLike, dtype: DType = INT64, name: str | None = None) -> str:
        if is_symbolic(value):
            return self.cast(self.formulas.setdefault(value.source, f"/size_{len(self.formulas)}"), dtype)
        if isinstance(value, list | tuple) and any_symbolic(value):
            return self.add("Concat", *(self.reshape(self.constant(n, dtype), [1]) for n in value), axis=0)
        name = name or f"/constant_{len(self.constants)}"
        self.constants[name] = np.asarray(value, dtype)
        return name

    def cast(self, x: str, dtype: DType) -> str:
        return self.add("Cast", x, to=dtype)

    def reshape(self, x: str, shape: Iterable[int]) -> str:
        return self.add("Reshape", x, self.constant(list(shape)), allowzero=1)

    def expand(self, x: str, shape: Iterable[int]) -> str:
        return self.add("Expand", x, self.constant(list(shape)))

    def transpose(self, x: str, order: Iterable[int]) -> str:
        perm = list(order)
        return x if perm == sorted(perm) else self.add("Transpose", x, perm=perm)

    def arange(self, length: int) -> str:
        return self.add("Range", self.constant(0), self.constant(length), self.constant(1))

    def agrees_with(self, other: "Draft") -> bool:
        if self.steps != other.steps or self.constants.keys() != other.constants.keys():
            return False
        return all(
            np.array_equal(value, other.constants[name], True) for name, value in self.constants.items()
        )

    def keep_only(self, outputs: Iterable[str]) -> None:
        """Drop the steps and constants that `outputs` do not depend on."""
        self.steps, needed = needed_for(outputs, self.steps)
        self.constants = {name: value for name, value in self.constants.items() if name in needed}


def needed_for(outputs: Iterable[str], steps: list[Step]) -> tuple[list[Step], set[str]]:
    """The steps that `outputs` depend on, and every name that those read."""
    needed, kept = set(outputs), []
    for step in reversed(steps):
        if not needed.isdisjoint((step.output, *step.more_outputs)):
            needed |= step.reads()
            kept.append(step)
    return kept[::-1], needed
