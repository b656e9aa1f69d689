"""Turns a graph into a program of native code."""

from schuss.compiler.program import Program
from schuss.compiler.settings import get_num_threads, set_num_threads

__all__ = ["Program", "get_num_threads", "set_num_threads"]
