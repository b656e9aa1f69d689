"""What every other layer speaks of: primitives, graphs of them, and the memory that they read."""
