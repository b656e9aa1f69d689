"""The checkpoint file: the check that it belongs to this run, and how often it is written."""

import os
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from schuss.train.checkpoint import format
from schuss.train.process_group import first_difference

State = dict[str, Any]

_WRITING_FRACTION = 0.02  # of a run's time


class CheckpointMismatchError(ValueError):
    """A checkpoint comes from another model, other data or other settings."""


class Checkpoint:
    def __init__(self, path: str | os.PathLike[str], identity: Mapping[str, str], code: Mapping[str, int]):
        """Only a run with the same `identity` may resume from the file, or replace it.

        Of the checksums in `code`, those that the file has too must match.
        """
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"checkpoint must be the path of a file, not {path!r}.")
        self._path, self._identity = Path(path).absolute(), dict(identity)
        self._code, self._next_write = dict(code), 0.0

    def read(self) -> State | None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        if not self._path.exists():
            return None
        state: State = format.read(self._path)
        for name, own in self._identity.items():
            saved = state["identity"].get(name, "")
            if saved != own and ("code" in state or saved != _as_in_version_1(own, saved)):
                before, now = first_difference(saved, own)
                raise CheckpointMismatchError(
                    f"The checkpoint {self._path} is from another run, whose {name} differs: "
                    f"it had {before}, and this has {now}. Choose another path, or delete it to start again."
                )
        if any(state.get("code", {}).get(name, own) != own for name, own in self._code.items()):
            raise CheckpointMismatchError(
                f"The checkpoint {self._path} is from another run, whose model, loss or transform computed "
                "something else. Choose another path, or delete it to start again."
            )
        return state

    @property
    def due(self) -> bool:
        return time.perf_counter() >= self._next_write

    def write(self, state: Callable[[], State]) -> None:
        began = time.perf_counter()
        try:
            format.write(self._path, {"identity": self._identity, "code": self._code, **state()})
        except OSError as error:
            raise OSError(
                error.errno,
                f"Cannot write the checkpoint {self._path}: {error.strerror or error}. An earlier one there "
                "is still whole. Make room or mend the path, and run again to resume.",
            ) from error
        self._next_write = began + (time.perf_counter() - began) / _WRITING_FRACTION


def _as_in_version_1(own: str, saved: str) -> str:
    """Its text of a model lacks a transposed convolution's paddings, where they were given as lists."""
    lines = own.split("\n")
    for place, (line, old) in enumerate(zip(lines, saved.split("\n"), strict=False)):
        for name in ("padding", "output_padding") if "ConvTranspose" in line else ():
            if f" {name}=" not in old:
                lines[place] = re.sub(rf", {name}=(\d+|\(.*?\))", "", lines[place])
    return "\n".join(lines)
