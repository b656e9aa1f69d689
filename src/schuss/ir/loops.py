"""The primitives of a loop. The graph stays flat: a node is in a loop because it varies with its `STEP`.

    %3 = step(%count, length=9)        for t in range(count):
    %4 = carry(%3, %h0)                    h = h0 if t == 0 else next_h
    %5 = gather(%xs, %3)                   x = xs[t]
    %6 = add(%4, %5)                       next_h = h + x
    %7 = loop(%3, %4, %6)
    %8 = final(%7, %4)                 last_h = next_h
    %9 = stack(%7, %6)                 hs = stack(every next_h)

So whatever does not vary is outside the loop already, and a pass that rewrites nodes needs no case for loops.
"""

from typing import Any

from schuss.ir.primitives import BOOL, INT64, OpKind, Primitive, Spec


def _primitive(name: str, infer: Any) -> Primitive:
    return Primitive(name, OpKind.LOOP, NotImplemented, infer)


def _stacked(end: Any, value: Any) -> Spec:
    return (end.args[0].attrs["length"], *value.shape), value.dtype


# `step(count)`, or `step(count, outer step)` within another loop: it runs over `range(count)`, backward if
# `reverse`. The count is an int64 that is trusted to lie in [0, length].
STEP = _primitive("step", lambda *_, length, reverse: ((), INT64))
# `carry(step, initial)`: a value that each step hands to the next.
CARRY = _primitive("carry", lambda step, initial: (initial.shape, initial.dtype))
# `loop(step, *carries, *next values)` closes the recurrence. It has no value of its own.
LOOP = _primitive("loop", lambda *_: ((), BOOL))
# `final(loop, carry)`: what the last step hands on.
FINAL = _primitive("final", lambda end, carry: (carry.shape, carry.dtype))
# `stack(loop, value)`: row `t` is the value at step `t`. Rows from `count` on hold anything at all.
STACK = _primitive("stack", _stacked)

EXITS = (LOOP, FINAL, STACK)
