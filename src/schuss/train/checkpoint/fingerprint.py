"""A run's model, data and settings as text, to compare with its checkpoint's and with other ranks'."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from schuss.core.jit.guards.backstop import Computation
from schuss.ir.arrays import to_host
from schuss.ir.graph import Graph
from schuss.nn import Module
from schuss.optim import Optimizer
from schuss.train.checkpoint import format
from schuss.train.data.examples import Examples
from schuss.train.data.prepare import Data
from schuss.train.data.streaming import BatchSource
from schuss.train.problem import TrainingProblem
from schuss.train.process_group import SAME_OR_SHARDED, ProcessGroup
from schuss.train.stopping import Stopping
from schuss.train.update_rule import UpdateRule

_COMPARED_ROWS = 64
_HASHED_BYTES = 1 << 20  # at a time


@dataclass(frozen=True)
class Fingerprint:
    problem: TrainingProblem
    held_out: Data | None
    rule: UpdateRule
    stopping: Stopping
    others: Mapping[str, Any]  # the arguments that none of those holds as they were given

    def identity(self) -> dict[str, str]:
        """All that must be the same in a run that resumes. Its length, device and ranks may change."""
        drifts = self.others["schedule"] is not None or bool(self.stopping.callbacks)
        return {
            "model": _describe_model(self.problem.model),
            **{name: _describe_data(data, self.problem.world) for name, data in self._data().items()},
            "optimiser": _describe_first(self.rule.optimizer, drifts),
            **self._settings(),
        }

    def code(self) -> dict[str, int]:
        """Checksums of what the model, the loss and the transform compute, under names that say when."""
        problem = self.problem
        graph, signature = problem.graph(), problem.examples.signature()
        frozen = [each._frozen for each in problem.model.modules()]
        trained = [each.requires_grad for each in problem.model.parameters()]
        when = _checksum((_library(), problem.device, problem.batch_plan().size, signature, frozen, trained))
        checksums = {f"operations {when}": _checksum(_operations(graph, numbers=False))}
        if not self.stopping.callbacks:  # which may have left other values in the variables that it reads
            checksums[f"numbers {when}"] = _checksum(_operations(graph, numbers=True))
        return checksums

    def require_same_on_all_ranks(self) -> None:
        problem, stopping, world = self.problem, self.stopping, self.problem.world
        trained = [name for name, weight in problem.model.named_parameters() if weight.requires_grad]
        world.require_same(
            {
                "model": _describe_model(problem.model),
                "trainable parameters": "\n".join(trained),
                "optimiser": _describe_optimizer(self.rule.optimizer),
                **self._settings(),
                "epochs, patience or tol": str((stopping.epochs, stopping.patience, stopping.tol)),
            }
        )
        if not world.sharded:
            samples = {name: _describe_sample(data) for name, data in self._data().items()}
            world.require_same(samples, SAME_OR_SHARDED)
        if not (world.sharded and problem.source):  # whose batches may differ in any dimension
            code = f"code with checksum {_checksum(Computation(problem.graph()).text):08x}"
            world.require_same({"model, loss, transform or shape of a row": code})

    def _data(self) -> dict[str, Data | None]:
        return {
            "training data": self.problem.source or self.problem.examples,
            "validation data": self.held_out,
        }

    def _settings(self) -> dict[str, str]:
        problem, rule, stopping = self.problem, self.rule, self.stopping
        settings = {
            "monitor": f"the {stopping.monitor.mode} of {stopping.monitor.name}",
            "patience": "none" if stopping.patience is None else "one",
            "tol": "none" if stopping.tol is None else "one",
            "loss": problem.loss,
            "batch_size": "the source's" if problem.source else problem.batch_size,
            "accumulate": rule.accumulate if rule.accumulate > 1 else "",
            "transform": problem.transform,
            "clip_norm": rule.clip_norm,
            "average": rule.average and rule.average.decay,
            **self.others,
        }
        return {name: _describe(value) for name, value in settings.items()}


def _checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def _operations(graph: Graph, numbers: bool) -> list[object]:
    places = {node: place for place, node in enumerate(graph.live())}
    return [
        (node.op.name, [places[arg] for arg in node.args], node.attrs if numbers or node.args else node.shape)
        for node in places
    ]


@cache
def _library() -> int:
    """Another version of schuss may compute the same thing by other operations."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return zlib.crc32(b"".join(map(Path.read_bytes, files)))


