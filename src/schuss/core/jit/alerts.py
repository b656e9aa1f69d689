"""The warnings about compiled functions. They are public, and the code that gives them loads on first use."""


class SlowCompileWarning(UserWarning):
    """A compiled function gives the right results, but does slow work at every call."""


class StaleTraceWarning(RuntimeWarning):
    """Compiled code has changed in a way that no guard saw, so earlier results may be of the old code."""
