"""Reading, writing and checking values, as every back end does it."""

from schuss.compiler.llvm.builder import I8, I64, Type, Value
from schuss.compiler.llvm.elementwise import cast


def read(pointer: Value, type: Type, aligned: bool = False) -> Value:
    """In memory a truth value is a byte."""
    if type.kind == "b":
        return cast(pointer.load(I8.with_lanes(type.lanes), aligned), type)
    return pointer.load(type, aligned)


def write(pointer: Value, value: Value) -> None:
    pointer.store(cast(value, I8) if value.type.kind == "b" else value)


def checked(value: Value, width: int, failures: Value, low: int, high: int, number: int) -> Value:
    """A refused value becomes `low`, so that whatever runs before the program stops stays in bounds.

    Only the first `width` lanes count.
    """
    wide, lanes = cast(value, I64), value.type.lanes
    if width < lanes:
        wide = wide.shuffle([min(lane, width - 1) for lane in range(lanes)])
    refused = (wide < low) | (wide >= high)
    with value.function.rarely(refused.any(), ()):
        found = wide.lane(0)
        for lane in range(1, min(width, lanes)):
            found = refused.lane(lane).select(wide.lane(lane), found)
        for word, content in ((0, found.like(1)), (1 + 2 * number, found.like(1)), (2 + 2 * number, found)):
            failures.offset(8 * word).store(content)
    return refused.select(low, value)
