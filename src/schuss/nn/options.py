"""Checks on the options of layers and functions. Each names its `owner` and returns the accepted value."""

from collections.abc import Collection, Sequence
from typing import Any

Sizes = int | Sequence[int]


def _refuse(owner: object, name: str, wanted: str, value: object) -> ValueError:
    title = owner if isinstance(owner, str) else type(owner).__name__
    return ValueError(f"{title}: {name} must be {wanted}, not {value!r}.")


def require(condition: bool, owner: object, name: str, wanted: str, value: object) -> None:
    if not condition:
        raise _refuse(owner, name, wanted, value)


def count(owner: object, name: str, value: Any, least: int | None = 1) -> int:
    """NumPy's integers and tensors of one integer become Python's. A symbolic length stays as it is."""
    is_whole = isinstance(value, int) or (
        hasattr(value, "dtype") and value.dtype.kind in "iu" and not value.ndim
    )
    if not is_whole or (least is not None and value < least):
        raise _refuse(
            owner, name, "a whole number" + ("" if least is None else f" of at least {least}"), value
        )
    return value if isinstance(value, int) else int(value)


def divisor(owner: object, name: str, value: int, *totals: int) -> int:
    divides = not any(total % count(owner, name, value) for total in totals)
    require(divides, owner, name, f"a divisor of {' and '.join(map(str, totals))}", value)
    return int(value)


def sizes(owner: object, name: str, value: Any, axes: int, least: int | None = 1) -> tuple[int, ...]:
    """One count for each axis, from as many or from one for all."""
    values = tuple(value) if isinstance(value, Sequence) or getattr(value, "ndim", False) else (value,) * axes
    values = values * axes if len(values) == 1 else values
    require(len(values) == axes, owner, name, f"one number or a sequence of {axes}", value)
    return tuple(count(owner, name, each, least) for each in values)


def share(owner: object, name: str, value: float) -> float:
    require(0 <= value <= 1, owner, name, "between 0 and 1", value)
    return value


def positive(owner: object, name: str, value: float, or_zero: bool = False) -> float:
    require(value > 0 or (or_zero and value == 0), owner, name, "at least 0" if or_zero else "above 0", value)
    return value


def choice(owner: object, name: str, value: str, allowed: Collection[str]) -> str:
    if value not in allowed:
        raise _refuse(owner, name, " or ".join(map(repr, allowed)), value)
    return value
