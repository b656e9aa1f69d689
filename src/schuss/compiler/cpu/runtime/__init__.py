"""Loading a CPU's machine code, and running it on threads."""
