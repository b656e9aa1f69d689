"""The `schuss` command: arguments in, messages out."""

from schuss.command.app import main

__all__ = ["main"]
