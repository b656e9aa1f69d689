"""Arguments that several subcommands take."""

import os
from pathlib import Path
from typing import Annotated

import typer

from schuss.tabular.table import DateOrder, DecimalMark

Data = Annotated[
    Path,
    typer.Argument(metavar="DATA", exists=True, dir_okay=False, help="A CSV, TSV, Parquet or xlsx file."),
]
Decimal = Annotated[
    DecimalMark | None, typer.Option(help="The decimal mark, where a number such as 1.234 leaves it open.")
]
Dates = Annotated[
    DateOrder | None, typer.Option(help="The order, where a date such as 01/02/2024 leaves it open.")
]
Sheet = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The workbook's sheet. By default, the first that has the columns."),
]


def check_output(out: Path | None, *inputs: Path) -> None:
    """Before the work starts, so that none is wasted."""
    if out is None:
        return
    if out.exists() and any(map(out.samefile, inputs)):
        raise typer.BadParameter(f"{str(out)!r} is an input, and would be overwritten.", param_hint="--out")
    if not os.access(folder := out.resolve().parent, os.W_OK):
        raise typer.BadParameter(f"the folder {str(folder)!r} is missing or read-only.", param_hint="--out")
