"""`schuss export`"""

from pathlib import Path
from typing import Annotated

import typer

from schuss.command import options
from schuss.command.terminal import say, say_json, say_table
from schuss.tabular.export import export_model
from schuss.tabular.model import TableModel


def export(
    model: options.Model,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE.onnx", dir_okay=False, help="By default, MODEL with the extension .onnx."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write a model as ONNX, with its preprocessing."""
    out = out or model.with_suffix(".onnx")
    options.check_outputs(model, out=out)
    signature = export_model(TableModel.load(model)[0], out)
    if as_json:
        say_json({"file": str(out), **signature._asdict()})
        return
    say_table([("input", "one value for each row"), *signature.inputs.items()])
    say(f"Wrote {out}, with the outputs {', '.join(signature.outputs)}.")
