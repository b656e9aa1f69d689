"""A series: runs of one program between which nothing else changes its state, as on the chunks of a table."""

from contextvars import ContextVar
from typing import Self

_present: ContextVar["Series | None"] = ContextVar("series", default=None)


class Series:
    """Within `with Series():`, a program that was compiled `in_series` prepares its weights only once.

    Nothing outlasts the block. Weights can be changed through NumPy or PyTorch, where no one could tell.
    """

    def __enter__(self) -> Self:
        self._runner: object = None
        self._ticket, self._token = object(), _present.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _present.reset(self._token)

    @staticmethod
    def ticket(runner: object) -> object:
        """The same object for as long as the series has had no other runner."""
        if (series := _present.get()) is None:
            return object()
        if series._runner is not runner:
            series._runner, series._ticket = runner, object()
        return series._ticket
