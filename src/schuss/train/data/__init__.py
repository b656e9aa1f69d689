"""From the user's data to batches that a program can read."""
