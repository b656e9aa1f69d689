"""A column's pictures, each decoded once and put through the network."""

import hashlib
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from schuss.compiler.cpu.runtime.settings import get_num_threads
from schuss.ir.primitives import Array
from schuss.tabular.pictures import decoding
from schuss.tabular.pictures.paths import files_of
from schuss.tabular.table import Column, Kind, counted

BATCH = 4  # always, so that a picture's bits do not depend on how many come with it
_BLOCK = 32 * BATCH  # files that are decoded at a time
_MOST_THREADS = 8  # each holds a whole picture
_MOST_NAMED = 20

_Square = Array | decoding.UnreadableError | None  # the last for a gap


class Album(NamedTuple):
    outputs: Array  # for each different picture. The last are zeros
    codes: Array  # each row's index into them, which is -1 if it has no picture
    faults: list[str]  # for each file that cannot be read, where it is named and what is wrong

    def complaint(self) -> str:
        more = len(self.faults) - _MOST_NAMED
        named = [*self.faults[:_MOST_NAMED], *[f"and {more:,} more"] * (more > 0)]
        return f"{counted(len(self.faults), 'picture')} cannot be read: {'; '.join(named)}."


def read_album(
    column: Column,
    rows: Array,
    side: int,
    levels: Sequence[float] | None,
    function: Callable[[Array], Array],
    progress: bool = False,
) -> Album:
    """`function` maps a batch of squares to a row of outputs for each."""
    texts, codes = column.distinct()
    cells, firsts, codes = np.unique(codes[rows], return_index=True, return_inverse=True)
    files = files_of(column, [texts[each] for each in cells])
    places, faults, seen = np.full(len(files), -1), [], dict[bytes, int]()
    batch = np.zeros((BATCH, side, side, 3), np.uint8)
    outputs = np.empty((0, 0), np.float32)

    def run(count: int) -> None:
        """On the latest so many pictures."""
        nonlocal outputs
        found = function(batch)
        outputs = outputs if len(outputs) else np.zeros((len(files) + 1, found.shape[1]), np.float32)
        outputs[len(seen) - count : len(seen)] = found[:count]

    for index, square in enumerate(_shown(squares(files, side, levels), len(files), progress)):
        if isinstance(square, decoding.UnreadableError):
            place = "" if column.declared is Kind.IMAGE else f", on {column.places[rows[firsts[index]]]},"
            faults.append(f"{files[index]}{place} {square}")
        elif square is not None:
            count = len(seen)
            places[index] = seen.setdefault(hashlib.blake2b(square.data, digest_size=16).digest(), count)
            batch[count % BATCH] = square
            if len(seen) > count and not len(seen) % BATCH:
                run(BATCH)
    if len(seen) % BATCH or not seen:
        run(len(seen) % BATCH)
    return Album(outputs[: len(seen) + 1], places[codes], faults)


def squares(files: Sequence[Path | None], side: int, levels: Sequence[float] | None) -> Iterator[_Square]:
    """Decoded a block at a time, on threads that rest while the network has the cores."""

    def read(file: Path | None) -> _Square:
        try:
            return None if file is None else decoding.square(file, side, levels)
        except decoding.UnreadableError as error:
            return decoding.UnreadableError(*error.args)  # without the frames that hold the picture

    with ThreadPoolExecutor(min(get_num_threads(), _MOST_THREADS)) as pool:
        for start in range(0, len(files), _BLOCK):
            with decoding.quietly():
                block = list(pool.map(read, files[start : start + _BLOCK]))
            yield from block


def _shown(items: Iterator[_Square], total: int, wanted: bool) -> Iterator[_Square]:
    if not wanted or sys.stderr is None:
        return items
    from rich.console import Console
    from rich.progress import track

    return iter(track(items, "Reading pictures", total, console=Console(stderr=True)))
