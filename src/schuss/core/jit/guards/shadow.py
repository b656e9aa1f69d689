"""Follows running bytecode, and reports each variable, attribute and item that it reads or writes.

Python shows a tracer which instruction comes next, but not the stack. So each frame gets a shadow of the top
of its stack. For `helper(x * cfg.scale)` it goes:

    LOAD_GLOBAL helper   [NULL, helper]                  reads.variable(globals, "helper")
    LOAD_FAST x          [NULL, helper, x]
    LOAD_GLOBAL cfg      [NULL, helper, x, cfg]          reads.variable(globals, "cfg")
    LOAD_ATTR scale      [NULL, helper, x, 2.0]          reads.attribute(cfg, "scale")
    BINARY_OP *          [NULL, helper, UNKNOWN]         reads.use(x), reads.use(2.0)
    CALL 1               [UNKNOWN]                       reads.call(helper, [UNKNOWN])

An instruction that is not known here counts as reading all of every value in the shadow, and empties it. So
a new version of Python costs precision, never safety.
"""

import dis
import functools
import importlib.util
import operator
import sys
from collections.abc import Callable, Mapping
from types import CodeType, FrameType
from typing import Any

from schuss.core.jit.guards.classes import is_own
from schuss.core.jit.guards.ledger import UNKNOWN
from schuss.core.jit.guards.natives import pytorch_random_state
from schuss.core.jit.guards.reads import SUPER, Reads

Handler = Callable[["Shadow", FrameType, Any], None]

_NULL = object()  # fills the slot beside a function that is about to be called
_MOST_INSTRUCTIONS = 2_000_000
_INSTRUCTIONS_ONCE_OPAQUE = 50_000  # enough to find what else a step does, but not to follow pandas far


class Observer:
    """Within `with Observer(...)`, follows this thread's code. A debugger is set aside meanwhile."""

    def __init__(self, reads: Reads, roots: Mapping[str, Any]) -> None:
        self.reads, self._ledger, self._roots = reads, reads.ledger, roots
        self.active, self._instructions = False, 0
        self._passed_over: set[int] = set()  # the ids of schuss's own globals

    def __enter__(self) -> None:
        self._outer, self.active, self._drawn = sys.gettrace(), True, pytorch_random_state()
        try:
            for name, root in self._roots.items():
                self._ledger.meet(root, name)
                self.reads.use(root)
        except Exception as error:
            self.fail(error)
        self.active &= self._ledger.expects_any()  # or nothing but schuss's own code can run
        if self.active:
            sys._getframe().f_trace_opcodes = True  # or Python 3.12 reports no frame's instructions
            sys.settrace(self._on_call)

    def __exit__(self, *_: object) -> None:
        if self.active and sys.gettrace() != self._on_call:
            self._ledger.give_up("starts a debugger")
        if sys.gettrace() in (self._on_call, None):
            sys.settrace(self._outer)
        if self._ledger.ran and not self._instructions:
            self._ledger.give_up("runs under a Python that does not report its instructions")
        if self._ledger.opaque and pytorch_random_state() != self._drawn:
            self._ledger.give_up("draws from PyTorch's random numbers", varies=True)
        self.active = False

    def _on_call(self, frame: FrameType, event: str, _: Any) -> "Shadow | None":
        if id(frame.f_globals) in self._passed_over:
            return None
        try:
            if is_own(frame.f_globals.get("__name__")):
                self._passed_over.add(id(frame.f_globals))
            elif self.reads.enter(frame, called_by_observed=_is_observed(frame.f_back)):
                frame.f_trace = shadow = Shadow(self, frame.f_code)
                frame.f_trace_lines, frame.f_trace_opcodes = False, True
                return shadow
        except Exception as error:
            self.fail(error)
        return None

    def count(self, instructions: int) -> None:
        self._instructions += instructions
        if self._ledger.opaque and self._instructions > _INSTRUCTIONS_ONCE_OPAQUE:
            self._stop("runs too much Python to follow", varies=False)
        elif self._instructions > _MOST_INSTRUCTIONS:
            self._stop("runs too much Python to follow")

    def fail(self, error: Exception) -> None:
        """An object that cannot be inspected must not break the user's code. It only goes unguarded."""
        self._stop(f"does something that cannot be followed ({error!r})")

    def _stop(self, cause: str, varies: bool = True) -> None:
        self._ledger.give_up(cause, varies)
        self.active = False
        sys.settrace(None)


