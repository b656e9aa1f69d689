"""Holding out a share of the rows."""

from dataclasses import replace

import numpy as np

from schuss.ir.primitives import Array
from schuss.nn import losses
from schuss.train.data.examples import Examples

_FEW_CLASSES = 20


def split(examples: Examples, fraction: float, seed: int, loss: object) -> tuple[Examples, Examples]:
    """The training rows and the validation rows. Each class gives its share, but never its last row."""
    total = len(examples)
    if not 0 < fraction < 1:
        raise ValueError(f"validation must be a share between 0 and 1, or a pair (x, y), not {fraction!r}.")
    if not 1 <= (held := round(fraction * total)) <= total - 2:
        raise ValueError(
            f"validation={fraction} of {total} rows leaves {held} to validate on and {total - held} to train "
            "on, which is too few. Pass validation=(x, y), or train without validation."
        )
    kept, held_out = split_rows(total, held, seed, _labels(examples.target, loss, held))
    return replace(examples, subset=kept), replace(examples, subset=held_out)


def split_rows(total: int, held: int, seed: int, labels: Array | None) -> tuple[Array, Array]:
    """The numbers of the rows to keep and of the `held` to hold out, each in order."""
    rows = np.random.default_rng(seed % 2**64).permutation(total)
    if labels is not None:
        rows = rows[np.argsort(_stratified_keys(labels[rows]), kind="stable")]
    return np.sort(rows[held:]), np.sort(rows[:held])


def _labels(target: Array, loss: object, held: int) -> Array | None:
    """Each row's class, if it has one. A quantity split by class would keep back all its rare values."""
    floats, one_each = target.dtype.kind == "f", target.size == len(target)
    if losses.builtin(loss) is None:  # a user's own does not say, so integers count if they repeat enough
        classes = one_each and not floats and len(np.unique(target)) <= max(held, _FEW_CLASSES)
        return target.ravel() if classes else None
    if not losses.is_classification(loss):
        return None
    if one_each:
        return target.ravel().round() if floats else target.ravel()
    return target.argmax(1) if floats and target.ndim == 2 else None


def _stratified_keys(labels: Array) -> Array:
    """When each row is due to be held out: the k-th of a class of n at (k + ½) / n, and its last never."""
    order = np.argsort(labels, kind="stable")
    _, starts, counts = np.unique(labels[order], return_index=True, return_counts=True)
    ranks, sizes = np.arange(len(labels)) - np.repeat(starts, counts), np.repeat(counts, counts)
    keys = np.empty(len(labels))
    keys[order] = np.where(ranks == sizes - 1, np.inf, (ranks + 0.5) / sizes)
    return keys
