"""Arguments that several subcommands take."""

import os
from pathlib import Path
from typing import Annotated

import typer

from schuss.tabular.pictures.paths import is_picture_name
from schuss.tabular.sources.parquet import parts_of
from schuss.tabular.spellings import DateOrder, DecimalMark

Data = Annotated[
    Path,
    typer.Argument(
        metavar="DATA",
        exists=True,
        help="A CSV, TSV, xlsx or Parquet file, or a folder of Parquet files or of pictures.",
    ),
]
Model = Annotated[
    Path, typer.Argument(metavar="MODEL", exists=True, dir_okay=False, help="A file from schuss train.")
]
Decimal = Annotated[
    DecimalMark | None, typer.Option(help="The decimal mark, where a number such as 1.234 leaves it open.")
]
Dates = Annotated[
    DateOrder | None, typer.Option(help="The order, where a date such as 01/02/2024 leaves it open.")
]
Sheet = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="The workbook's sheet. By default, the first visible one that has the columns."
    ),
]
NoHeader = Annotated[
    bool, typer.Option("--no-header", help="The first row is data. The columns are named 1, 2 and so on.")
]
Encoding = Annotated[
    str | None, typer.Option(metavar="NAME", help="The encoding of a text file, such as cp1251 or gbk.")
]
Weight = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="How much each row counts. The column is no input.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Report = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE.html", dir_okay=False, help="Write a page with scores, plots and importances."
    ),
]


def check_outputs(*inputs: Path, **outputs: Path | None) -> None:
    """Before the work starts, so that none is wasted. Each output is named after its option."""
    taken: set[Path] = set()
    files = [file for each in inputs for file in (parts_of(each) if each.is_dir() else [each])]
    for option, path in outputs.items():
        if path is None:
            continue
        if path.exists() and any(map(path.samefile, files)):
            problem = f"{str(path)!r} is an input, and would be overwritten."
        elif path.exists() and is_picture_name(path.name):
            problem = f"{str(path)!r} is a picture, and would be overwritten."
        elif path.resolve() in taken:
            problem = f"{str(path)!r} is the other output too."
        elif not os.access(folder := path.resolve().parent, os.W_OK):
            problem = f"the folder {str(folder)!r} is missing or read-only."
        else:
            taken.add(path.resolve())
            continue
        raise typer.BadParameter(problem, param_hint=f"--{option}")
