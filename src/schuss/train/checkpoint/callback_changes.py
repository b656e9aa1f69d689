"""What callbacks have done to the objects of a run, as data that a checkpoint can hold.

Whatever was there at the start goes by its name, since a run that resumes builds it again. Layers and tensors
that came later go by their contents.
"""

import argparse
import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

from schuss.core import Tensor
from schuss.core.jit.versioned import WatchedList
from schuss.core.tracing import is_traced
from schuss.nn import Module, Parameter
from schuss.optim.group import ParamGroup
from schuss.train.checkpoint.file import CheckpointMismatchError, State
from schuss.train.problem import TrainingProblem
from schuss.train.update_rule import UpdateRule

Attribute = tuple[str, str]  # its owner's name, and its own

_PLAIN = (bool, int, float, str, type(None), np.generic)
_SETTINGS = (SimpleNamespace, argparse.Namespace)
_CACHE = "_predictor"  # what `predict` keeps with a compiled model


class _Unsavable(Exception):
    """A function, say, which no file can bring back."""


class CallbackChanges:
    def __init__(self, problem: TrainingProblem, rule: UpdateRule) -> None:
        self._problem, self._optimizer = problem, rule.optimizer
        self._saved = {*problem.model.buffers(), *rule.optimizer.parameters()}
        self._known: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._owners: dict[str, dict[str, Any]] = {}
        self._changed: set[Attribute] = set()
        self._lost: set[Attribute] = set()  # changed in an earlier process, and not saved
        for name, root in (problem.parts | {"schedule": rule.schedule, "average": rule.average}).items():
            self._register(name, root, is_root=True)
        self._register("parameter", self._optimizer.parameters())
        self._groups = list(self._optimizer.param_groups)
        self._latest_groups: list[ParamGroup] = []  # that the callbacks added when last called

    def _register(self, name: str, value: Any, is_root: bool = False) -> None:
        if isinstance(value, _PLAIN) or id(value) in self._names or not self._has_identity(value):
            return
        members = _members(value)
        if members is None:
            self._known[name], self._names[id(value)] = value, name
            is_owner = is_root or isinstance(value, (Module, *_SETTINGS)) or dataclasses.is_dataclass(value)
            if is_owner and hasattr(value, "__dict__") and not isinstance(value, type):
                members = self._owners[name] = vars(value)
        for key, member in (members or {}).items():
            self._register(f"{name}.{key}", member)

    def _has_identity(self, value: Any) -> bool:
        """The checkpoint holds these tensors' contents anyway. Those of any other are a setting."""
        return not isinstance(value, Tensor) or isinstance(value, Parameter) or value in self._saved

    # Noticing

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note which attributes the block changes."""
        before, groups = self._summaries(), set(self._optimizer.param_groups)
        yield
        after = self._summaries()
        changed = {name for name in {*before, *after} if before.get(name) != after.get(name)}
        self._changed |= changed
        self._lost -= changed
        self._latest_groups = [group for group in self._optimizer.param_groups if group not in groups]

    def drop_latest_groups(self) -> None:
        """So that the callbacks' last call can be repeated: a parameter may not be added twice."""
        for group in self._latest_groups:
            self._optimizer.param_groups.remove(group)

    def _summaries(self) -> dict[Attribute, object]:
        return {
            (owner, name): self._summary(value)
            for owner, attributes in self._owners.items()
            for name, value in attributes.items()
            if name != _CACHE
        }

    def _summary(self, value: Any) -> object:
        """A value to compare, which stays equal for as long as `value` is unchanged."""
        if isinstance(value, _PLAIN):
            return repr(value)
        if (members := _members(value)) is not None:
            return [(key, self._summary(member)) for key, member in members.items()]
        writes = None if self._has_identity(value) else value.storage.version
        return (id(value), writes), [value]  # the list keeps it alive, and so keeps its id unique

    def require_none_lost(self) -> None:
        if self._lost:
            raise CheckpointMismatchError(
                f"A callback had set `{'.'.join(min(self._lost))}` to something that a checkpoint cannot "
                "hold, such as a function. A run that was cut off calls its callbacks as it resumes, so let "
                "that one make the change whenever it is missing. Or delete the checkpoint to start again."
            )

    # Saving

    def state(self) -> State:
        names, lost = dict(self._names), set(self._lost)

        def encoded(owner: str, members: Mapping[str, Any]) -> dict[str, Any]:
            result = {}
            for name, value in members.items():
                try:
                    result[name] = _encoded(value, trial := dict(names))
                    names.update(trial)
                except _Unsavable:
                    lost.update({(owner, name)} & self._changed)
            return result

        owners = {}
        for owner in sorted({owner for owner, _ in self._changed}):
            own = self._owners[owner]
            changed = {name: value for name, value in own.items() if (owner, name) in self._changed}
            owners[owner] = {"order": list(own), "values": encoded(owner, changed)}
        groups = [
            {
                "origin": self._groups.index(group) if group in self._groups else None,
                "settings": encoded("optimizer", group),
                "auto": group.auto,
                "latest": group in self._latest_groups,
            }
            for group in self._optimizer.param_groups
        ]
        return {"changed": sorted(self._changed), "lost": sorted(lost), "owners": owners, "groups": groups}

    def restore(self, state: State) -> None:
        known = dict(self._known)
        self._lost = set(state["lost"]) - (self._changed - self._lost)  # less any that have been made again
        self._changed.update(state["changed"])
        try:
            values = {name: _decoded_all(each["values"], known) for name, each in state["owners"].items()}
            settings = [_decoded_all(group["settings"], known) for group in state["groups"]]
            owners = {name: known[name] for name in values}
        except KeyError as error:
            raise CheckpointMismatchError(
                f"The checkpoint is from another run: its callbacks had used {error}, which this one lacks. "
                "Choose another path, or delete it to start again."
            ) from None
        for name, owner in owners.items():
            order = state["owners"][name]["order"]
            for attribute in [*vars(owner)]:
                if (name, attribute) in self._changed and attribute not in order:
                    delattr(owner, attribute)
            _assign(owner, values[name], order)
        if self._problem.device == "cuda":
            self._problem.model.cuda()
        self._restore_groups(state["groups"], settings)

    def _restore_groups(self, groups: list[State], settings: list[dict[str, Any]]) -> None:
        own = self._optimizer.param_groups
        own.clear()
        for saved, entries in zip(groups, settings, strict=True):
            if saved["origin"] is None:
                self._optimizer.add_param_group(entries)
            else:
                own.append(self._groups[saved["origin"]])
                own[-1].update(entries)
            own[-1].auto = saved["auto"]
        self._latest_groups = [group for group, saved in zip(own, groups, strict=True) if saved["latest"]]


