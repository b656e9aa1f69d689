"""Writes each launch as one function, which every block enters and then turns to its own kernels."""

from collections.abc import Iterator

from schuss.compiler.cuda.codegen.block import BlockEmitter, digits
from schuss.compiler.cuda.codegen.emitter import LaunchContext
from schuss.compiler.cuda.codegen.tensor_cores import TensorCoreEmitter
from schuss.compiler.cuda.executable import LAP_WORDS
from schuss.compiler.cuda.schedule.launch_groups import Launch
from schuss.compiler.cuda.schedule.mapping import Mapping
from schuss.compiler.cuda.schedule.tensor_cores import TensorCoreMapping
from schuss.compiler.cuda.target import BLOCK, RESIDENT, Gpu
from schuss.compiler.llvm.all_reduce import heed_failures, report_failure
from schuss.compiler.llvm.builder import I32, I64, POINTER, IRFunction, IRModule, Type, Value
from schuss.compiler.loopir.kernel import Buffer, Expr, Kernel, LoopIndex

ATTRIBUTES = (
    f'nounwind "nvvm.maxntid"="{BLOCK}" "nvvm.minctasm"="{RESIDENT}" '
    '"denormal-fp-math-f32"="preserve-sign,preserve-sign"'  # flushed, as on a CPU
)


class _Entry:
    """A launch's function. It takes a record, some buffers, and the steps of the loops around the launch.

    If the launch repeats the whole program, it takes the number of runs in place of any steps.
    """

    def __init__(self, module: IRModule, launch: Launch, buffers: list[Buffer], gpu: Gpu) -> None:
        self._launch, loops = launch, launch.loop.nest if launch.loop else []
        numbers = [I64] * (len(loops) + launch.repeats_program)
        self.function = IRFunction(module, [POINTER] * (1 + len(buffers)) + numbers)
        self.record, *others = self.function.parameters
        self.pointers = dict(zip(buffers, others, strict=False))
        self.steps = dict(zip(loops, others[len(buffers) :], strict=False))
        self.thread, self.block = (_register(self.function, name) for name in ("tid.x", "ctaid.x"))
        _await_earlier_launch(self.function, gpu)

    def runs(self) -> Value:
        """Of its kernels. A recorded graph has a launch for every step of a loop, whatever the count."""
        runs = self.function.constant(I64, 1)
        if self._launch.repeats:
            loop = self._launch.kernels[0].loop
            runs = self._count(loop) if loop else self.function.parameters[-1]
        for loop, step in self.steps.items():
            if loop.count:
                runs = (step < self._count(loop)).select(runs, 0)
        return runs

    def _count(self, loop: LoopIndex) -> Value:
        return self.pointers[loop.count].load(I64) if loop.count else self.function.constant(I64, loop.extent)


def emit_launch(module: IRModule, launch: Launch, has_checks: bool, gpu: Gpu) -> str:
    """The function's name. Its record is that of failures."""
    entry = _Entry(module, launch, launch.buffers, gpu)
    function, failures, runs = entry.function, entry.record if has_checks else None, entry.runs()
    shared = _shared(function, launch)
    context = LaunchContext(function, entry.pointers, failures, shared, entry.thread, entry.steps, {})
    with function.when(runs > 0), function.loop(runs if launch.repeats else 1) as step:
        if launch.repeats and (loop := launch.kernels[0].loop):
            context.steps[loop] = runs - 1 - step.index if loop.reverse else step.index
        _emit_kernels(context, launch, entry.block)
    return _exported(function)


def emit_lap(module: IRModule, launch: Launch, row: int, gpu: Gpu) -> str:
    """A function whose record is `LAPS`, and which adds to a row of it. Its buffers are the loops' counts."""
    entry = _Entry(module, launch, launch.counts, gpu)
    with entry.function.when(entry.thread.equals(0)):
        last, now = entry.record, _register(entry.function, "globaltimer", I64)
        for word, amount in enumerate([now - last.load(I64), now.like(1), entry.runs()], row * LAP_WORDS):
            total = entry.record.offset(word * I64.size)
            total.store(total.load(I64) + amount)
        last.store(now)
    return _exported(entry.function)


def emit_flags(module: IRModule, all_reduce: Expr, gpu: Gpu) -> Iterator[str]:
    """The functions to launch before and after NCCL's sum. Each takes the failures and the message."""
    for emit in (report_failure, heed_failures):
        function = IRFunction(module, [POINTER] * 2)
        _await_earlier_launch(function, gpu)
        emit(all_reduce, function.parameters[1], function.parameters[0])
        yield _exported(function)


def _register(function: IRFunction, name: str, type: Type = I32) -> Value:
    return function.intrinsic(f"nvvm.read.ptx.sreg.{name}", type)


def _exported(function: IRFunction) -> str:
    name = function.module.define(function)
    function.module.exported.add(name)
    return name


def _await_earlier_launch(function: IRFunction, gpu: Gpu) -> None:
    if gpu.dependent_launch:
        function.effect("nvvm.griddepcontrol.wait")
        function.effect("nvvm.griddepcontrol.launch.dependents")


def _emit_kernels(context: LaunchContext, launch: Launch, block: Value) -> None:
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
