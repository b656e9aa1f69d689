"""Scheduling for a GPU: blocks, threads and launches."""
