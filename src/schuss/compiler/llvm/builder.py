"""A small writer of LLVM IR text, whose values take Python's arithmetic operators.

Text is written directly because llvmlite's own builder would take longer than LLVM takes to compile it.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

import numpy as np

from schuss.ir.primitives import DType


class Type(NamedTuple):
    """`kind` is NumPy's: `f`, `i`, `u` or `b`; or `B`, bfloat16; or `p`, a pointer. One lane is a scalar."""

    kind: str
    bits: int
    lanes: int = 1

    @staticmethod
    @cache
    def of(dtype: DType, lanes: int = 1) -> "Type":
        return Type(dtype.kind, 1 if dtype.kind == "b" else 8 * dtype.itemsize, lanes)

    @cache  # noqa: B019, as types are few
    def with_lanes(self, lanes: int) -> "Type":
        return Type(self.kind, self.bits, lanes)

    @property
    @cache  # noqa: B019
    def size(self) -> int:
        """Of one lane, in whole bytes."""
        return max(1, self.bits // 8)

    @property
    @cache  # noqa: B019
    def suffix(self) -> str:
        """How the names of intrinsics spell this type."""
        element = f"{'f' if self.kind == 'f' else 'i'}{self.bits}"
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    @cache  # noqa: B019
    def __str__(self) -> str:
        if self.kind == "f":
            element = {16: "half", 32: "float", 64: "double"}[self.bits]
        else:
            element = {"p": "ptr", "B": "bfloat"}.get(self.kind, f"i{self.bits}")
        return element if self.lanes == 1 else f"<{self.lanes} x {element}>"


BOOL, I8, I32, I64, POINTER = Type("b", 1), Type("i", 8), Type("i", 32), Type("i", 64), Type("p", 64)


@dataclass(eq=False, slots=True)
class Value:
    """A Python number beside a value becomes a constant of the value's type."""

    function: "IRFunction"
    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type!s} {self.name}"

    def like(self, other: "Value | float") -> "Value":
        return other if isinstance(other, Value) else self.function.constant(self.type, other)

    def binary(self, instruction: str, other: "Value | float") -> "Value":
        type = self.type
        second = other.name if isinstance(other, Value) else _constant(type, other)
        return self.function.emit(type, f"{instruction} {type!s} {self.name}, {second}")

    def _arithmetic(self, instruction: str, other: "Value | float") -> "Value":
        return self.binary("f" + instruction if self.type.kind == "f" else instruction, other)

    def _compare(self, relation: str, other: "Value | float") -> "Value":
        if self.type.kind == "f":
            test = f"fcmp o{relation}"
        else:
            test = f"icmp {'' if relation == 'eq' else 's' if self.type.kind == 'i' else 'u'}{relation}"
        return self.function.emit(Type("b", 1, self.type.lanes), f"{test} {self}, {self.like(other).name}")

    def __add__(self, other: "Value | float") -> "Value":
        return self if other == 0 and self.type.kind != "f" else self._arithmetic("add", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self._arithmetic("sub", other)

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __mul__(self, other: "Value | float") -> "Value":
        return self if other == 1 and self.type.kind != "f" else self._arithmetic("mul", other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self.binary("fdiv", other)

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def __floordiv__(self, other: "Value | int") -> "Value":
        """Of integers that are not negative, as is `%`."""
        return self.binary("udiv", other)

    def __mod__(self, other: "Value | int") -> "Value":
        return self.binary("urem", other)

    def __neg__(self) -> "Value":
        return self.function.emit(self.type, f"fneg {self}") if self.type.kind == "f" else 0 - self

    def __abs__(self) -> "Value":
        if self.type.kind == "f":
            return self.intrinsic("fabs")
        return (self < 0).select(-self, self)

    def __and__(self, other: "Value | int") -> "Value":
        return self.binary("and", other)

    def __or__(self, other: "Value | int") -> "Value":
        return self.binary("or", other)

    def __xor__(self, other: "Value | int") -> "Value":
        return self.binary("xor", other)

    def __invert__(self) -> "Value":
        return self ^ -1

    def __lshift__(self, other: "Value | int") -> "Value":
        return self.binary("shl", other)

    def __rshift__(self, other: "Value | int") -> "Value":
        return self.binary("ashr" if self.type.kind == "i" else "lshr", other)

    def __lt__(self, other: "Value | float") -> "Value":
        return self._compare("lt", other)

    def __le__(self, other: "Value | float") -> "Value":
        return self._compare("le", other)

    def __gt__(self, other: "Value | float") -> "Value":
        return self._compare("gt", other)

    def __ge__(self, other: "Value | float") -> "Value":
        return self._compare("ge", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def equals(self, other: "Value | float") -> "Value":
        return self._compare("eq", other)

    def is_nan(self) -> "Value":
        return self.function.emit(Type("b", 1, self.type.lanes), f"fcmp uno {self}, {self.name}")

    def select(self, then: "Value | float", otherwise: "Value | float") -> "Value":
        """One of the two must be a value."""
        model = then if isinstance(then, Value) else otherwise
        assert isinstance(model, Value)
        return self.function.emit(model.type, f"select {self}, {model.like(then)}, {model.like(otherwise)}")

    def intrinsic(self, name: str, *others: "Value | float") -> "Value":
        """Call an intrinsic whose operands and result all have this value's type."""
        return self.function.intrinsic(f"{name}.{self.type.suffix}", self.type, self, *map(self.like, others))

    def fma(self, factor: "Value | float", addend: "Value | float") -> "Value":
        """`self * factor + addend`, rounded once where the processor can."""
        return self.intrinsic("fmuladd", factor, addend)

    def any(self) -> "Value":
        """Whether this condition holds in any lane."""
        if self.type.lanes == 1:
            return self
        mask = Type("u", self.type.lanes)
        return self.function.emit(mask, f"bitcast {self} to {mask}") > 0

    def convert(self, instruction: str, to: Type) -> "Value":
        """Apply a cast instruction, such as `bitcast` or `fptosi`, lane by lane."""
        to = to.with_lanes(self.type.lanes)
        return self.function.emit(to, f"{instruction} {self} to {to}")

    def shuffle(self, picks: Sequence[int], other: "Value | None" = None) -> "Value":
        """The lanes `picks` of this vector followed by `other`; at least two."""
        mask = self.function.vector(I32, picks)
        second = other or f"{self.type} zeroinitializer"
        return self.function.emit(self.type.with_lanes(len(picks)), f"shufflevector {self}, {second}, {mask}")

    def lane(self, lane: int) -> "Value":
        if self.type.lanes == 1:
            return self
        return self.function.emit(self.type.with_lanes(1), f"extractelement {self}, i32 {lane}")

    def with_lane(self, lane: int, scalar: "Value") -> "Value":
        return self.function.emit(self.type, f"insertelement {self}, {scalar}, i32 {lane}")

    def splat(self, lanes: int) -> "Value":
        if self.type.lanes == lanes:
            return self
        if not self.name.startswith("%"):
            return Value(self.function, self.type.with_lanes(lanes), f"splat ({self})")
        type, emit = self.type.with_lanes(lanes), self.function.emit
        first = emit(type, f"insertelement {type!s} poison, {self!s}, i32 0")
        return emit(type, f"shufflevector {first!s}, {type!s} poison, <{lanes} x i32> zeroinitializer")

    def offset(self, size: "Value | int") -> "Value":
        """This pointer, `size` bytes further on."""
        if size == 0:
            return self
        distance = size if isinstance(size, Value) else f"i64 {size}"
        return self.function.emit(POINTER, f"getelementptr i8, ptr {self.name}, {distance}")

    def load(self, type: Type, aligned: bool = False) -> "Value":
        """The address is a multiple of an element's size, or if `aligned` of the whole vector's."""
        size = type.size * (type.lanes if aligned else 1)
        return self.function.emit(type, f"load {type!s}, ptr {self.name}, align {size}")

    def store(self, value: "Value") -> None:
        self.function.write(f"store {value!s}, ptr {self.name}, align {value.type.size}")


@dataclass
class IRLoop:
    """Inside the loop, `carried` holds the current values; assign the next ones, which outlast the loop."""

    index: Value
    carried: list[Value]
    done: Value | None = None  # assign a condition to end the loop by it, and not by its count


class Effort(Enum):
    """How hard LLVM works on a function. The results are the same."""

    INLINE = auto()  # it is optimised together with its caller
    FULL = auto()
    LOW = auto()  # its loops are not strength-reduced, which saves a third of the time and costs a few cycles
    NONE = auto()  # -O0, in a quarter of the time


_ATTRIBUTES = {Effort.INLINE: "alwaysinline", Effort.NONE: "noinline optnone"}


@dataclass
class IRModule:
    declarations: dict[str, str] = field(default_factory=dict)
    definitions: dict[str, str] = field(default_factory=dict)  # a function's text after its name, to its name
    exported: set[str] = field(default_factory=set)
    fused_multiply_add: bool = True  # whether the processor has one

    def define(self, function: "IRFunction", name: str | None = None, attributes: str = "") -> str:
        """Finish `function` and return its name. Unnamed ones are private, and equal ones share a name."""
        function.write("ret void")
        parameters = ", ".join(
            f"{value.type} {'noalias ' * (value.type == POINTER and function.noalias)}{value.name}"
            for value in function.parameters
        )
        body = "\n".join(["entry:", *function.stack_slots, *function.lines])
        text = f"({parameters}) #0 {attributes or _ATTRIBUTES.get(function.effort, '')} {{\n{body}\n}}"
        function.parameters = []  # or a cycle would keep all its lines until the collector runs
        if name:
            self.exported.add(name)
        return self.definitions.setdefault(text, name or f"f{len(self.definitions)}")

    def text(self, attributes: str = "nounwind", convention: str = "ccc") -> str:
        """`attributes` go on every function, and the calling `convention` on those that are exported."""
        functions = [
            f"define {convention if name in self.exported else 'internal'} void @{name}{text}"
            for text, name in self.definitions.items()
        ]
        return "\n".join([*self.declarations.values(), *functions, f"attributes #0 = {{ {attributes} }}"])


class IRFunction:
    """A function under construction. It returns nothing."""

    def __init__(
        self,
        module: IRModule,
        parameters: Sequence[Type],
        noalias: bool = False,
        effort: Effort = Effort.FULL,
    ) -> None:
        self.module, self.noalias, self.effort = module, noalias, effort
        self.parameters = [Value(self, type, f"%a{number}") for number, type in enumerate(parameters)]
        self.lines: list[str] = []
        self.stack_slots: list[str] = []
        self.block = "entry"
        self._names = 0

    def fresh(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def write(self, line: str) -> None:
        self.lines.append(line)

    def emit(self, type: Type, instruction: str) -> Value:
        self._names += 1
        name = f"%v{self._names}"
        self.lines.append(f"{name} = {instruction}")
        return Value(self, type, name)

    def constant(self, type: Type, number: float) -> Value:
        return Value(self, type, _constant(type, number))

    def vector(self, element: Type, numbers: Sequence[float]) -> Value:
        name = str(element)
        text = ", ".join(f"{name} {_literal(element, number)}" for number in numbers)
        return Value(self, element.with_lanes(len(numbers)), f"<{text}>")

    def table(self, name: str, element: Type, numbers: Sequence[float]) -> Value:
        """The address of constants that all the module's functions share."""
        self.module.declarations[name] = (
            f"@{name} = internal constant {self.vector(element, numbers)}, align 8"
        )
        return Value(self, POINTER, f"@{name}")

    def stack(self, size: int) -> Value:
        slot = Value(self, POINTER, self.fresh("%s"))
        self.stack_slots.append(f"{slot.name} = alloca [{size} x i8], align 64")
        return slot

    def call(self, callee: str | Value, *arguments: Value) -> None:
        """By name or by address. Any result is ignored."""
        name = f"@{callee}" if isinstance(callee, str) else callee.name
        self.write(f"call void {name}({_listed(arguments)})")

    def intrinsic(self, name: str, result: Type, *arguments: Value) -> Value:
        return self.emit(result, self._intrinsic_call(name, str(result), arguments))

    def effect(self, name: str, *arguments: Value) -> None:
        """Call an intrinsic that returns nothing."""
        self.write(self._intrinsic_call(name, "void", arguments))

    def _intrinsic_call(self, name: str, result: str, arguments: Sequence[Value]) -> str:
        if name not in self.module.declarations:
            types = ", ".join(str(argument.type) for argument in arguments)
            self.module.declarations[name] = f"declare {result} @llvm.{name}({types})"
        return f"call {result} @llvm.{name}({_listed(arguments)})"

    def start(self, block: str) -> None:
        self.write(f"{block}:")
        self.block = block

    def jump(self, block: str) -> None:
        self.write(f"br label %{block}")

    def branch(self, condition: Value, then: str, otherwise: str) -> None:
        self.write(f"br {condition}, label %{then}, label %{otherwise}")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        then, after = self.fresh("then"), self.fresh("after")
        self.branch(condition, then, after)
        self.start(then)
        yield
        self.jump(after)
        self.start(after)

    @contextmanager
    def rarely(self, condition: Value, values: Sequence[Value]) -> Iterator[list[Value]]:
        """Like `replacing`, out of the way."""
        with self.replacing(condition, values, ', !prof !{!"branch_weights", i32 0, i32 1}') as results:
            yield results

    @contextmanager
    def replacing(self, condition: Value, values: Sequence[Value], hint: str = "") -> Iterator[list[Value]]:
        """Like `when`. Assign to the list's items within, and read them afterwards."""
        before, then, after = self.block, self.fresh("then"), self.fresh("after")
        self.write(f"br {condition}, label %{then}, label %{after}{hint}")
        self.start(then)
        results = list(values)
        yield results
        last = self.block
        self.jump(after)
        self.start(after)
        results[:] = [
            self.emit(old.type, f"phi {old.type} [{old.name}, %{before}], [{new.name}, %{last}]")
            for old, new in zip(values, results, strict=True)
        ]

    @contextmanager
    def loop(self, count: Value | int, carried: Sequence[Value] = ()) -> Iterator[IRLoop]:
        """Run the body `count` times, which is at least once; -1 is for ever."""
        zero = self.constant(I64, 0)
        if count == 1:
            yield IRLoop(zero, list(carried))
            return
        before, body, after = self.block, self.fresh("loop"), self.fresh("after")
        self.jump(body)
        self.start(body)
        top = len(self.lines)
        firsts = [zero, *carried]
        phis = [Value(self, first.type, self.fresh("%v")) for first in firsts]
        loop = IRLoop(phis[0], phis[1:])
        yield loop
        following = loop.index + 1
        if self.effort is Effort.LOW:  # no instruction, but LLVM then sees no induction variable
            following = self.emit(I64, f"freeze {following}")
        self.lines[top:top] = [
            f"{phi.name} = phi {phi.type} [{first.name}, %{before}], [{later.name}, %{self.block}]"
            for phi, first, later in zip(phis, firsts, [following, *loop.carried], strict=True)
        ]
        self.branch(loop.done or following.equals(count), after, body)
        self.start(after)


def _listed(values: Sequence[Value]) -> str:
    return ", ".join([f"{value.type!s} {value.name}" for value in values])


_FLOATS: dict[int, type[np.floating]] = {16: np.float16, 32: np.float32, 64: np.float64}


def _constant(type: Type, number: float) -> str:
    literal = _literal(type, number)
    return literal if type.lanes == 1 else f"splat ({type.with_lanes(1)!s} {literal})"


def _literal(type: Type, number: float) -> str:
    if type.kind != "f":
        return str(int(number))
    # LLVM spells every float as the bits of a double, and insists that the narrower type holds it exactly.
    exact = float(_FLOATS[type.bits](number))
    return "0x" + struct.pack(">d", exact).hex()
