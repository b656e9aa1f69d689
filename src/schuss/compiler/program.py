"""A graph as native code, bound to its state and ready to run."""

from collections.abc import Callable
from typing import ClassVar

from schuss.compiler.interrupts import keep_interrupts
from schuss.compiler.series import Series
from schuss.compiler.unit import CompileUnit
from schuss.ir import locks
from schuss.ir.arrays import on_cuda
from schuss.ir.graph import Graph
from schuss.ir.primitives import Array
from schuss.ir.sizes import Binding

# Is told each pass's name, and given a function that prints what the pass made.
Observer = Callable[[str, Callable[[], str]], None]


class Program:
    """`Program(graph)` gives the subclass for `device`: by default the GPU, if any of the state is there.

    While symbolic sizes are bound, it gives one that runs at any values of them.
    """

    # By device, a function that imports its subclass. `schuss.compiler`, which lies above both, fills it in.
    back_ends: ClassVar[dict[str, Callable[[], type["Program"]]]] = {}

    def __new__(cls, graph: Graph, device: str | None = None, *_: object, **options: object) -> "Program":
        Series.ticket(None)  # the Python that was traced may have changed the state
        if Binding.present().symbols is not None:
            return super().__new__(cls.back_ends["buckets"]())
        reads_gpu = any(on_cuda(state.array) for state in graph.states)
        if device == "cpu" and reads_gpu:
            raise ValueError('A step on the CPU reads a tensor on the GPU. Use .cpu(), or device="cuda".')
        return super().__new__(cls.back_ends["cuda" if device == "cuda" or reads_gpu else "cpu"]())

    def __init__(
        self, graph: Graph, device: str | None = None, precision: str = "float32", in_series: bool = False
    ) -> None:
        """One that is `in_series` is faster in a `Series`, and slower alone."""
        self._unit = CompileUnit(graph, precision, in_series)
        self._running = locks.lock()
        keep_interrupts()
        with locks.compiling:
            self._prepare()

    def __call__(self, *arguments: Array, repeat: int = 1) -> list[Array]:
        """Run the graph `repeat` times, at least once, and return the last run's outputs as new arrays.

        `arguments` are the inputs that are not states, in order: aligned, C-contiguous and of the declared
        shapes and types. An updated input shares memory with no other. A run in which a check fails raises
        `IndexError` and updates nothing.
        """
        raise NotImplementedError

    def as_function(self) -> Callable[[Array], Array]:
        """For one argument and one output."""
        return lambda argument: self(argument)[0]

    def explain(self, after: str = "schedule") -> str:
        """The program as text, after a pass such as trace, fuse, llvm or assembly. A wrong name lists all."""
        texts: dict[str, str] = {}

        def observe(name: str, text: Callable[[], str]) -> None:
            texts[name] = text() if name == after else ""

        with locks.compiling:
            self._compile_again(observe)
        if after not in texts:
            raise ValueError(f"There is no pass {after!r}. The passes are {', '.join(texts)}.")
        return texts[after]

    def _prepare(self) -> None:
        """Find or compile the code. The caller holds `locks.compiling`."""
        raise NotImplementedError

    def _compile_again(self, observe: Observer) -> None:
        raise NotImplementedError


def too_few_repeats(repeat: int) -> ValueError:
    return ValueError(f"A program runs at least once, not {repeat} times.")


def failure(record: Array, messages: list[str]) -> IndexError:
    """Reads and clears a record: a flag for all the checks, then a flag and the refused value for each."""
    words = record.tolist()
    record[:] = 0
    number = words[1::2].index(1)
    return IndexError(messages[number].format(words[2 + 2 * number]))
