"""Pictures in a folder, as a table of their paths and classes."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from schuss.ir.primitives import Array
from schuss.tabular.pictures.paths import is_picture_name
from schuss.tabular.sources.parquet import parts_of
from schuss.tabular.table import (
    Column,
    Conventions,
    Kind,
    Places,
    Table,
    TableError,
    counted,
    factorize,
    listed,
)

FILE, CLASS = "file", "class"
_JUNK = re.compile(r"\..*|__macosx|@eadir|\$recycle\.bin|(eh)?thumbs\.db|desktop\.ini|icon\r", re.I | re.S)
_PART = re.compile(
    r"(?:.*[-_ ])?(?:(?P<train>train(?:ing)?)|(?P<test>test(?:ing)?)|(?P<validation>val(?:id|idation)?|dev))"
    r"(?:[-_ ]?(?:set|data|images|\d+))?",
    re.I,
)

_Parts = tuple[str, ...]  # of a path within the folder


class Sorted(NamedTuple):
    table: Table
    test_folder: str | None  # the sub-folder that is meant for scoring
    is_test: Array  # a mask of its rows


def holds_pictures(path: Path) -> bool:
    """Whether it is a picture, or a folder that does not stand for Parquet files."""
    return not parts_of(path) if path.is_dir() else is_picture_name(path.name)


def read_pictures(path: Path, name: str = FILE) -> Table:
    """One column, with all the pictures in a folder at any depth, or with a lone one."""
    notes: list[str] = []
    home, found = (path, _pictures_in(path, notes)) if path.is_dir() else (path.parent, [(path.name,)])
    return Table([_column(name, list(map("/".join, found)), home, Kind.IMAGE)], notes)


def read_classes(folder: Path, name: str = FILE, target: str = CLASS, least: int = 2) -> Sorted:
    """A picture's class is its first folder, past any that merely wrap the classes or split them up."""
    notes: list[str] = []
    found = _pictures_in(folder, notes) if folder.is_dir() else []
    classes, parts = (np.array(each, object) for each in _classes(found, 0))
    roles = {part: _role(part.rpartition("/")[2]) for part in sorted(set(parts))}
    if trained := set(classes[np.isin(parts, [part for part in roles if roles[part] == "train"])]) - {""}:
        for part in roles:  # such as `test/unlabelled`
            if trained.isdisjoint(classes[own := parts == part]):
                classes[own] = ""
    if len(set(classes) - {""}) < least:
        raise TableError(
            f"{folder} does not have its pictures in a sub-folder for each class. Sort them so, "
            "or give a table that has their paths in a column."
        )
    paths, is_kept = np.array(list(map("/".join, found)), object), classes != ""
    if loose := paths[~is_kept].tolist():
        notes.append(f"Left out {counted(len(loose), 'picture')} in no class's folder: {listed(loose, 3)}.")
    by_role = {roles[part]: part for part in sorted(set(parts[is_kept]))}
    test_folder = (by_role.get("test") or by_role.get("validation")) if "train" in by_role else None
    columns = [
        _column(name, paths[is_kept].tolist(), folder, Kind.IMAGE),
        _column(target, classes[is_kept].tolist(), folder, None),
    ]
    return Sorted(Table(columns, notes), test_folder, parts[is_kept] == test_folder)


def _classes(found: list[_Parts], depth: int) -> tuple[list[str], list[str]]:
    """Each picture's class, and the part that it is in, such as `train`. Both may be empty."""
    names, parts = [each[depth] if depth < len(each) - 1 else "" for each in found], [""] * len(found)
    folders = defaultdict(list)
    for row in filter(names.__getitem__, range(len(found))):
        folders[names[row]].append(row)
    roles = list(map(_role, folders))
    is_split = "train" in roles and 2 * sum(map(bool, roles)) > len(roles)  # among vehicles it is a class
    is_wrapper = len(folders) == 1 and 2 * sum(len(each) > depth + 2 for each in found) > len(found)
    for rows in folders.values() if is_split or is_wrapper else ():
        own = "/".join(found[rows[0]][: depth + 1]) if is_split else ""
        for row, name, part in zip(rows, *_classes([found[row] for row in rows], depth + 1), strict=True):
            names[row], parts[row] = name, part or own
    return names, parts


def _role(name: str) -> str | None:
    return match.lastgroup if (match := _PART.fullmatch(name)) else None


def _pictures_in(folder: Path, notes: list[str]) -> list[_Parts]:
    files = list(_walk(folder, (), frozenset()))
    others = Counter(
        Path(each[-1]).suffix.lower() or each[-1] for each in files if not is_picture_name(each[-1])
    )
    kinds = listed([suffix for suffix, _ in others.most_common()])
    if others.total() == len(files):
        only = f", only files such as {kinds}" if files else ""
        raise TableError(
            f"The folder {folder} holds no pictures and no Parquet file{only}. Name a file in it."
        )
    if others:
        notes.append(f"Passed over {counted(others.total(), 'file')} of other kinds: {kinds}.")
    return [each for each in files if is_picture_name(each[-1])]


def _walk(folder: Path, parts: _Parts, above: frozenset[Path]) -> Iterator[_Parts]:
    """In the order of the names. Links are followed, but not in circles."""
    if (real := folder.resolve()) in above:
        return
    with os.scandir(folder) as listing:
        entries = sorted(
            (each for each in listing if not _JUNK.fullmatch(each.name)), key=lambda each: each.name
        )
    for entry in entries:
        if entry.is_dir():
            yield from _walk(Path(entry), (*parts, entry.name), above | {real})
        else:
            yield (*parts, entry.name)


def _column(name: str, cells: list[str], home: Path, kind: Kind | None) -> Column:
    """The cells stay objects, since a file's name need not be Unicode."""
    texts, codes = factorize(cells)
    places = Places("row", range(1, len(cells) + 1))
    return Column(name, np.array(texts, object), codes, places, Conventions(home=home), kind)
