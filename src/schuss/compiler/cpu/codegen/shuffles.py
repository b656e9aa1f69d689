"""Shuffles that move data between the lanes of vectors."""

from collections.abc import Callable, Sequence

from schuss.compiler.llvm.builder import Value


def resized(value: Value, lanes: int) -> Value:
    """The first `lanes` lanes; any new ones are zero."""
    have = value.type.lanes
    if lanes == have:
        return value
    if lanes == 1:
        return value.lane(0)
    if have == 1:
        return from_lanes([value], lanes)
    return value.shuffle([min(lane, have) for lane in range(lanes)])


def from_lanes(scalars: Sequence[Value], lanes: int) -> Value:
    vector = scalars[0].function.constant(scalars[0].type.with_lanes(lanes), 0)
    for lane, scalar in enumerate(scalars):
        vector = vector.with_lane(lane, scalar)
    return vector


def transposed(rows: Sequence[Value], lanes: int) -> list[Value]:
    """From up to `lanes` rows of four elements, the four columns. Shuffles stay within groups of four."""
    rows = [*rows, *[rows[0].like(0)] * (lanes - len(rows))]
    a, b, c, d = (_joined(rows[first::4]) for first in range(4))

    def picked(x: Value, y: Value, picks: Sequence[int]) -> Value:
        return x.shuffle(
            [group + pick % 4 + lanes * (pick // 4) for group in range(0, lanes, 4) for pick in picks], y
        )

    pairs = [(picked(a, b, picks), picked(c, d, picks)) for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [picked(x, y, picks) for x, y in pairs for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]


def _joined(parts: Sequence[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    low, high = _joined(parts[: len(parts) // 2]), _joined(parts[len(parts) // 2 :])
    return low.shuffle(range(2 * low.type.lanes), high)


def totals(vectors: Sequence[Value], step: Callable[[Value, Value], Value]) -> Value:
    """Lane `i` of the result combines all the lanes of vector `i`, in the same order for every `i`."""
    lanes, bit = vectors[0].type.lanes, 1
    while bit < lanes:
        # The lower lane always comes first: of two zeros, that decides which an extreme keeps.
        lower = [(lane & ~bit) + lanes * bool(lane & bit) for lane in range(lanes)]
        upper = [pick | bit for pick in lower]
        pairs = [(vectors[at], vectors[min(at + 1, len(vectors) - 1)]) for at in range(0, len(vectors), 2)]
        vectors = [step(a.shuffle(lower, b), a.shuffle(upper, b)) for a, b in pairs]
        bit *= 2
    return vectors[0]


def interleaved(vectors: Sequence[Value], width: int) -> Value:
    """The first lane of each, then the second of each, and so on for `width` lanes."""
    count, lanes, joined = len(vectors), vectors[0].type.lanes, list(vectors)
    while len(joined) > 1:
        pairs = zip(joined[::2], [*joined[1::2], joined[0]], strict=False)
        joined = [low.shuffle(range(2 * low.type.lanes), high) for low, high in pairs]
    return joined[0].shuffle([number * lanes + lane for lane in range(width) for number in range(count)])
