"""Copies that give products their operands in better layouts than the inputs have."""
