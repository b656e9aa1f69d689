"""Nested tuples, lists and dictionaries, taken apart and put together again."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

# None for a leaf, or else the container's type, its keys if it has any, and its children's structures.
Structure = tuple[type, tuple[Any, ...] | None, tuple["Structure", ...]] | None


class Record(dict[str, Any]):
    """A dictionary whose values can also be read as attributes, and by position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The output has no {name!r}, only {', '.join(map(repr, self))}.")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """A sparse tensor is a branch, whose leaves are its entries."""
    leaves: list[Any] = []
    return leaves, _collect(tree, leaves, True)


def flatten_whole(tree: Any) -> tuple[list[Any], Structure]:
    """A sparse tensor is a leaf, for callers that work along the leaves' axes."""
    leaves: list[Any] = []
    return leaves, _collect(tree, leaves, False)


def is_sequence(tree: Any) -> bool:
    return (
        (kind := type(tree)) is tuple or kind is list or (isinstance(tree, tuple) and hasattr(kind, "_make"))
    )


def _collect(tree: Any, leaves: list[Any], opens_sparse: bool) -> Structure:
    kind = type(tree)
    if is_sequence(tree):
        children = tree if kind is list else tuple.__iter__(tree)  # what `_make` takes, whatever it shows
        return kind, None, tuple([_collect(child, leaves, opens_sparse) for child in children])
    if kind is dict or kind is OrderedDict or kind is Record:
        return kind, tuple(tree), tuple([_collect(child, leaves, opens_sparse) for child in tree.values()])
    if opens_sparse and hasattr(kind, "_from_parts") and tree.is_sparse:
        return kind, (tuple(tree.shape), tree.is_coalesced()), (_collect(tree.entries(), leaves, True),)
    leaves.append(tree)
    return None


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _build(structure, iter(leaves))


def _build(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, parts = structure
    children = [next(leaves) if part is None else _build(part, leaves) for part in parts]
    if kind is tuple or kind is list:
        return kind(children)
    if hasattr(kind, "_from_parts"):
        return kind._from_parts(*children[0], *keys or ())
    if keys is not None:
        return kind(zip(keys, children, strict=True))
    return getattr(kind, "_make", kind)(children)
