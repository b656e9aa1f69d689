"""Loading a GPU's code, and launching it."""
