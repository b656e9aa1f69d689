"""Fits a loop nest to the caches: its blocks, the operands that it packs, and what it prefetches."""