def _is_observed(frame: FrameType | None) -> bool:
    return frame is not None and type(frame.f_trace) is Shadow and not frame.f_trace.imports


class Shadow:
    """The trace function of one frame. Each method stands for instructions that are about to run."""

    def __init__(self, observer: Observer, code: CodeType) -> None:
        self._observer, self._reads, self._handlers = observer, observer.reads, _decoded(code)
        self._stack: list[Any] = []
        self.imports = False  # what an import runs is not followed: its result has a guard

    def __call__(self, frame: FrameType, event: str, detail: Any) -> "Shadow":
        step = self._handlers.get(frame.f_lasti) if event == "opcode" else (Shadow.leave, detail)
        self.imports = False
        if step is not None and self._observer.active:
            self._observer.count(event == "opcode")
            try:
                step[0](self, frame, step[1])
            except Exception as error:
                self._observer.fail(error)
        return self

    def _pop(self, count: int) -> list[Any]:
        """The top values, deepest first."""
        kept = max(len(self._stack) - count, 0)
        values, self._stack[kept:] = self._stack[kept:], ()
        return [UNKNOWN] * (count - len(values)) + values

    def push(self, frame: FrameType, value: Any) -> None:
        self._stack.append(value)

    def discard(self, frame: FrameType, count: int) -> None:
        """For values that are only moved, or compared by identity."""
        self._pop(count)

    def consume(self, frame: FrameType, count: int) -> None:
        for value in self._pop(count):
            self._reads.use(value)

    def flush(self, frame: FrameType, _: None) -> None:
        for value in self._pop(len(self._stack)):
            self._reads.use(value, wholly=True)

    def loop(self, frame: FrameType, _: None) -> None:
        """Where a loop's iterator leaves the stack depends on the version of Python."""
        self.consume(frame, len(self._stack))

    def leave(self, frame: FrameType, detail: Any) -> None:
        """A return, a yield or an exception."""
        self.flush(frame, None)
        if type(detail) is tuple and len(detail) == 3 and isinstance(detail[1], AttributeError):
            self._reads.missing(detail[1].name or "")

    def text(self, frame: FrameType, operation: tuple[Callable[..., Any], int]) -> None:
        function, count = operation
        self._stack.append(self._reads.text(function, self._pop(count), wholly=False))

    def copy(self, frame: FrameType, depth: int) -> None:
        self._stack.append(self._stack[-depth] if depth <= len(self._stack) else UNKNOWN)

    def swap(self, frame: FrameType, depth: int) -> None:
        values = self._pop(depth)
        values[0], values[-1] = values[-1], values[0]
        self._stack += values

    def load_local(self, frame: FrameType, name: str) -> None:
        self._stack.append(frame.f_locals.get(name, UNKNOWN))

    def load_cell(self, frame: FrameType, name: str) -> None:
        self._reads.ledger.cell(name)
        self.load_local(frame, name)

    def store_cell(self, frame: FrameType, name: str) -> None:
        self._reads.ledger.cell(name, writes=True)

    def load_global(self, frame: FrameType, name: str) -> None:
        self._stack.append(self._reads.variable(frame, name))

    def store_global(self, frame: FrameType, name: str) -> None:
        self._reads.variable(frame, name, writes=True)

    def load_attribute(self, frame: FrameType, name: str) -> None:
        self._stack.append(self._reads.attribute(self._pop(1)[0], name))

    def load_method(self, frame: FrameType, name: str) -> None:
        self._stack += self._reads.method(self._pop(1)[0], name), _NULL

    def store_attribute(self, frame: FrameType, name: str) -> None:
        self._reads.attribute(self._pop(1)[0], name, writes=True)

    def load_item(self, frame: FrameType, _: None) -> None:
        self._stack.append(self._reads.item(*self._pop(2)))

    def store_item(self, frame: FrameType, _: None) -> None:
        container, key = self._pop(2)
        self._reads.item(container, key, writes=True)

    def call(self, frame: FrameType, count: int) -> None:
        function, *arguments = (value for value in self._pop(count + 2) if value is not _NULL)
        self._stack.append(self._reads.call(function, arguments))

    def call_unpacking(self, frame: FrameType, count: int) -> None:
        function, *packed = (value for value in self._pop(count) if value is not _NULL)
        for arguments in packed:
            self._reads.use(arguments)
        self._stack.append(self._reads.call(function, [UNKNOWN, UNKNOWN]))

    def load_module(self, frame: FrameType, name: str) -> None:
        level, members = self._pop(2)
        name = importlib.util.resolve_name("." * level + name, frame.f_globals.get("__package__"))
        modules = [self._reads.module(each) for each in (name.partition(".")[0], name)]
        self._stack.append(modules[len(members or ()) > 0])
        self.imports = True

    def sequence(self, frame: FrameType, steps: list[tuple[Handler, Any]]) -> None:
        for handler, argument in steps:
            handler(self, frame, argument)


