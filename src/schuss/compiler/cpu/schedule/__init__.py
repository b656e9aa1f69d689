"""Scheduling for a CPU: layouts, threads, tiles and memory."""
