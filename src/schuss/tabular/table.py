"""A table before it is interpreted: named columns of cells, which remember where each row stood."""

import difflib
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum, auto
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np

from schuss.ir.primitives import Array
from schuss.tabular.spellings import DateOrder, DecimalMark, folded, spell

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Kind(StrEnum):
    NUMBER = auto()
    DATE = auto()
    CATEGORY = auto()
    CODE = auto()  # a category taken letter for letter: `Aa` is not `AA`, and `NA` is no gap
    TEXT = auto()
    IMAGE = auto()  # the path to a picture
    SPARSE = auto()  # a whole matrix, as one column
    EXPOSURE = auto()  # no input: the target is in proportion to it
    IGNORE = auto()


LABEL_KINDS = Kind.CATEGORY, Kind.CODE
SPELLED_KINDS = *LABEL_KINDS, Kind.TEXT, Kind.IMAGE  # whose cells must not be held as numbers
CHOICES = [str(kind) for kind in Kind if kind is not Kind.SPARSE]  # that a user can ask for


class TableError(ValueError):
    """A table cannot be used as it is. The message names the cause and the cure."""


@dataclass(frozen=True)
class Conventions:
    """How to read `1.234` and `01/02/2024` where the rest of their column does not tell."""

    decimal: DecimalMark | None = None
    dates: DateOrder | None = None
    in_file: bool = True  # so its user has the command's options, and not Python
    labels: Collection[str] = ()  # columns that must not be held as numbers, which forget `007` and `2.50`
    verbatim: Collection[str] = ()  # others whose spellings are wanted, whatever they hold
    home: Path | None = None  # the folder of the table's file, from which paths in it may start

    def holds_labels(self, name: str) -> bool:
        return folded(name) in map(folded, self.labels)

    def keeps_spellings(self, name: str) -> bool:
        return folded(name) in map(folded, (*self.labels, *self.verbatim))


@dataclass(frozen=True)
class Places:
    """Where the rows stand in their file, as its user would count them."""

    unit: Literal["line", "row"]
    numbers: Array | range

    def __getitem__(self, row: int) -> str:
        return f"{self.unit} {self.numbers[row]}"


@dataclass(frozen=True)
class Column:
    name: str
    values: Array  # the different texts, with no space around them; or, without `codes`, each row's number
    codes: Array | None  # each row's index into the texts
    places: Places
    conventions: Conventions
    declared: Kind | None = None  # by its source. Dates are then numbers of days since 1970
    is_duration: bool = False  # in seconds
    stored: Array | None = None  # the integers in which Parquet counts a duration or a period

    def __len__(self) -> int:
        return len(self.places.numbers)

    def distinct(self) -> tuple[list[str], Array]:
        """The different cells as text, and each row's index into them."""
        if self.codes is not None:
            return self.values.tolist(), self.codes
        numbers, codes = np.unique(self.values, return_inverse=True)
        return _spelled(numbers), codes

    def texts(self, rows: Array | list[int]) -> list[str]:
        """The different cells among some rows."""
        if self.codes is None:
            return _spelled(np.unique(self.values[rows]))
        return list(self.values[np.unique(self.codes[rows])])

    def written(self) -> Array:
        """Each row's cell as its file has it, or as a person would write it if the file holds no text."""
        if self.codes is not None:
            return np.asarray(self.values.astype(object)[self.codes])
        known = np.isfinite(self.values)
        if self.declared is Kind.DATE:
            moments = (np.where(known, self.values, 0) * 86_400e3).round().astype("datetime64[ms]")
            texts = np.datetime_as_string(moments, "auto")
        else:
            texts = np.array([text.removesuffix(".0") for text in self.values.astype(str)])
        return np.where(known, texts, "").astype(object)

    def cite(self, rows: Array) -> str:
        """Points at the first of the rows that a mask selects."""
        first, count = int(rows.argmax()), int(rows.sum())
        others = f" (and {count - 1:,} more)" if count > 1 else ""
        return f"Column {self.name!r} has {self.texts([first])[0][:60]!r} on {self.places[first]}{others}"

    def object_to(self, rows: Array, problem: str, cure: str) -> None:
        """Such cells stop the reading of a file. A dataframe is taken as it is, with gaps in their place."""
        if self.conventions.in_file:
            raise TableError(f"{self.cite(rows)}, {problem}. {cure}")
        warnings.warn(f"{self.cite(rows)}, {problem}. Such cells are read as gaps.", stacklevel=2)


@dataclass
class Table:
    columns: list[Column]
    notes: list[str] = field(default_factory=list)  # on whatever the file held beside the table
    doubt: str = ""  # a choice in reading it that may be why a column is not found

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, name: str) -> Column:
        """Letter case counts only between columns that differ in nothing else."""
        exact = [column for column in self.columns if column.name == name]
        found = exact or [column for column in self.columns if folded(column.name) == folded(name)]
        if len(found) > 1:
            raise TableError(f"{len(found)} columns are named {name!r}. Give each a name of its own.")
        if not found:
            raise self._lacks([name])
        return found[0]

    def select(self, names: list[str]) -> list[Column]:
        """A column of its own for each name, so that `t` never stands in for `T` too."""
        keys = {folded(column.name) for column in self.columns}
        if missing := [name for name in names if folded(name) not in keys]:
            raise self._lacks(missing)
        found: dict[str, str] = {}
        for name in names:
            if (other := found.setdefault(own := self[name].name, name)) != name:
                raise TableError(
                    f"The model needs both {other!r} and {name!r}, but the table has only {own!r}."
                )
        return [self[own] for own in found]

    def _lacks(self, names: list[str]) -> TableError:
        problem = no_such("column", names, [column.name for column in self.columns])
        return TableError(f"{problem} {self.doubt}".rstrip())


@contextmanager
def doubting(doubt: str) -> Iterator[None]:
    """Adds to an error the choice that may have led to it."""
    try:
        yield
    except TableError as error:
        raise TableError(f"{error} {doubt}".rstrip()) from None


def for_each(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """As `map`, but the error names every column that is at fault, a line for each."""
    results, messages = [], []
    for item in items:
        try:
            results.append(work(item))
        except TableError as error:
            messages.append(str(error))
    if messages:
        raise TableError("\n".join(dict.fromkeys(messages)))
    return results


def _spelled(numbers: Array) -> list[str]:
    if numbers.dtype == np.float32:  # merely widened, 0.1 would be 0.10000000149
        numbers = numbers.astype(str).astype(np.float64)
    return list(map(spell, numbers.tolist()))


def factorize(values: Iterable[str]) -> tuple[list[str], Array]:
    index: dict[str, int] = {}
    codes = np.fromiter((index.setdefault(value, len(index)) for value in values), np.int64)
    return list(index), codes


def no_such(noun: str, missing: list[str], names: list[str]) -> str:
    by_key = {folded(other): other for other in names}
    near = [
        by_key[key] for name in missing[:50] for key in difflib.get_close_matches(folded(name), by_key, n=1)
    ]
    lack = f"is no {noun}" if len(missing) == 1 else f"are no {noun}s"
    suggestion = f" Did you mean {listed(list(dict.fromkeys(near)))}?" if near else ""
    return f"There {lack} {listed(missing, 50)}.{suggestion} The {noun}s are {listed(names, 20)}."


def listed(texts: list[str], limit: int = 5) -> str:
    rest = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(repr(text[:60]) for text in texts[:limit]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
