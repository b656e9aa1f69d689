"""The loop IR, in which a kernel is a loop nest, and its analyses."""
