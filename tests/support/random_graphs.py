"""Seeded random graphs over every primitive."""

import ctypes
import math
import mmap
import sys

import numpy as np

from schuss.ir import primitives as p
from schuss.ir.graph import Graph
from schuss.ir.primitives import Region, Window
from schuss.ir.storage import Storage

LENGTHS = [1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 24, 33]
LONG = [40, 64, 100, 131, 256, 700, 2500]
MOST_ELEMENTS = 60_000


def guarded(array, at_end=True):
    """A copy that touches a page which it is a crash to read: right after it, or right before."""
    if sys.platform == "win32":
        return array.copy()
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for page in (memory.ctypes.data, memory.ctypes.data + mmap.PAGESIZE + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = mmap.PAGESIZE + (size - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class RandomGraph:
    """Without `fractions`, values are small whole numbers, so any order of summation gives one result."""

    def __init__(
        self, seed, operations, dtypes=("f4", "f4", "f4", "f8", "i8", "i4"), specials=True, fractions=False
    ):
        self.rng, self.fractions = np.random.default_rng(seed), fractions
        self.graph, self.arguments, self.nodes, self.finite = Graph(), [], [], set()
        self.dtype = np.dtype(self.pick(dtypes))
        self.specials = specials and self.dtype.kind == "f" and self.chance(0.3)
        self.input(self.shape())
        self.grow(operations)
        self.graph.outputs = [self.nodes[-1], *(self.pick(self.nodes) for _ in range(self.rng.integers(3)))]
        for old in self.graph.states.values():
            fitting = [node for node in self.nodes if (node.shape, node.dtype) == (old.shape, old.dtype)]
            if fitting and self.chance(0.7):
                new = self.pick(fitting[-3:])
                self.graph.updates[old] = self.made_finite(new) if old in self.finite else new

    def grow(self, count):
        makers = [getattr(self, name) for name in dir(self) if name.startswith("make_")]
        makers += [self.make_binary] * 3 + [self.make_contraction] * 2 + [self.make_reduction]
        while len(self.nodes) < count:
            node = self.pick(makers)(self.recent())
            if node is not None and math.prod(node.shape) <= MOST_ELEMENTS and len(node.shape) <= 6:
                self.nodes.append(node)

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return self.rng.random() < probability

    def recent(self):
        return self.pick(self.nodes[-3:] if self.chance(0.8) else self.nodes)

    def length(self):
        return self.pick(LONG if self.chance(0.15) else LENGTHS) if self.chance(0.995) else 0

    def shape(self):
        while (
            math.prod(shape := tuple(self.length() for _ in range(self.pick([0, 1, 2, 2, 2, 3, 3, 4]))))
            > 20_000
        ):
            pass
        return shape

    def apply(self, op, *args, **attrs):
        return self.graph.apply(op, *args, **attrs)

    def constant(self, value):
        return self.graph.constant(value, self.dtype)

    def input(self, shape, values=None, finite=False):
        draw = self.rng.uniform if self.fractions else self.rng.integers
        array = np.array(draw(-3, 4, shape), self.dtype) if values is None else np.array(values)
        if self.specials and values is None and not finite and array.size and self.chance(0.5):
            array.flat[self.rng.integers(array.size)] = self.pick([np.nan, np.inf, -np.inf])
        if values is not None or self.chance(0.4):
            self.arguments.append(guarded(array, self.chance(0.8)))
            node = self.graph.argument(shape, array.dtype)
        else:
            if shape and self.chance(0.3):  # someone else's memory, which stays where and how it is
                array = self.pick(
                    [guarded(np.repeat(array, 2, -1))[..., ::-2], guarded(array.T).T, guarded(array)]
                )
            node = self.graph.state(Storage(array))
        if finite and self.specials:
            self.finite.add(node)
        if values is None:
            self.nodes.append(node)
        return node

    def contents(self):
        held, given = {n: s.array for s, n in self.graph.states.items()}, iter(self.arguments)
        return [(held[node] if node in held else next(given)).copy() for node in self.graph.inputs]

    def partner(self, x):
        same = [node for node in self.nodes if node.shape == x.shape]
        if same and self.chance(0.5):
            return self.pick(same)
        if self.chance(0.2):
            return self.constant(self.pick([0, 1, 2, -3]))
        return self.input(tuple(n if self.chance(0.7) else 1 for n in x.shape)[self.pick([0, 0, 1]) :])

    def tamed(self, x):
        return self.apply(p.MINIMUM, self.apply(p.MAXIMUM, x, self.constant(-7)), self.constant(9))

    def made_finite(self, x):
        return self.apply(p.WHERE, self.apply(p.EQUAL, x, x), self.tamed(x), self.constant(1))

    def make_binary(self, x):
        op = self.pick([p.ADD, p.ADD, p.SUB, p.MUL, p.MAXIMUM, p.MINIMUM])
        result = self.apply(op, *[x, self.partner(x)][:: self.pick([1, -1])])
        return self.tamed(result) if op is p.MUL else result

    def make_unary(self, x):
        if self.dtype.kind == "i":
            op = self.pick([p.FLOOR_DIV, p.XOR, p.AND])
            return self.apply(op, x, self.partner(x))
        if self.chance(0.5):
            return self.apply(self.pick([p.NEG, p.ABS]), x)
        smooth = self.apply(self.pick([p.TANH, p.ERF, p.SIN]), self.tamed(x))
        return self.apply(p.ROUND, self.apply(p.MUL, smooth, self.constant(4)))

    def make_selection(self, x):
        condition = self.apply(self.pick([p.LESS, p.LESS_EQUAL, p.EQUAL]), x, self.partner(x))
        if x.shape and self.chance(0.3) and 0 not in x.shape:
            condition = self.apply(self.pick([p.MAX, p.MIN]), condition, axes=(0,))
        if self.chance(0.3):
            return self.apply(p.CAST, condition, dtype=self.dtype)
        return self.apply(p.WHERE, condition, x, self.partner(x))

    def make_cast(self, x):
        if self.specials:  # NaN as an integer is anything
            return None
        other = self.apply(p.CAST, self.tamed(x), dtype=np.dtype(self.pick(["f4", "f8", "i8", "i4"])))
        return self.apply(p.CAST, self.apply(p.ADD, other, other), dtype=self.dtype)

    def make_positions(self, x):
        if x.shape:
            return self.tamed(
                self.apply(p.ADD, x, self.apply(p.ARANGE, length=x.shape[-1], dtype=self.dtype))
            )
        return None

    def make_permutation(self, x):
        return self.apply(p.PERMUTE, x, order=tuple(self.rng.permutation(len(x.shape)).tolist()))

    def make_reshape(self, x):
        size, shape = math.prod(x.shape), []
        while size > 1 and len(shape) < 3:
            shape.append(self.pick([n for n in range(1, min(size, 300) + 1) if size % n == 0]))
            size //= shape[-1]
        return self.apply(p.RESHAPE, x, shape=(*shape, size))

    def make_broadcast(self, x):
        return self.apply(
            p.BROADCAST, x, shape=(self.pick([1, 2, 5]), *(3 if n == 1 else n for n in x.shape))
        )

    def region(self, shape):
        ranges = []
        for n in shape:
            first, last = sorted(self.rng.integers(n + 1, size=2).tolist())
            whole = self.chance(0.5) or first == last
            ranges.append(range(n) if whole else range(first, last)[:: self.pick([1, 1, 2, -1, -3])])
        return Region(tuple(r.start for r in ranges), tuple(r.step for r in ranges)), tuple(map(len, ranges))

    def make_slice(self, x):
        region, shape = self.region(x.shape)
        part = self.apply(p.SLICE, x, region=region, shape=shape)
        if self.chance(0.3):
            return self.apply(p.PLACE, self.make_binary(part), regions=(region,), shape=x.shape)
        return part

    def make_join(self, x):
        if not x.shape:
            return None
        axis, gap = self.rng.integers(len(x.shape)), self.pick([0, 0, 1, 3])
        parts = [x, self.make_binary(x), x][: self.pick([1, 2, 3])]
        starts = [(n + 1) * gap + n * x.shape[axis] for n in range(len(parts) + 1)]
        regions = [
            Region(tuple(s * int(a == axis) for a in range(len(x.shape))), (1,) * len(x.shape))
            for s in starts
        ]
        shape = tuple(starts[-1] if a == axis else n for a, n in enumerate(x.shape))
        if self.chance(0.5):
            return self.apply(p.PLACE, *parts, regions=tuple(regions[:-1]), shape=shape)
        total, *rest = (
            self.apply(p.PLACE, a, regions=(at,), shape=shape) for a, at in zip(parts, regions, strict=False)
        )
        for other in rest:
            total = self.apply(p.ADD, total, other)
        return total

    def windows(self, shape):
        chosen = [(axis, n) for axis, n in enumerate(shape) if n > 2 and self.chance(0.6)][:2]
        windows = [
            Window(axis, self.pick([1, 2, 3]), self.pick([1, 1, 1, 2]), self.pick([1, 1, 2]))
            for axis, _ in chosen
        ]
        return tuple(w for w, (_, n) in zip(windows, chosen, strict=True) if w.positions(n) > 0)

    def make_windows(self, x):
        if not (windows := self.windows(x.shape)):
            return None
        patches = self.apply(p.UNFOLD, x, windows=windows)
        if self.chance(0.5):
            return patches
        return self.apply(p.COL2IM, self.make_binary(patches), windows=windows, shape=x.shape)

    def make_transposed_convolution(self, x):
        if len(x.shape) < 2 or 0 in x.shape:
            return None
        rank, channels = len(x.shape), self.pick(LENGTHS)
        window = Window(
            self.pick(range(1, rank)), self.pick([2, 3]), self.pick([1, 1, 2]), self.pick([1, 1, 2])
        )
        weights = self.input((x.shape[0], channels, window.size), finite=True)  # they multiply the padding
        labels = {"left": tuple(range(rank)), "right": (0, 8, 9), "out": (8, *range(1, rank), 9)}
        length = (x.shape[window.axis] - 1) * window.step + (window.size - 1) * window.dilation + 1
        shape = tuple(length if a == window.axis else n for a, n in enumerate((channels, *x.shape[1:])))
        y = self.apply(
            p.COL2IM, self.apply(p.CONTRACT, self.tamed(x), weights, **labels), windows=(window,), shape=shape
        )
        if length > 2 and self.chance(0.6):
            starts = tuple(int(a == window.axis) for a in range(rank))
            inner = tuple(n - 2 * start for n, start in zip(shape, starts, strict=True))
            y = self.apply(p.SLICE, y, region=Region(starts, (1,) * rank), shape=inner)
        return y

    def make_reduction(self, x):
        axes = tuple(axis for axis in range(len(x.shape)) if self.chance(0.5))
        op = p.SUM if 0 in x.shape else self.pick([p.SUM, p.SUM, p.MAX, p.MIN])
        result = (
            self.tamed(self.apply(op, x, axes=axes))
            if self.chance(0.5)
            else self.apply(op, self.tamed(x), axes=axes)
        )
        if self.chance(0.5):
            return result
        kept = self.apply(
            p.RESHAPE, result, shape=tuple(1 if a in axes else n for a, n in enumerate(x.shape))
        )
        return self.apply(p.SUB, x, kept)

    def make_contraction(self, x):
        roles = [self.pick(["row", "row", "summed", "summed", "batch"]) for _ in x.shape]
        columns = [self.length() for _ in range(self.pick([0, 1, 1, 1, 2]))]
        lengths = dict(enumerate([*x.shape, *columns]))
        right = [label for label in lengths if label >= len(roles) or roles[label] != "row"]
        out = [label for label in lengths if label >= len(roles) or roles[label] != "summed"]
        right, out = (
            tuple(self.rng.permutation(labels).tolist()) if labels else () for labels in (right, out)
        )
        if max(math.prod(lengths[label] for label in labels) for labels in (right, out)) > MOST_ELEMENTS:
            return None
        other = self.input(tuple(lengths[label] for label in right))
        labels = {"left": tuple(range(len(roles))), "right": right, "out": out}
        return self.tamed(self.apply(p.CONTRACT, self.tamed(x), other, **labels))

    def make_lookup(self, x):
        if not x.shape or 0 in x.shape:
            return None
        shape = tuple(self.pick(LENGTHS) for _ in range(self.pick([0, 1, 1, 2])))
        indices = [
            self.input(shape, self.rng.integers(n, size=shape)) for n in x.shape[: self.pick([1, 1, 2])]
        ]
        if self.chance(0.5):
            indices[0] = self.apply(p.CHECK, indices[0], low=0, high=x.shape[0], message="{}")
        rows = self.apply(p.GATHER, x, *indices)
        if self.chance(0.5):
            return rows
        return self.apply(p.SCATTER, self.make_binary(rows), *indices, shape=x.shape, add=self.chance(0.7))
