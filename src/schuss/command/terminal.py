"""Plain text out. Whatever comes from a user's file is shown, and never obeyed."""

import json
import re
import sys
from collections.abc import Mapping, Sequence

from rich.cells import cell_len

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")  # the last ones reorder a line


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)


def say(line: str = "") -> None:
    print(printable(line))


def warn(line: str) -> None:
    print(printable(line), file=sys.stderr)


def say_json(result: object) -> None:
    print(json.dumps(result, indent=2))


def by_target(results: Sequence[Mapping[str, object]]) -> dict[str, object]:
    """For JSON: the first target's keys stand at the top, and all are listed."""
    return {**results[0], "targets": results}


def say_table(rows: Sequence[Sequence[str]]) -> None:
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    say()
    for row in rows:
        cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        say(("  " + "  ".join(cells)).rstrip())
    say()
