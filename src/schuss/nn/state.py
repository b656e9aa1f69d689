"""Copying saved tensors into a model by their keys."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from schuss import core
from schuss.core import Tensor
from schuss.ir.primitives import Array, Shape


@dataclass(frozen=True)
class LoadReport:
    """What did not match. It unpacks as PyTorch's does, into the missing and the unexpected keys."""

    missing_keys: list[str]
    unexpected_keys: list[str]
    mismatched_keys: dict[str, tuple[Shape, Shape]]  # the shape that was given, and the model's

    def __iter__(self) -> Iterator[list[str]]:
        return iter((self.missing_keys, self.unexpected_keys))

    def problems(self) -> list[str]:
        keys = {"Missing": self.missing_keys, "Unexpected": self.unexpected_keys}
        return [f"{kind} keys: {', '.join(map(repr, names))}" for kind, names in keys.items() if names] + [
            f"Wrong shape: {key!r} is {given}, and the model's is {wanted}"
            for key, (given, wanted) in self.mismatched_keys.items()
        ]

    def __str__(self) -> str:
        return "\n".join(self.problems()) or "All keys matched."


class StateMismatchError(RuntimeError, ValueError):
    """A strict load found keys or shapes that do not match, and changed nothing."""


def editable(state: Mapping[str, Tensor | Array]) -> dict[str, Tensor | Array]:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"load_state_dict takes a mapping from keys to tensors, not a {type(state).__name__}. "
            "Read a file with schuss.load(path) first."
        )
    return dict(state)


def load_state(
    own: Mapping[str, Tensor], state: Mapping[str, Tensor | Array], strict: bool, assign: bool = False
) -> LoadReport:
    # Copies, since `state` may hold the model's own tensors under other keys.
    given = {key: core.tensor(state[key], dtype=own[key].dtype) for key in own if key in state}
    # A tied weight needs only one of its keys, and many published files leave out batch norm's counter.
    supplied = {own[key].storage for key in given}
    report = LoadReport(
        [key for key in own if own[key].storage not in supplied and not key.endswith("num_batches_tracked")],
        [key for key in state if key not in own],
        {key: (new.shape, own[key].shape) for key, new in given.items() if new.shape != own[key].shape},
    )
    if strict and report.problems():
        raise StateMismatchError(
            f"The state does not fit the model, so nothing was loaded.\n{report}\n"
            "Pass strict=False to load the part that matches."
        )
    with core.no_grad():
        for key, new in given.items():
            if key in report.mismatched_keys:
                continue
            if assign:
                own[key].data = core.as_tensor(state[key])
            else:
                own[key].copy_(new)
    return report
