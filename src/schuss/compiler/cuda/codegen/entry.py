"""Writes each launch as one function, which every block enters and then turns to its own kernels."""

from collections.abc import Iterator
from contextlib import ExitStack

from schuss.compiler.cuda.codegen.block import BlockEmitter, digits
from schuss.compiler.cuda.codegen.emitter import LaunchContext
from schuss.compiler.cuda.codegen.tensor_cores import TensorCoreEmitter
from schuss.compiler.cuda.schedule.launch_groups import Launch
from schuss.compiler.cuda.schedule.mapping import Mapping
from schuss.compiler.cuda.schedule.tensor_cores import TensorCoreMapping
from schuss.compiler.cuda.target import BLOCK, RESIDENT, Gpu
from schuss.compiler.llvm.all_reduce import heed_failures, report_failure
from schuss.compiler.llvm.builder import I32, I64, POINTER, IRFunction, IRModule, Value
from schuss.compiler.loopir.kernel import Expr, Kernel
from schuss.compiler.loopir.loops import loops_of

ATTRIBUTES = (
    f'nounwind "nvvm.maxntid"="{BLOCK}" "nvvm.minctasm"="{RESIDENT}" '
    '"denormal-fp-math-f32"="preserve-sign,preserve-sign"'  # flushed, as on a CPU
)


def emit_launch(module: IRModule, launch: Launch, has_checks: bool, gpu: Gpu) -> tuple[str, int]:
    """The function's name, and its number of blocks. It takes the record of failures, the buffers, and the
    steps of the loops around it.
    """
    loops = loops_of(launch.kernels[0])
    function = IRFunction(module, [POINTER] * (1 + len(launch.buffers)) + [I64] * len(loops))
    failures, *pointers = function.parameters[: 1 + len(launch.buffers)]
    steps = dict(zip(loops, function.parameters[1 + len(launch.buffers) :], strict=True))
    thread, block = (function.intrinsic(f"nvvm.read.ptx.sreg.{name}.x", I32) for name in ("tid", "ctaid"))
    buffers = dict(zip(launch.buffers, pointers, strict=True))
    shared = _shared(function, launch)
    context = LaunchContext(function, buffers, failures if has_checks else None, shared, thread, steps, {})
    _await_earlier_launch(function, gpu)
    with ExitStack() as conditions:  # a recorded graph has a launch for every step, whatever the count
        for loop in loops:
            if loop.count:
                conditions.enter_context(function.when(steps[loop] < buffers[loop.count].load(I64)))
        blocks = _emit_kernels(context, launch, block)
    return _exported(function), blocks


def emit_flags(module: IRModule, all_reduce: Expr, gpu: Gpu) -> Iterator[str]:
    """The functions to launch before and after NCCL's sum. Each takes the failures and the message."""
    for emit in (report_failure, heed_failures):
        function = IRFunction(module, [POINTER] * 2)
        _await_earlier_launch(function, gpu)
        emit(all_reduce, function.parameters[1], function.parameters[0])
        yield _exported(function)


def emit_lap(module: IRModule, counts: int, gpu: Gpu) -> str:
    """A function that adds to a row the nanoseconds since the last lap, and one run.

    It takes the last reading and the row, and then the `counts` and steps of the loops that may end early.
    """
    function = IRFunction(module, [POINTER] * (2 + counts) + [I64] * counts)
    last, row, *loops = function.parameters
    _await_earlier_launch(function, gpu)
    with function.when(function.intrinsic("nvvm.read.ptx.sreg.tid.x", I32).equals(0)):
        now, runs = function.intrinsic("nvvm.read.ptx.sreg.globaltimer", I64), function.constant(I64, 1)
        for count, step in zip(loops[:counts], loops[counts:], strict=True):
            runs = (step < count.load(I64)).select(runs, 0)
        for pointer, amount in ((row, now - last.load(I64)), (row.offset(I64.size), runs)):
            pointer.store(pointer.load(I64) + amount)
        last.store(now)
    return _exported(function)


def _exported(function: IRFunction) -> str:
    name = function.module.define(function)
    function.module.exported.add(name)
    return name


def _await_earlier_launch(function: IRFunction, gpu: Gpu) -> None:
    if gpu.dependent_launch:
        function.effect("nvvm.griddepcontrol.wait")
        function.effect("nvvm.griddepcontrol.launch.dependents")


def _emit_kernels(context: LaunchContext, launch: Launch, block: Value) -> int:
    function = context.function
    if launch.vertical:
        with function.when(block < launch.strips):
            _emit_vertical(context, launch, block)
    first = launch.strips
    # Blocks start in order, so the slowest go first.
    for kernel, plan in sorted(launch.horizontal, key=lambda entry: -sum(entry[1].cost)):
        with function.when((block >= first) & (block < first + plan.mapping.blocks)):
            _emit_block(context, kernel, plan.mapping, block - first)
        first += plan.mapping.blocks
    return first


def _emit_vertical(context: LaunchContext, launch: Launch, number: Value) -> None:
    for strip, plan in launch.vertical:
        context.known = dict(zip(strip.digits, digits(number, list(strip.digits.values())), strict=True))
        with context.function.loop(plan.mapping.blocks) as loop:
            _emit_block(context, strip.kernel, plan.mapping, loop.index)
            context.barrier()


def _emit_block(context: LaunchContext, kernel: Kernel, mapping: Mapping, number: Value) -> None:
    emitter = TensorCoreEmitter if isinstance(mapping, TensorCoreMapping) else BlockEmitter
    emitter(context, kernel, mapping, number).emit()


def _shared(function: IRFunction, launch: Launch) -> Value:
    size = max(1, *(plan.mapping.shared_bytes for _, plan in (*launch.horizontal, *launch.vertical)))
    name = f"@shared{size}"
    function.module.declarations[name] = (
        f"{name} = internal addrspace(3) global [{size} x i8] undef, align 16"
    )
    return Value(function, POINTER, f"addrspacecast (ptr addrspace(3) {name} to ptr)")
