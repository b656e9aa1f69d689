"""Objects that count their changes, so that compiled functions need not inspect them at every call."""

from dataclasses import dataclass


@dataclass(slots=True)
class Clock:
    ticks: int = 0


clock = Clock()


class Watched:
    """Setting or deleting an attribute tells compiled functions to look at this object again."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        self._changed()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._changed()

    def _changed(self) -> None:
        clock.ticks += 1
