"""Pairs of bfloat16 in 32-bit words, and the two instructions that make and multiply them."""

from schuss.compiler.cpu.codegen.shuffles import resized
from schuss.compiler.cpu.schedule.bf16_packing import PAIRS
from schuss.compiler.llvm.builder import Type, Value

_BFLOAT = Type("B", 16)
_LEAST_LANES = 4  # that the instructions take


def pair(low: Value, high: Value) -> Value:
    lanes = max(low.type.lanes, _LEAST_LANES)
    picks = [lane + second for lane in range(lanes) for second in (0, lanes)]
    interleaved = resized(low, lanes).shuffle(picks, resized(high, lanes))
    return resized(_recast(_rounded(interleaved), Type.of(PAIRS, lanes)), low.type.lanes)


def add_dot(total: Value, x: Value, y: Value, x86: bool) -> Value:
    lanes = max(total.type.lanes, _LEAST_LANES)
    operands = (resized(value, lanes) for value in (total, x, y))
    return resized(_dot_instruction(*operands, x86=x86), total.type.lanes)


def _rounded(x: Value) -> Value:
    """To the nearest bfloat16, ties to even."""
    return x.convert("fptrunc", _BFLOAT)


def _dot_instruction(total: Value, x: Value, y: Value, *, x86: bool) -> Value:
    lanes = total.type.lanes
    name = f"x86.avx512bf16.dpbf16ps.{32 * lanes}" if x86 else "aarch64.neon.bfdot.v4f32.v8bf16"
    factors = (_recast(words, _BFLOAT.with_lanes(2 * lanes)) for words in (x, y))
    return total.function.intrinsic(name, total.type, total, *factors)


def _recast(value: Value, to: Type) -> Value:
    return value.function.emit(to, f"bitcast {value} to {to}")
