"""Writing a file so that readers see the old contents or the new, and nothing in between."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

StrPath = str | os.PathLike[str]


@contextmanager
def atomic_write(path: StrPath) -> Iterator[Path]:
    """Gives a temporary path to write to, which replaces `path` only if the block ends without an error.

    A new file gets ordinary permissions, an old one keeps its own, and a symbolic link stays a link.
    """
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {path}: it exists and is not an ordinary file. Choose another name.")
    temporary = target.with_name(f".{target.stem[:40]}.{uuid.uuid4().hex}{target.suffix}")
    temporary.touch(exist_ok=False)
    try:
        if target.exists():
            shutil.copymode(target, temporary)
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