def _describe(setting: Any) -> str:
    """A function goes by its name, and an object whose text may not show its settings by its class."""
    plain = isinstance(setting, Module | partial | str | int | float | list | tuple | None)
    if plain or hasattr(setting, "dtype"):
        return _without_addresses(str(setting))
    return str(getattr(setting, "__name__", type(setting).__name__))


def _describe_model(model: Module) -> str:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    lines = [repr(model), *(f"{name} of {each.dtype} {each.shape}" for name, each in tensors)]
    return _without_addresses("\n".join(lines))


def _describe_optimizer(optimizer: Optimizer) -> str:
    lines = [type(optimizer).__name__]
    for group in optimizer.param_groups:
        settings = group.settings() | ({"lr": "auto"} if group.auto else {})
        settings.pop("initial_lr", None)  # a schedule's note, and no setting of the optimiser
        lines += [f"{name}={_describe(value)}" for name, value in sorted(settings.items())]
        lines.append(f"parameters of shapes {[weight.shape for weight in group['params']]}")
    return "\n".join(lines)


def _describe_first(optimizer: Optimizer, drifts: bool) -> str:
    """If a schedule or a callback moves its settings, it goes by those that it had when first described."""
    present = _describe_optimizer(optimizer)
    first: str = optimizer.cache.entries.setdefault(Fingerprint, present)
    return first if drifts else present


def _without_addresses(text: str) -> str:
    return re.sub(r" at 0x\w+", "", text)


def _describe_data(data: Data | None, world: ProcessGroup) -> str:
    if data is None:
        return "none"
    if isinstance(data, BatchSource):  # which may shuffle and augment, so its contents say nothing
        arrays = ", ".join(f"{array.ndim}-dimensional {array.dtype}" for array in data.first.arrays())
        return f"{'some' if world.sharded else data.stated_length or 'some'} batches of {arrays}"
    if world.sharded:
        rows, checksums = zip(*world.allgather((len(data), _unordered_checksum(data))), strict=True)
        return f"{sum(rows)} sharded rows with checksum {sum(checksums) % 2**32:08x}"
    checksum = format.checksum([*data.contents(), data.rows()]) if world.is_root else 0
    return f"{len(data)} rows with checksum {checksum:08x}"


def _unordered_checksum(examples: Examples) -> int:
    """A sum over rows, so that it does not matter which rank has which."""
    total, step = 0, 1 + _HASHED_BYTES * len(examples.target) // examples.nbytes
    for start in range(0, len(examples), step):
        part = examples.part(start, start + step)
        if part.weights is not None:  # their last bits depend on the order in which their mean was summed
            part = replace(part, weights=np.log1p(part.weights).astype(np.float16))
        columns = [to_host(array).reshape(len(part), -1).view(np.uint8) for array in part.arrays()]
        total += sum(map(zlib.crc32, np.hstack(columns)))
    return total


def _describe_sample(data: Data | None) -> str:
    """Enough to tell a shard from the whole, without reading it all."""
    if data is None:
        return "none"
    if isinstance(data, BatchSource):
        return f"{data.stated_length or 'some'} batches, the first of {_describe_sample(data.first)}"
    sample = data.take(data.rows()[:: 1 + len(data) // _COMPARED_ROWS])
    return f"{len(data)} rows with checksum {format.checksum(sample.arrays()):08x}"