_IGNORED = (
    "NOP",
    "RESUME",
    "NOT_TAKEN",
    "PRECALL",
    "KW_NAMES",
    "JUMP_FORWARD",
    "JUMP_BACKWARD",
    "DELETE_FAST",
)
_OPERATORS = (
    "BINARY_",
    "UNARY_",
    "BUILD_",
    "COMPARE_OP",
    "CONTAINS_OP",
    "TO_BOOL",
    "FORMAT_",
    "CONVERT_VALUE",
)
_MAKERS = ("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE", "LIST_TO_TUPLE", "CALL_INTRINSIC_1")
_CONSUMERS = ("POP_JUMP", "RETURN_VALUE", "STORE_NAME", "LIST_APPEND", "LIST_EXTEND", "SET_ADD", "DICT_")
_ON_TEXT = {"+": operator.add, "%": operator.mod}
_ITERATION = ("GET_ITER", "UNPACK_SEQUENCE", "YIELD_VALUE")


@functools.lru_cache(maxsize=4096)
def _decoded(code: CodeType) -> dict[int, tuple[Handler, Any]]:
    """What to do at each offset. An instruction with a long argument is reported at its first prefix."""
    handlers, start = {}, None
    for instruction in dis.get_instructions(code):
        start = instruction.offset if start is None else start
        if instruction.opname != "EXTENDED_ARG":
            if steps := _steps(instruction, code):
                handlers[start] = steps[0] if len(steps) == 1 else (Shadow.sequence, steps)
            start = None
    return handlers


