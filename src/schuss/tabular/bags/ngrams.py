"""Texts to counts of hashed n-grams. Stored models depend on every detail of this."""

import re
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from schuss.ir.primitives import Array
from schuss.tabular.spellings import folded

_BITS = 20
BUCKETS = 1 << _BITS  # for words and their pairs, and as many again for runs of characters
_RUNS = range(2, 6)
_SPELLED_OUT = 600  # characters at a text's start. A longer one has words enough
_TOKEN = re.compile(r"[0-9a-z\u00c0-\u1fff\uac00-\ud7af]+|\S")  # any other sign or ideograph stands alone
_UNSPACED = re.compile(r"[\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff]")  # Thai, Chinese, Japanese and the like
_WORD = re.compile(r"[^\W\d]\S*")
_LEAST_WORDS, _SAMPLED_TEXTS = 2.5, 500
_ODD = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio


def is_prose(texts: Sequence[str]) -> bool:
    """Whether they have more words than names and labels do."""
    sample = texts[:: len(texts) // _SAMPLED_TEXTS + 1]
    words = sum(len(_WORD.findall(text)) + len(_UNSPACED.findall(text)) / 3 for text in sample)
    return words >= _LEAST_WORDS * len(sample)


def counts(texts: Sequence[str]) -> sparse.csr_array:
    """A row for each text. It takes about 200 bytes for each character meanwhile."""
    spaced = [" ".join(["", *_TOKEN.findall(folded(text)), ""]) for text in texts]
    signs = np.frombuffer("".join(spaced).encode("utf-32-le", "surrogatepass"), "<u4").astype(np.uint64)
    lengths = np.array(list(map(len, spaced)))
    owners = np.repeat(np.arange(len(texts)), lengths)
    places = _places(lengths)
    found = [_keys(*each, 0) for each in _words(signs, owners)]
    early = places < _SPELLED_OUT
    found += [_keys(*each, BUCKETS) for each in _runs(signs[early], owners[early])]
    keys, repeats = np.unique(np.concatenate(found), return_counts=True)
    starts = np.searchsorted(keys, np.arange(len(texts) + 1) * 2 * BUCKETS)
    parts = repeats.astype(np.float32), (keys % (2 * BUCKETS)).astype(np.int32), starts.astype(np.int32)
    return sparse.csr_array(parts, shape=(len(texts), 2 * BUCKETS))


def _places(lengths: Array) -> Array:
    """Of each item within its stretch."""
    return np.asarray(np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths))


def _words(signs: Array, owners: Array) -> list[tuple[Array, Array]]:
    """Hashes of words and of neighbouring pairs, each with its text."""
    is_space = signs == ord(" ")
    starts = np.flatnonzero(is_space[:-1] & ~is_space[1:]) + 1
    lengths = np.flatnonzero(~is_space[:-1] & is_space[1:]) + 1 - starts
    letters = _mixed(signs[~is_space] + (_places(lengths).astype(np.uint64) << np.uint64(32)))
    words, owners = _mixed(np.add.reduceat(letters, np.cumsum(lengths) - lengths)), owners[starts]
    within = owners[:-1] == owners[1:]
    return [(words, owners), ((words[:-1] * _ODD + words[1:])[within], owners[1:][within])]


def _runs(signs: Array, owners: Array) -> list[tuple[Array, Array]]:
    found, hashes = [], signs
    for length in _RUNS:
        hashes = hashes[:-1] * _ODD + signs[length - 1 :]
        within = owners[: len(hashes)] == owners[length - 1 :]
        found.append((hashes[within], owners[length - 1 :][within]))
    return found


def _mixed(hashes: Array) -> Array:
    hashes = hashes * _ODD
    return np.asarray((hashes ^ (hashes >> np.uint64(32))) * _ODD)


def _keys(hashes: Array, owners: Array, first: int) -> Array:
    buckets = (_mixed(hashes) >> np.uint64(64 - _BITS)).astype(np.int64)
    return np.asarray(owners * 2 * BUCKETS + first + buckets)
