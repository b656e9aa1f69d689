"""Keeps compiled programs on disk, in a folder that only the user can read."""

import gc
import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

MOST_BYTES = 256 << 20
_SUFFIX = ".schuss"  # no other file is ever deleted
_UNUSABLE = OSError, RuntimeError  # the latter where the user has no home
_is_paused = False  # whether we have turned the garbage collector off

Entry = TypeVar("Entry", bound=tuple[Any, ...])  # a tuple of code, and of fields that JSON can hold


def folder() -> Path:
    if chosen := os.environ.get("SCHUSS_CACHE_DIR"):
        return Path(chosen, "programs")
    from platformdirs import user_cache_path

    return user_cache_path("schuss").expanduser() / "programs"


def fetch(key: object, kind: Callable[..., Entry], compile: Callable[[], Entry]) -> Entry:
    """From disk, or else by compiling."""
    text = repr(key)
    if (executable := read(text, kind)) is None:
        with collector_paused():
            executable = compile()
        write(text, executable)
    return executable


def read(key: str, kind: Callable[..., Entry]) -> Entry | None:
    """None if there is no such entry, or if it is damaged."""
    with suppress(*_UNUSABLE):
        path = _path(key)
        digest, _, content = path.read_bytes().partition(b"\n")
        if digest == _digest(path, content) and _is_private(path.parent):
            with suppress(OSError):
                path.touch()  # the least recently used go first
            description, _, code = content.partition(b"\n")
            return kind(code, *json.loads(description))
    return None


def write(key: str, executable: tuple[Any, ...]) -> None:
    """A cache that cannot be written costs only time."""
    content = json.dumps(executable[1:]).encode() + b"\n" + executable[0]
    with suppress(*_UNUSABLE):
        path = _path(key)
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=_SUFFIX, delete=False) as file:
            file.write(_digest(path, content) + b"\n" + content)
        Path(file.name).replace(path)
        # Listing thousands of entries takes longer than compiling a small one, so it is done now and then:
        # the chance that a sixteenth of the room fills up in between is one in millions.
        if int(path.stem[:8], 16) % (MOST_BYTES // 256) < len(content):
            _evict(path.parent)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Traces and passes make many objects and few cycles. Searching them would add up to a quarter."""
    global _is_paused
    was_on = gc.isenabled()
    try:
        _is_paused |= was_on
        gc.disable()
        yield
    finally:
        if was_on:
            _resume_collector()


def _resume_collector() -> None:
    global _is_paused
    gc.enable()
    _is_paused = False


if sys.platform != "win32":  # the thread that has paused it may stay behind in the parent
    os.register_at_fork(after_in_child=lambda: _resume_collector() if _is_paused else None)


def _is_private(directory: Path) -> bool:
    """Entries are code that we run, so nobody else may have written them."""
    status = directory.stat()
    return os.name == "nt" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


def _evict(directory: Path) -> None:
    entries, total = [entry for entry in os.scandir(directory) if entry.name.endswith(_SUFFIX)], 0
    for entry in sorted(entries, key=lambda entry: -entry.stat().st_mtime):
        total += entry.stat().st_size
        if total > MOST_BYTES * 15 // 16:
            Path(entry).unlink(missing_ok=True)


def _digest(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).hexdigest().encode()


def _path(key: str) -> Path:
    return folder() / (hashlib.sha256(_compiler_version() + key.encode()).hexdigest() + _SUFFIX)


@cache
def _compiler_version() -> bytes:
    """Any change to the compiler, or to LLVM, retires every entry."""
    import llvmlite

    package = Path(__file__).parents[1]
    files = sorted(path for layer in ("ir", "compiler") for path in (package / layer).rglob("*.py"))
    return hashlib.sha256(b"".join([llvmlite.__version__.encode(), *map(Path.read_bytes, files)])).digest()
