"""`compile`: run a function of tensors as one program."""

from typing import Any


def compile(function: Any) -> Any:
    raise NotImplementedError
