"""The file from which a run resumes: whose it is, and when it is written."""

import os
import re
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from schuss.nn import Module
from schuss.optim import Optimizer
from schuss.train import archive
from schuss.train.data import Examples

State = dict[str, Any]

_WRITING_SHARE = 0.02  # of a run's time


class CheckpointMismatchError(ValueError):
    """A checkpoint comes from another model, other data or other settings."""


class Checkpoint:
    def __init__(self, path: str | os.PathLike[str], identity: Mapping[str, str]) -> None:
        """Only a run with the same `identity` may resume from the file, or replace it."""
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"checkpoint must be the path of a file, not {path!r}.")
        self._path, self._identity = Path(path).absolute(), dict(identity)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._next_write = 0.0

    def read(self) -> State | None:
        if not self._path.exists():
            return None
        state: State = archive.read(self._path)
        for name, own in self._identity.items():
            if (saved := state["identity"].get(name, "")) != own:
                raise CheckpointMismatchError(
                    f"The checkpoint {self._path} is from another run, whose {name} differs: "
                    f"{_difference(saved, own)}. Choose another path, or delete it to start again."
                )
        return state

    @property
    def due(self) -> bool:
        return time.perf_counter() >= self._next_write

    def write(self, state: Callable[[], State]) -> None:
        began = time.perf_counter()
        try:
            archive.write(self._path, {"identity": self._identity, **state()})
        except OSError as error:
            raise OSError(
                error.errno,
                f"Cannot write the checkpoint {self._path}: {error.strerror or error}. An earlier one there "
                "is still whole. Make room or mend the path, and run again to resume.",
            ) from error
        self._next_write = began + (time.perf_counter() - began) / _WRITING_SHARE


def _difference(saved: str, own: str) -> str:
    lines = zip([*saved.splitlines(), "nothing"], [*own.splitlines(), "nothing"], strict=False)
    return next((f"it had {a.strip()}, and this has {b.strip()}" for a, b in lines if a != b), own)


# What a run is known by. Each description is the same in any process.


def describe(setting: Any) -> str:
    """A function goes by its name, and an object whose text may not show its settings by its class."""
    if isinstance(setting, Module | partial | str | int | float | list | tuple | None) or hasattr(
        setting, "dtype"
    ):
        return _without_addresses(str(setting))
    return str(getattr(setting, "__name__", type(setting).__name__))


def describe_model(model: Module) -> str:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    lines = [repr(model), *(f"{name} of {each.dtype} {each.shape}" for name, each in tensors)]
    return _without_addresses("\n".join(lines))


def describe_data(examples: Examples | None) -> str:
    if examples is None:
        return "none"
    return f"{len(examples)} rows with checksum {archive.checksum([*examples.arrays(), examples.rows()]):08x}"


def describe_optimizer(optimizer: Optimizer, drifts: bool) -> str:
    """If a schedule or a callback moves its settings, it goes by those that it had when first described."""
    lines = [type(optimizer).__name__]
    for group in optimizer.param_groups:
        settings = group.settings() | ({"lr": "auto"} if group.auto else {})
        lines += [f"{name}={describe(value)}" for name, value in sorted(settings.items())]
        lines.append(f"parameters of shapes {[weight.shape for weight in group['params']]}")
    first: str = optimizer.cache.entries.setdefault(Checkpoint, "\n".join(lines))
    return first if drifts else "\n".join(lines)


def _without_addresses(text: str) -> str:
    return re.sub(r" at 0x\w+", "", text)
