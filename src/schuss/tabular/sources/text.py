"""Tables in text files, which may be compressed."""

import bz2
import csv
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from schuss.tabular.sources.header import TOP_ROWS, Header, check_header, find_header
from schuss.tabular.sources.layout import Grid, assemble
from schuss.tabular.sources.rows import Row
from schuss.tabular.sources.splitting import Aligned, Delimited
from schuss.tabular.spellings import folded
from schuss.tabular.table import Conventions, Table, TableError, doubting, listed

# Other encodings are not guessed: a guess would differ between a training file and a short one.
_ENCODINGS = ["utf-8", "cp1252", "latin-1"]
_TELLING_LINES = 10_000
_CURE = "If that is the wrong one, name another: --encoding cp1251, gbk or shift_jis, for example."
# The last is what a zip file with a password raises.
_DAMAGE = (EOFError, OSError, lzma.LZMAError, zlib.error, zipfile.BadZipFile, RuntimeError)

Opener = Callable[[], AbstractContextManager[IO[bytes]]]
Lines = Generator[str, None, None]
Splitter = Delimited | Aligned


def read_text(
    path: Path, expected: Sequence[str] | None, conventions: Conventions, encoding: str | None
) -> Table:
    # The text is read more than once, and a pipe gives it only once.
    opened = partial(_opened, path, None if path.is_file() else path.read_bytes())
    taken = encoding or _encoding(opened)
    is_assumed = not (encoding or taken.startswith("utf"))
    note = f"The file is not Unicode, and its encoding was taken to be {taken}. {_CURE}" * is_assumed
    lines = partial(_lines, opened, taken)
    limit = csv.field_size_limit(2**31 - 1)
    try:
        with doubting(note):
            table = assemble(_grid(lines, expected), conventions)
    except UnicodeError as error:
        raise TableError(f"{path} is not all in the encoding {taken} ({error}). {_CURE}") from None
    finally:
        csv.field_size_limit(limit)
    return Table(table.columns, [note] * bool(note) + table.notes, doubt=note)


def _only_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not name.startswith("__MACOSX") and name[-1] != "/"]
    if len(names) != 1:
        raise TableError(
            f"The archive holds {listed(names) or 'nothing'}. Unpack the file that has the table."
        )
    return archive.open(names[0])


_UNPACK: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _only_member,
}


@contextmanager
def _opened(path: Path, piped: bytes | None) -> Iterator[IO[bytes]]:
    with path.open("rb") if piped is None else io.BytesIO(piped) as raw:
        try:
            with _UNPACK.get(path.suffix.lower(), nullcontext)(raw) as file:
                yield file
        except _DAMAGE as error:
            raise TableError(f"{path} cannot be read to its end: {error}") from None


def _encoding(opened: Opener) -> str:
    from bs4 import UnicodeDammit

    with opened() as file:  # only these lines tell, and the whole file would take too much memory
        lines = b"".join(islice((line for line in file if not line.isascii()), _TELLING_LINES))
    text = UnicodeDammit(lines + b"\n", user_encodings=_ENCODINGS)
    return str(text.detector.sniffed_encoding or text.original_encoding)


def _lines(opened: Opener, encoding: str) -> Lines:
    with opened() as file:
        try:
            text = io.TextIOWrapper(file, encoding)
        except LookupError:
            raise TableError(f"{encoding!r} is not the name of an encoding, as cp1251 and gbk are.") from None
        for line in text:
            # Fixed-width exports pad with NUL, and joined files keep their byte-order marks.
            yield line.replace("\0", "").removeprefix("\ufeff") or "\n"


def _grid(lines: Callable[[], Lines], expected: Sequence[str] | None) -> Grid:
    with closing(lines()) as start:
        top = list(islice(start, TOP_ROWS))
    splitter, header = _choose_splitter(top, expected)
    if _lacks_row_names(header, top, splitter.separator):
        header = header._replace(row=Row(header.row.number, ["", *header.row.cells]))
    check_header(header, expected, "line")

    def rows() -> Iterator[Row]:
        first = header.row.number or 1
        below = splitter.rows(islice(lines(), first - 1, None), first, len(header.row.cells))
        return below if expected is None else islice(below, 1, None)

    return Grid(header, rows, "line", splitter.separator)


class _Reading(NamedTuple):
    splitter: Splitter
    header: Header

    @classmethod
    def of(cls, splitter: Splitter, top: list[str], expected: Sequence[str] | None) -> Self:
        return cls(splitter, find_header(list(splitter.rows(iter(top))), expected, splitter.separator != " "))

    @property
    def is_even(self) -> bool:
        return all(len(row.cells) == len(self.header.row.cells) for row in self.header.below)


def _choose_splitter(top: list[str], expected: Sequence[str] | None) -> _Reading:
    # Among equals the first wins. Without a header, commas may well be decimal ones.
    separators = "\t;|," if expected is None else ",;\t|"
    best = max(
        (_Reading.of(Delimited(each), top, expected) for each in separators),
        key=lambda each: each.header.score,
    )
    score, width = best.header.score, len(best.header.row.cells)
    # Several tabs in a row may only line a column up.
    has_runs = best.splitter.separator == "\t" and any(row.extent > width for row in best.header.below)
    if expected and score.names == len(set(map(folded, expected))) and score.is_wide and not has_runs:
        return best
    spaced = _by_spaces(top, expected)
    rival, decisive = spaced.header.score, 4 if expected is None else 3  # prose has the most words
    is_better = rival[:decisive] > score[:decisive] or (
        has_runs and spaced.is_even and rival.names >= score.names
    )
    return spaced if rival.fits and rival.is_wide and is_better else best


def _by_spaces(top: list[str], expected: Sequence[str] | None) -> _Reading:
    if expected:  # in such files the header is often a comment
        top = [re.sub("^#", " ", line) for line in top]
    plain = _Reading.of(Delimited(" "), top, expected)
    for aligned in _alignments(top, expected or ()):
        found = _Reading.of(aligned, top, expected)
        gain = found.header.score.names - plain.header.score.names
        is_other_cut = (
            found.header.row.number >= plain.header.row.number
            and found.header.row.filled != plain.header.row.filled
        )
        if gain > 0 or (gain == 0 and not (is_other_cut and plain.is_even)):
            return found
    return plain


def _alignments(top: list[str], expected: Sequence[str]) -> Iterator[Aligned]:
    """Those under the lines that hold every expected name."""
    keys = list(map(folded, expected))
    headers = (at for at, line in enumerate(top) if keys and all(key in folded(line) for key in keys))
    return filter(None, (Aligned.under(top[at], top[at + 1 :]) for at in islice(headers, 5)))


def _lacks_row_names(header: Header, top: list[str], separator: str) -> bool:
    """R's `write.table` starts each row with a name of its own, over which the header has nothing."""
    width = len(header.row.cells)
    rows = [row for row in header.below if len(row.cells) == width + 1]
    if (
        not header.row.number
        or 2 * len(rows) <= len(header.below)
        or all(row.extent <= width for row in rows)
    ):
        return False
    names = [row.cells[0].strip() for row in rows]
    if all(top[row.number - 1].lstrip().startswith('"') for row in rows):
        return len(set(names)) == len(names)
    # An unquoted comma in each row would look the same, and so would a last column without a name.
    is_measured = any(re.fullmatch(r"-?\d*[.,]\d+", name) for name in names)
    return separator != "," and width > 1 and not is_measured and len(set(names)) == len(names) > 1
