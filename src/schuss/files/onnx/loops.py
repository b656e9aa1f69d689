"""A graph's nodes in order, with each of its loops as ONNX's `Loop`."""

from schuss.files.onnx.draft import Body, Declared, Draft, Step, needed_for
from schuss.files.onnx.translate import translate
from schuss.ir.graph import Node
from schuss.ir.loops import STACK
from schuss.ir.nesting import Loop
from schuss.ir.primitives import BOOL, INT64

_BEFORE_THE_FIRST = -(1 << 62)


def translate_all(draft: Draft, items: list[Node | Loop]) -> None:
    for item in items:
        if isinstance(item, Loop):
            _translate_loop(draft, item)
        elif item not in draft.names:
            draft.names[item] = translate(draft, item)


def _translate_loop(draft: Draft, loop: Loop) -> None:
    stacks = [node for node in loop.results if node.op is STACK]
    body = _body(draft, loop, [*loop.carries.values(), *(node.args[1] for node in stacks)])
    names = {node: draft.fresh("Loop") for node in (*loop.carries, *stacks)}
    first, *others = names.values()
    inputs = draft[loop.count], "", *(draft[carry.args[1]] for carry in loop.carries)
    draft.steps.append(Step("Loop", inputs, first, {"body": body}, tuple(others)))
    for node in loop.results:
        draft.names[node] = _rows(draft, loop, node, names[node]) if node in stacks else names[node.args[1]]


def _body(draft: Draft, loop: Loop, results: list[Node]) -> Body:
    around, draft.steps = draft.steps, []
    turn, going = draft.fresh("turn"), draft.fresh("going")
    draft.names |= {carry: draft.fresh("carry") for carry in loop.carries}
    inputs = [Declared(turn, INT64, ()), Declared(going, BOOL, ())]
    inputs += [Declared(draft[carry], carry.dtype) for carry in loop.carries]
    draft.names[loop.step] = turn
    if loop.step.attrs["reverse"]:
        last = draft.add("Sub", draft[loop.count], draft.constant(1))
        draft.names[loop.step] = draft.add("Sub", last, turn)
    translate_all(draft, loop.body)
    outputs = [Declared(draft.add("Identity", going), BOOL, ())]
    outputs += [Declared(draft.add("Identity", draft[node]), node.dtype) for node in results]
    steps, draft.steps = draft.steps, around
    return Body(inputs, needed_for((each.name for each in outputs), steps)[0], outputs)


def _rows(draft: Draft, loop: Loop, stack: Node, rows: str) -> str:
    """`Loop` gives a row for each turn that ran, in that order, and no shape at all after none."""
    count, row = draft.reshape(draft[loop.count], [1]), draft.constant(stack.shape[1:])
    rows = draft.add("Reshape", rows, draft.add("Concat", count, row, axis=0), allowzero=1)
    if loop.step.attrs["reverse"]:
        rows = draft.add("Slice", rows, *(draft.constant([n]) for n in (-1, _BEFORE_THE_FIRST, 0, -1)))
    if loop.is_whole:
        return rows
    spare = draft.add("Concat", draft.add("Sub", draft.constant(stack.shape[:1]), count), row, axis=0)
    return draft.add("Concat", rows, draft.add("Expand", draft.constant(0, stack.dtype), spare), axis=0)
