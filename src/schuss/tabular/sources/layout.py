"""From rows of cells to a table's columns."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from schuss.ir.primitives import Array
from schuss.tabular.columns import read_quantities
from schuss.tabular.sources.block import Block, skipped
from schuss.tabular.sources.cells import Cells
from schuss.tabular.sources.header import Header
from schuss.tabular.sources.rows import SAMPLE_ROWS, Row, Shape, Unit
from schuss.tabular.spellings import DecimalMark, folded, is_ambiguous, number_readings
from schuss.tabular.table import Column, Conventions, Kind, Places, Table, TableError

_TOTALS = re.compile(r"(grand |sub-?)?totals?:?|sum:?|summe:?|gesamt:?")


class Grid(NamedTuple):
    """A sheet, or a text file that has been split."""

    header: Header
    rows: Callable[[], Iterable[Row]]  # all below the header, as often as needed
    unit: Unit
    separator: str = ""


def assemble(grid: Grid, conventions: Conventions) -> Table:
    header = grid.header.row
    names = [cell.strip() or f"unnamed {position}" for position, cell in enumerate(header.cells, 1)]
    labels = [at for at, name in enumerate(names) if conventions.holds_labels(name)]
    shape = Shape(header, grid.header.below, labels)

    def read() -> tuple[Block, Iterator[list[Row]]]:
        block = Block(header, shape, grid.unit, may_omit_cells=grid.separator != " ")
        return block, block.batches(grid.rows())

    block, batches = read()
    first = next(batches)
    conventions = replace(conventions, decimal=conventions.decimal or _decimal_mark(first, grid.separator))
    gatherers = {
        at: Cells(conventions.decimal, conventions.keeps_spellings(name)) for at, name in enumerate(names)
    }
    batches = chain([first], batches)
    del first
    places = Places(grid.unit, _gather(batches, gatherers))
    # A column that was held as numbers, and then showed text, is read again for its spellings.
    if again := {at: Cells(None, is_text=True) for at, cells in gatherers.items() if cells.is_spoiled}:
        _gather(read()[1], again)
    gatherers |= again
    columns = []
    for at, name in enumerate(names):
        values, codes = gatherers.pop(at).finish()
        if header.cells[at].strip() or codes is None or (values != "").any():
            columns.append(Column(name, values, codes, places, conventions))
    return _without_totals(
        Table(columns, skipped(grid.header.above, grid.unit, "above the header") + block.notes)
    )


def _gather(batches: Iterable[list[Row]], gatherers: dict[int, Cells]) -> Array | range:
    """Gives the rows' numbers."""
    numbers: list[Array | range] = []
    for batch in batches:
        span = range(batch[0].number, batch[-1].number + 1)
        numbers.append(
            span if len(span) == len(batch) else np.array([row.number for row in batch], np.uint32)
        )
        for at, texts in enumerate(zip(*[row.cells for row in batch], strict=True)):
            if at in gatherers:
                gatherers[at].add(texts)
    span = range(numbers[0][0], numbers[-1][-1] + 1)
    return (
        span
        if len(span) == sum(map(len, numbers))
        else np.concatenate([np.asarray(each, np.uint32) for each in numbers])
    )


def _decimal_mark(rows: list[Row], separator: str) -> DecimalMark | None:
    """The mark that the cells show, if they agree. Else the point, unless something speaks against it."""
    shown: set[DecimalMark] = set()
    in_doubt: set[int] = set()
    for row in rows[:SAMPLE_ROWS]:
        for at, cell in enumerate(row.cells):
            point, comma = readings = number_readings(cell)
            if math.isnan(point) != math.isnan(comma):
                shown.add("point" if math.isnan(comma) else "comma")
            elif is_ambiguous(readings) and "," in cell:
                in_doubt.add(at)
    if shown:
        return shown.pop() if len(shown) == 1 else None
    if separator == "," and any(
        re.fullmatch(r"\W*\d{1,3}\W*", row.cells[at]) for at in in_doubt for row in rows
    ):
        return "point"  # "12,426" beside 776
    # Semicolons are the sign of a country that writes 1.234 for a thousand and more.
    return None if in_doubt or separator == ";" else "point"


def _without_totals(table: Table) -> Table:
    """A last row that calls itself a total is skipped if it adds up, and is refused if it does not."""
    label = next((column for column in table.columns if column.texts([-1])[0]), None)
    if label is None or not _TOTALS.fullmatch(folded(label.texts([-1])[0])):
        return table
    _, codes = label.distinct()
    if not (rows := codes == codes[-1]).sum() == 1 < len(rows):
        return table
    if not any(map(_adds_up, table.columns)):
        raise TableError(
            f"{label.cite(rows)}, so the last row seems to hold totals. "
            "Delete it, or move it up if it is an ordinary row."
        )
    note = f"Skipped the totals on {label.places[len(table) - 1]}."
    return Table(list(map(_without_last, table.columns)), [*table.notes, note])


def _adds_up(column: Column) -> bool:
    values = read_quantities(column, Kind.NUMBER).values("point")
    return values[-1] != 0 and math.isclose(np.nansum(values[:-1]), values[-1], rel_tol=1e-3)


def _without_last(column: Column) -> Column:
    places = replace(column.places, numbers=column.places.numbers[:-1])
    if column.codes is None:
        return replace(column, values=column.values[:-1], places=places)
    codes = column.codes[:-1]  # the texts are in the order of their first rows
    return replace(column, values=column.values[: int(codes.max()) + 1], codes=codes, places=places)
