"""`vmap`: a loop without a carry, whose body is batched as soon as it has been traced."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from schuss.core import dtypes
from schuss.core.base import wrap
from schuss.core.creation import as_tensor
from schuss.core.dispatch import cast
from schuss.core.jit import pytree
from schuss.core.loops.body import Body
from schuss.core.loops.gradient import Results
from schuss.core.shapes import cat, movedim, split
from schuss.ir.batching import Batching
from schuss.ir.graph import Node

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

_RANDOMNESS = ("error", "same", "different")
_SAMPLE_STRIDE = 0xD6E8FEB86659FD93  # odd, and unrelated to the stride between a generator's draws


class Map(Body):
    name = "vmap"

    def __init__(self, length: int, randomness: str) -> None:
        super().__init__(length)
        self.randomness = randomness

    def close(self) -> list[Node]:
        batch = self._batch = Batching(self.trace.graph, self.step)
        batch.keep_checks(self.trace.graph.nodes[self.step.number :])
        for storage, node in self.writes.items() if self.length else ():
            if batch.has_rows(node):
                raise RuntimeError(
                    f"`vmap` cannot write each sample's value to one tensor, of shape {storage.shape}, from "
                    "outside its function. Return the values instead. If a batch norm writes its running "
                    "statistics there, call `eval()`, or use a group norm."
                )
            self.trace.write(storage, batch.of(node))
        stacks, sums = ([y.node for y in group if y is not None] for group in self.outputs[1:])
        return [*map(batch.rows, stacks), *map(batch.total, sums)]

    def stacked(self, node: Node) -> Node:
        return self._batch.rows(node)

    def mirror(self) -> Body:
        return Map(self.length, self.randomness)

    def for_this_sample(self, key: Tensor) -> Tensor:
        if self.randomness == "error":
            raise RuntimeError(
                'The function of `vmap` draws random numbers. Pass `randomness="different"` to draw them for '
                'each sample, or `randomness="same"` to draw them once for all.'
            )
        if self.randomness == "same":
            return key
        stride = pow(_SAMPLE_STRIDE, 1 + self.trace.scopes.index(self), 2**64)
        return key + cast(wrap(self.trace.tracer(self.step)), dtypes.uint64) * stride

    def varies(self, x: Tensor) -> bool:
        return Batching(self.trace.graph, self.step).depends(self.trace.read(x.storage))


def vmap(
    f: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """The function that applies `f` to each sample of a batch, with one operation for each of its own.

    `in_dims` gives the axis of samples in each positional argument, and `out_dims` in each result. Either is
    one axis for all or has their structure, and None stands for no such axis. With `chunk_size`, only that
    many samples are in memory at once.
    """
    if randomness not in _RANDOMNESS:
        raise ValueError(f"`randomness` is one of {_RANDOMNESS}, not {randomness!r}.")
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"`chunk_size` is at least 1, not {chunk_size}.")
    if chunk_size is not None and randomness == "same":
        raise ValueError('Each chunk draws afresh, so `randomness="same"` cannot have a `chunk_size`.')

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytree.flatten_whole(args)
        dims = _dims(in_dims, structure, "in_dims", "arguments")
        batches = {n: _samples_first(leaves[n], dim) for n, dim in enumerate(dims) if dim is not None}
        lengths = [x.shape[0] for x in batches.values()]
        if not lengths or any(length != lengths[0] for length in lengths):
            raise ValueError(f"`vmap` needs one number of samples, but its mapped arguments have {lengths}.")
        layout: list[Any] = []  # the structure of the results, and their axes

        def chunk(*xs: Tensor) -> Sequence[Tensor | None]:
            body = Map(xs[0].shape[0], randomness)

            def sample(_: list[Tensor], rows: list[Tensor]) -> Results:
                given = dict(enumerate(leaves)) | dict(zip(batches, rows, strict=True))
                results, shape = pytree.flatten_whole(
                    f(*pytree.unflatten(structure, given.values()), **kwargs)
                )
                ys = [None if y is None else as_tensor(y) for y in results]
                layout[:] = shape, _dims(out_dims, shape, "out_dims", "results")
                if any(
                    dim is None and y is not None and body.varies(y)
                    for y, dim in zip(ys, layout[1], strict=True)
                ):
                    raise ValueError("`out_dims` is None for a result that differs from sample to sample.")
                return Results(stacks=ys)

            return body(sample, (), xs).stacks

        if chunk_size is None or lengths[0] <= chunk_size:
            ys = chunk(*batches.values())
        else:
            parts: Any = map(chunk, *(split(x, chunk_size) for x in batches.values()))
            ys = [None if part[0] is None else cat(part) for part in zip(*parts, strict=True)]
        return pytree.unflatten(layout[0], map(_samples_at, ys, layout[1]))

    return mapped


def _samples_first(leaf: Any, dim: int) -> Tensor:
    x = as_tensor(leaf)
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(
            f"`in_dims` names axis {dim} of an argument of shape {x.shape}. None leaves it whole."
        )
    return movedim(x, dim, 0)


def _samples_at(y: Tensor | None, dim: int | None) -> Tensor | None:
    if y is None:
        return None
    return y[0] if dim is None else movedim(y, 0, dim)


def _dims(dims: Any, structure: pytree.Structure, name: str, subject: str) -> list[int | None]:
    """An axis for each leaf. `dims` may stop short of the leaves, and then stands for all below."""
    if structure is None and isinstance(dims, tuple) and len(dims) == 1:
        dims = dims[0]
    is_one = dims is None or isinstance(dims, int)
    if structure is None and is_one:
        return [dims]
    _, keys, parts = structure or (None, None, ())
    if is_one:
        dims = [dims] * len(parts)
    elif isinstance(dims, dict) and keys is not None and dims.keys() == set(keys):
        dims = [dims[key] for key in keys]
    elif keys is not None or not isinstance(dims, tuple | list) or len(dims) != len(parts):
        raise ValueError(f"`{name}` has {dims!r}, which is no axis and does not match the {subject} there.")
    return [dim for pair in zip(dims, parts, strict=True) for dim in _dims(*pair, name, subject)]
