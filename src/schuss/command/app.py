"""The subcommands, and how a run ends."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from schuss.command.evaluate import evaluate
from schuss.command.export import export
from schuss.command.info import info
from schuss.command.predict import predict
from schuss.command.terminal import warn
from schuss.command.train import train
from schuss.files import FileFormatError
from schuss.ir.arrays import DeviceError
from schuss.tabular import TableError
from schuss.train import DivergenceError

_EXPLAINED = (TableError, FileFormatError, DivergenceError, DeviceError, MemoryError, OSError, ImportError)

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
for subcommand in (train, predict, evaluate, export, info):
    app.command()(subcommand)


def _show_version(wanted: bool) -> None:
    if wanted:
        print("schuss", version("schuss"))
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Train a neural network on a table or on pictures, and predict with it."""


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0 on success, 1 if a file or the GPU cannot be used, and 2 if the arguments are wrong."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="schuss")
    except _EXPLAINED as error:
        for line in f"Error: {error}".split("\n"):
            warn(line)
        sys.exit(1)
