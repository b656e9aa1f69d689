"""Saving a run's state, and going back to it."""
