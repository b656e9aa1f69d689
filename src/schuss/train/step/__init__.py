"""The training step, and running it over an epoch."""
