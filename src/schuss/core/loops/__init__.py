"""`scan` and `vmap`. Both trace a function once, as the body of a loop, and share one gradient rule."""
