"""Emits the call to MPI with which a step sums a message over the ranks."""

from schuss.compiler.llvm.all_reduce import heed_failures, length_of, report_failure
from schuss.compiler.llvm.builder import I32, I64, POINTER, Type, Value
from schuss.compiler.loopir.kernel import Expr
from schuss.ir.collectives import ALLREDUCE, COMMUNICATOR, DTYPES, FIRST_TYPE, IN_PLACE, OPERATION


def emit_all_reduce(all_reduce: Expr, message: Value, handles: Value, failures: Value) -> None:
    function = message.function

    def handle(word: int, type: Type = I64) -> Value:
        return handles.offset(8 * word).load(type)

    report_failure(all_reduce, message, failures)
    # The communicator ends the job on any error, so the call's result says nothing.
    kind = handle(FIRST_TYPE + DTYPES.index(all_reduce.dtype))
    data = handle(IN_PLACE, POINTER), message, function.constant(I32, length_of(all_reduce)), kind
    function.call(handle(ALLREDUCE, POINTER), *data, handle(OPERATION), handle(COMMUNICATOR))
    heed_failures(all_reduce, message, failures)
