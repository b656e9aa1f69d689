"""A dictionary of bounded size."""

from collections.abc import Callable
from typing import TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


class LruCache(dict[Key, Item]):
    """Evicts the least recently used entries. Only `put` and `fetch` count as uses: `get` is `dict`'s own."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity

    def put(self, key: Key, item: Item) -> Item:
        self.pop(key, None)
        self[key] = item
        if len(self) > self.capacity:
            for oldest in list(self)[: -self.capacity]:
                self.pop(oldest, None)  # another thread, or a finaliser, may have been quicker
        return item

    def fetch(self, key: Key, make: Callable[[], Item]) -> Item:
        item = self.get(key)
        return self.put(key, make() if item is None else item)
