"""Linear algebra on matrices, and on batches of them."""
