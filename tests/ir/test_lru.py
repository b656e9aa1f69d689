from schuss.ir.lru import LruCache


def test_the_least_recently_used_entry_goes_first():
    cache = LruCache(2)
    cache.put("a", 1)
    cache.put("b", 2)
    assert cache.fetch("a", lambda: -1) == 1
    assert cache.get("b") == 2  # which is no use of it
    assert cache.fetch("c", lambda: 3) == 3
    assert cache == {"a": 1, "c": 3}
