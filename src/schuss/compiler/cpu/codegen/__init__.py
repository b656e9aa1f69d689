"""LLVM IR for a scheduled step on a CPU."""
