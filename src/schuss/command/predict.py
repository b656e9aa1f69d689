"""`schuss predict`"""

import csv
import io
import re
import sys
from pathlib import Path
from typing import Annotated, BinaryIO

import typer

from schuss.command import options, pictures
from schuss.command.terminal import printable, say_json, warn
from schuss.files import atomic_write
from schuss.ir.primitives import Array
from schuss.tabular import Conventions, read_table
from schuss.tabular.model import TableModel, encode
from schuss.tabular.reasons import main_reasons
from schuss.tabular.sources import folders
from schuss.tabular.table import TableError, counted, for_each
from schuss.tabular.targets import named_for, with_places

_FORMULA = re.compile(r"[=@].|[+-](?![\d.,]*$)")  # a signed number or a lone sign is none


def predict(
    model: options.Model,
    data: options.Data,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.csv", dir_okay=False, help="The file to write. By default, standard output."
        ),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Copy a column, such as an id, to the output. May be repeated."),
    ] = None,
    reasons: Annotated[
        int,
        typer.Option(
            metavar="N", min=0, help="Add the N columns that move each prediction most, and by how much."
        ),
    ] = 0,
    decimal: options.Decimal = None,
    dates: options.Dates = None,
    sheet: options.Sheet = None,
    no_header: options.NoHeader = False,
    encoding: options.Encoding = None,
    as_json: options.Json = False,
) -> None:
    """Write a prediction for each row of a table, in order, or for each picture in a folder, as CSV."""
    options.check_outputs(model, data, out=out)
    trained, _ = TableModel.load(model)
    keep = list(dict.fromkeys(keep or ()))
    if folders.holds_pictures(data):
        table = folders.read_pictures(data, pictures.only_input(trained, data).column)
        table, x = pictures.readable(trained, table)
        table.select([each for each in keep if each != folders.FILE])  # refuses any other
        kept = {folders.FILE: table.columns[0]}
    else:
        conventions = Conventions(decimal, dates, labels=trained.labels, verbatim=keep)
        table = read_table(
            data, [*trained.needs, *keep], conventions, sheet, header=not no_header, encoding=encoding
        )
        kept = {column.name: column for column in for_each(table.__getitem__, keep)}
        x = encode(trained.features, table, table.notes)
    notes, rows = table.notes, len(table)
    del table  # makes room for the predictions
    predictions = _predictions(trained, x, reasons)
    if taken := sorted(kept.keys() & {*predictions, *(("rows", "notes") if as_json and not out else ())}):
        raise typer.BadParameter(f"the output has a column {taken[0]!r} of its own.", param_hint="--keep")
    predictions = {name: column.written() for name, column in kept.items()} | predictions
    if out or not as_json:
        notes += [
            _escape_note(name) for name in kept if any(_inert(text) != text for text in predictions[name])
        ]
    if out:
        with atomic_write(out) as temporary, temporary.open("wb") as file:
            _write_csv(predictions, file)
    if as_json:
        found = {"file": str(out)} if out else {name: each.tolist() for name, each in predictions.items()}
        say_json({"rows": rows, "notes": notes, **found})
        return
    for note in notes:
        warn(note)
    if out:
        warn(f"Wrote {counted(rows, 'prediction')} to {out}.")
    else:
        _write_csv(predictions, sys.stdout.buffer)


def _predictions(model: TableModel, x: Array, reasons: int) -> dict[str, Array]:
    predictions, columns = model.predict(x), {}
    for index, (target, place) in enumerate(with_places(model.targets)):
        own = target.named(predictions[:, place])
        if reasons:
            names, effects = main_reasons(model, x, predictions, index, reasons)
            for rank in range(names.shape[1]):
                own |= {f"reason_{rank + 1}": names[:, rank], f"effect_{rank + 1}": effects[:, rank]}
        for output, values in own.items():
            if (name := named_for(target, output, model.targets)) in columns:
                raise TableError(f"Two targets would both write {name!r}. Rename one, and train again.")
            columns[name] = values
    return columns


def _write_csv(columns: dict[str, Array], file: BinaryIO) -> None:
    text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_inert, columns))
    cells = (map(_inert, column) if column.dtype == object else column for column in columns.values())
    writer.writerows(zip(*cells, strict=True))
    text.detach()


def _escape_note(name: str) -> str:
    return (
        f"Column {name!r} has cells that a spreadsheet or terminal would obey, and they were escaped. "
        "--json without --out gives them as they are."
    )


def _inert(text: str) -> str:
    """An apostrophe keeps a spreadsheet from running a cell as a formula."""
    return "'" * bool(_FORMULA.match(text)) + printable(text)
