"""Where compiled code spends its time, by kernel and by layer."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from schuss.ir import profiling
from schuss.ir.profiling import Origin, Work
from schuss.ir.storage import Storage
from schuss.train.diagnostics.origins import Locator

_PHASES = "forward", "backward", "update"


class KernelTime(NamedTuple):
    """`seconds`, `flops` and `bytes` are sums over its `runs`."""

    layer: str
    kind: str
    phase: str
    fused: tuple[Origin, ...]  # the other layers and phases whose work it does
    loops: str
    runs: int
    seconds: float
    flops: int
    bytes: int


@dataclass(repr=False)
class Profile:
    """Its `kernels` are in the order in which they ran, and are there once the block has ended."""

    kernels: list[KernelTime] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    @property
    def layers(self) -> dict[tuple[str, str], list[KernelTime]]:
        """By path and class, the slowest first. A fused kernel counts for the layer of its main operation."""
        groups = defaultdict(list)
        for kernel in self.kernels:
            groups[kernel.layer, kernel.kind].append(kernel)
        return dict(sorted(groups.items(), key=lambda item: -_seconds(item[1])))

    def table(self, rows: int | None = 20) -> str:
        """The slowest kernels and layers: `rows` of each, or all."""
        if not (total := self.seconds):
            return "No compiled code has run within this profile."

        def figures(kernels: Sequence[KernelTime]) -> list[str]:
            seconds = _seconds(kernels)
            rates = (sum(getattr(k, name) for k in kernels) / (seconds or 1) for name in ("flops", "bytes"))
            return [f"{seconds * 1e3:,.2f}", f"{seconds / total:.1%}", *(f"{x / 1e9:,.1f}" for x in rates)]

        heads = ["ms", "Share", "GFLOP/s", "GB/s"]
        kernels = [[*heads, "Runs", "µs a run", "Layer", "Phase", "Loops", "Fused with"]]
        for k in sorted(self.kernels, key=lambda kernel: -kernel.seconds)[:rows]:
            fused = {each.phase if each.phase == "update" else each.layer: None for each in k.fused}
            fused.pop(k.layer, None)
            runs = [f"{k.runs:,}", f"{k.seconds / k.runs * 1e6:,.1f}"] if k.runs else ["", ""]
            kernels.append([*figures([k]), *runs, _name(k.layer, k.kind), k.phase, k.loops, _some([*fused])])
        layers = [[*heads, *map(str.title, _PHASES), "Layer"]]
        for names, own in list(self.layers.items())[:rows]:
            parts = (_seconds([k for k in own if k.phase == phase]) for phase in _PHASES)
            layers.append([*figures(own), *(f"{x * 1e3:,.2f}" for x in parts), _name(*names) or "none"])
        summary = f"{total * 1e3:,.2f} ms in {len(self.kernels)} kernels"
        return "\n\n".join([summary, _aligned(kernels, 6), _aligned(layers, 7)])

    def __repr__(self) -> str:
        return self.table()


@contextmanager
def profile() -> Iterator[Profile]:
    """Time each kernel that `fit`, `predict` and compiled functions run within the block.

        with schuss.profile() as found:
            schuss.fit(model, x, y, epochs=1)
        print(found)

    The code is traced and compiled again, which is not counted, and gives the same bits.
    """
    if profiling.session is not None:
        raise RuntimeError("A profile is already on.")
    result, session = Profile(), profiling.Session(Locator(), {})
    try:
        _switch_to(session)
        yield result
    finally:
        _switch_to(None)
        for meter in session.meters:
            result.kernels += [_row(work, runs, seconds) for work, runs, seconds in meter() if seconds]


def _switch_to(session: profiling.Session | None) -> None:
    profiling.session = session
    Storage.moves += 1  # at which every program binds its code again


def _row(work: Work, runs: int, seconds: float) -> KernelTime:
    main, *others = work.origins or [Origin("", "", "")]
    return KernelTime(*main, tuple(others), work.loops, runs, seconds, work.flops * runs, work.bytes * runs)


def _seconds(kernels: Sequence[KernelTime]) -> float:
    return sum(kernel.seconds for kernel in kernels)


def _name(layer: str, kind: str) -> str:
    return f"{layer} ({kind})" if kind else layer


def _some(names: Sequence[str]) -> str:
    return ", ".join([*names[:3], "..."] if names[3:] else names)


def _aligned(rows: Sequence[Sequence[str]], numbers: int) -> str:
    """The first columns hold `numbers`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = ">" * numbers + "<" * len(widths)
    return "\n".join("  ".join(map("{:{}{}}".format, row, sides, widths)).rstrip() for row in rows)
