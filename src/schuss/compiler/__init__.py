"""Turns a graph into a program of native code."""

from schuss.compiler.program import Program

__all__ = ["Program"]