def _members(value: Any) -> dict[Any, Any] | None:
    """Of a plain container."""
    if type(value) in (list, tuple, WatchedList):
        return dict(enumerate(value))
    return value if type(value) is dict else None


def _assign(owner: Any, values: Mapping[str, Any], order: list[str]) -> None:
    """The order counts, since a `Sequential` runs its layers in it."""
    attributes = vars(owner)
    for name in order:
        old = attributes.pop(name, _Unsavable)
        if (new := values.get(name, old)) is not _Unsavable:
            attributes[name] = old if _takes_contents(old, new) else new


def _takes_contents(old: Any, new: Any) -> bool:
    """In place where that can be, since the callback may hold the old one."""
    if type(old) is type(new) is Tensor and (old.shape, old.dtype) == (new.shape, new.dtype):
        old.detach().copy_(new)
    elif type(old) is type(new) is list:
        old[:] = new
    elif type(old) is type(new) is dict and old is not new:
        old.clear()
        old.update(new)
    else:
        return False
    return True


def _encoded(value: Any, names: dict[int, str]) -> Any:
    """Plain values as they are, and all else as a dictionary with its kind. What is new gets a name."""
    if isinstance(value, _PLAIN):
        return value
    if id(value) in names:
        return {"known": names[id(value)]}
    if type(value) in (list, tuple, WatchedList):
        return type(value)(_encoded(each, names) for each in value)
    if type(value) is dict:
        return {"items": [_encoded(pair, names) for pair in value.items()]}
    if not isinstance(value, Tensor | Module) or (isinstance(value, Tensor) and is_traced(value.storage)):
        raise _Unsavable
    name = names[id(value)] = f"new.{len(names)}"
    if isinstance(value, Tensor):
        flags = {"parameter": isinstance(value, Parameter), "trained": value.is_leaf and value.requires_grad}
        return {"name": name, "tensor": value.detach(), **flags}
    attributes = {key: _encoded(each, names) for key, each in vars(value).items() if key != _CACHE}
    return {"name": name, "class": _class_name(type(value)), "attributes": attributes}


def _decoded_all(values: Mapping[str, Any], known: dict[str, Any]) -> dict[str, Any]:
    return {name: _decoded(value, known) for name, value in values.items()}


def _decoded(value: Any, known: dict[str, Any]) -> Any:
    """A layer's class is one that the program has defined. Nothing is imported, and no constructor runs."""
    match value:
        case list() | tuple():
            return type(value)(_decoded(each, known) for each in value)
        case {"known": name}:
            return known[name]
        case {"items": pairs}:
            return dict(_decoded(pairs, known))
        case {"name": name, "tensor": tensor}:
            kind = Parameter if value["parameter"] else Tensor
            known[name] = kind(tensor.clone(), requires_grad=value["trained"])
            return known[name]
        case {"name": name, "class": kind}:
            known[name] = object.__new__({_class_name(each): each for each in _subclasses(Module)}[kind])
            vars(known[name]).update(_decoded_all(value["attributes"], known))
            return known[name]
    return value


def _class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _subclasses(kind: type[Module]) -> Iterator[type[Module]]:
    yield kind
    for each in kind.__subclasses__():
        yield from _subclasses(each)
