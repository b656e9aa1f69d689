"""Writing LLVM IR for any target, and turning it into machine code."""