def _steps(instruction: dis.Instruction, code: CodeType) -> list[tuple[Handler, Any]]:
    name, operand = instruction.opname, instruction.argval
    growth = dis.stack_effect(instruction.opcode, instruction.arg)
    result, null, flush = (Shadow.push, UNKNOWN), (Shadow.push, _NULL), (Shadow.flush, None)
    steps: list[tuple[Handler, Any]]
    match name:
        case _ if name in _IGNORED:
            return []
        case "PUSH_NULL":
            return [null]
        case "LOAD_CONST" | "LOAD_SMALL_INT":
            return [(Shadow.push, operand)]
        case "LOAD_COMMON_CONSTANT":  # only since Python 3.15 does `dis` give the constant for its number
            return [result if operand is instruction.arg else (Shadow.push, operand)]
        case "LOAD_CLOSURE" | "LOAD_FAST_AND_CLEAR":
            return [result]
        case _ if name.startswith("LOAD_FAST"):  # some load two. For a variable in a cell, it is the cell
            cells = (*code.co_cellvars, *code.co_freevars)
            return [result if each in cells else (Shadow.load_local, each) for each in _names(operand)]
        case "STORE_FAST_LOAD_FAST":
            return [] if operand[0] == operand[1] else [(Shadow.discard, 1), (Shadow.load_local, operand[1])]
        case "STORE_FAST" | "STORE_FAST_STORE_FAST" | "POP_TOP":
            return [(Shadow.discard, -growth)]
        case _ if name.startswith("POP_JUMP") and name.endswith("NONE"):
            return [(Shadow.discard, 1)]
        case "IS_OP":
            return [(Shadow.discard, 2), result]
        case "COPY" | "SWAP":
            return [(Shadow.copy if name == "COPY" else Shadow.swap, operand)]
        case "LOAD_DEREF":
            return [(Shadow.load_cell, operand)]
        case "LOAD_GLOBAL":
            return [*[null] * (growth - 1), (Shadow.load_global, operand)]
        case "LOAD_ATTR" | "LOAD_METHOD":
            return [(Shadow.load_method if growth else Shadow.load_attribute, operand)]
        case "LOAD_SUPER_ATTR":
            return [
                (Shadow.discard, 3),
                (Shadow.push, SUPER),
                (Shadow.load_attribute, operand),
                *[null] * (growth + 2),
            ]
        case _ if name == "BINARY_SUBSCR" or (name, instruction.argrepr) == ("BINARY_OP", "[]"):
            return [(Shadow.load_item, None)]
        case "BINARY_OP" if instruction.argrepr in _ON_TEXT:
            return [(Shadow.text, (_ON_TEXT[instruction.argrepr], 2))]
        case "FORMAT_SIMPLE" | "FORMAT_VALUE" if not instruction.arg:
            return [(Shadow.text, (format, 1))]
        case "BUILD_STRING":
            return [(Shadow.text, (lambda *parts: "".join(parts), operand))]
        case "FOR_ITER":
            return [(Shadow.loop, None)]
        case "STORE_DEREF":
            return [(Shadow.store_cell, operand), (Shadow.consume, 1)]
        case "STORE_GLOBAL":
            return [(Shadow.store_global, operand), (Shadow.consume, 1)]
        case "STORE_ATTR":
            return [(Shadow.store_attribute, operand), (Shadow.consume, 1)]
        case "STORE_SUBSCR":
            return [(Shadow.store_item, None), (Shadow.consume, 1)]
        case "CALL":
            return [(Shadow.call, operand)]
        case "CALL_KW":
            return [(Shadow.discard, 1), (Shadow.call, operand)]
        case "CALL_FUNCTION_EX":
            return [(Shadow.call_unpacking, 1 - growth)]
        case "IMPORT_NAME":
            return [(Shadow.load_module, operand)]
        case "IMPORT_FROM":
            return [(Shadow.copy, 1), (Shadow.load_attribute, operand)]
        case _ if name.startswith(_OPERATORS + _MAKERS):
            return [(Shadow.consume, 1 - growth), result]
        case _ if name.startswith(_CONSUMERS):
            return [(Shadow.consume, 1)]
        case _ if name in _ITERATION:
            return [(Shadow.consume, 1), *[result] * (growth + 1)]
    steps = []
    if instruction.opcode in dis.hasname:  # it may be a global's, or an attribute's
        steps += [flush, (Shadow.load_global, operand), result, (Shadow.load_attribute, operand)]
    elif instruction.opcode in dis.hasfree or instruction.opcode in dis.haslocal:
        steps += [(Shadow.load_cell, each) for each in _names(operand)]
    return [*steps, flush]


def _names(operand: str | tuple[str, ...]) -> tuple[str, ...]:
    return (operand,) if isinstance(operand, str) else operand
