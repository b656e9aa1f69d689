"""Emits the call to MPI with which a step sums a message over the ranks."""

from schuss.compiler.llvm.builder import I32, I64, POINTER, Type, Value
from schuss.compiler.loopir.kernel import Expr
from schuss.ir.collectives import ALLREDUCE, COMMUNICATOR, DTYPES, FIRST_TYPE, IN_PLACE, OPERATION


def emit_all_reduce(all_reduce: Expr, message: Value, handles: Value, failures: Value) -> None:
    """The message's last element flags a failed check, so that all ranks stop at the same step."""
    function = message.function
    (length,) = all_reduce.args[0].payload.buffer.shape

    def handle(word: int, type: Type = I64) -> Value:
        return handles.offset(8 * word).load(type)

    last = message.offset((length - 1) * all_reduce.dtype.itemsize)
    zero = function.constant(Type.of(all_reduce.dtype), 0)
    passed = failures.load(I64).equals(0)
    last.store(passed.select(zero, 1))

    # The communicator ends the job on any error, so the call's result says nothing.
    kind = handle(FIRST_TYPE + DTYPES.index(all_reduce.dtype))
    data = handle(IN_PLACE, POINTER), message, function.constant(I32, length), kind
    function.call(handle(ALLREDUCE, POINTER), *data, handle(OPERATION), handle(COMMUNICATOR))

    with function.when(passed & (last.load(zero.type) > 0)):
        for word in (0, 1 + 2 * all_reduce.payload):
            failures.offset(8 * word).store(function.constant(I64, 1))
