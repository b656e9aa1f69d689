"""A message's last element counts the ranks that have failed a check, so that all stop at the same step."""

from schuss.compiler.llvm.builder import I64, Type, Value
from schuss.compiler.loopir.kernel import Expr


def length_of(all_reduce: Expr) -> int:
    (length,) = all_reduce.args[0].payload.buffer.shape
    return int(length)


def report_failure(all_reduce: Expr, message: Value, failures: Value) -> None:
    """Before the sum."""
    zero = message.function.constant(Type.of(all_reduce.dtype), 0)
    _count(all_reduce, message).store(failures.load(I64).equals(0).select(zero, 1))


def heed_failures(all_reduce: Expr, message: Value, failures: Value) -> None:
    """After it. A rank that has failed keeps its own error."""
    function, count = message.function, _count(all_reduce, message).load(Type.of(all_reduce.dtype))
    with function.when(failures.load(I64).equals(0) & (count > 0)):
        for word in (0, 1 + 2 * all_reduce.payload):
            failures.offset(8 * word).store(function.constant(I64, 1))


def _count(all_reduce: Expr, message: Value) -> Value:
    return message.offset((length_of(all_reduce) - 1) * all_reduce.dtype.itemsize)
