"""`schuss predict`"""

import csv
import io
import re
import sys
from pathlib import Path
from typing import Annotated, BinaryIO

import typer

from schuss.command import options
from schuss.command.terminal import printable, warn
from schuss.files import atomic_write
from schuss.ir.primitives import Array
from schuss.tabular import Conventions, TableModel, read_table
from schuss.tabular.table import counted

_FORMULA = re.compile(r"[=@].|[+-](?![\d.,]*$)")  # a signed number or a lone sign is none


def predict(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL", exists=True, dir_okay=False, help="A file from schuss train.")
    ],
    data: options.Data,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.csv", dir_okay=False, help="The file to write. By default, standard output."
        ),
    ] = None,
    decimal: options.Decimal = None,
    dates: options.Dates = None,
    sheet: options.Sheet = None,
) -> None:
    """Write a prediction for each row of a table, in order, as CSV."""
    options.check_output(out, model, data)
    trained = TableModel.load(model)
    table = read_table(data, trained.columns, Conventions(decimal, dates), sheet)
    predictions, notes = trained.predict(table)
    for note in table.notes + notes:
        warn(note)
    if out is None:
        _write_csv(predictions, sys.stdout.buffer)
        return
    with atomic_write(out) as temporary, temporary.open("wb") as file:
        _write_csv(predictions, file)
    warn(f"Wrote {counted(len(table), 'prediction')} to {out}.")


def _write_csv(columns: dict[str, Array], file: BinaryIO) -> None:
    text = io.TextIOWrapper(file, "utf-8", newline="")
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_inert, columns))
    cells = (map(_inert, column) if column.dtype == object else column for column in columns.values())
    writer.writerows(zip(*cells, strict=True))
    text.detach()


def _inert(text: str) -> str:
    """An apostrophe keeps a spreadsheet from running a cell as a formula."""
    return "'" * bool(_FORMULA.match(text)) + printable(text)
