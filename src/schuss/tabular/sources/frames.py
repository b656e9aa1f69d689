"""Dataframes and arrays to tables. Numbers stay where they are, and are not copied."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from schuss.ir.primitives import Array
from schuss.tabular.sources.cells import gathered
from schuss.tabular.spellings import spell
from schuss.tabular.table import Column, Conventions, Kind, Places, Table, TableError

_CONVENTIONS = Conventions("point", in_file=False)
_MICROSECONDS_A_DAY = 86_400e6
_FEW_COLUMNS, _FULLEST = 128, 32
_FILLED = 0.05  # with this share of its cells, a matrix or a column may as well be dense


class Contents(NamedTuple):
    """A column, less its name and its place."""

    values: Array
    codes: Array | None = None
    declared: Kind | None = None
    is_duration: bool = False


def as_table(data: Any, names: Sequence[str] | None = None) -> Table:
    """Any dataframe that narwhals knows, or a matrix. It takes `names` if there is one per column."""
    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        if 0 in frame.shape:
            raise TableError(f"The dataframe has the shape {frame.shape}. It needs a row and a column.")
        own, rows = list(map(str, frame.columns)), len(frame)
        contents = list(map(_series, frame.iter_columns()))
    elif isinstance(frame, nw.LazyFrame):
        raise TypeError("The dataframe is lazy. Collect it first.")
    else:
        matrix = check_array(data, accept_sparse="csr", dtype=None, ensure_all_finite=False, input_name="X")
        matrix = matrix.toarray() if sparse.issparse(matrix) else matrix
        own, rows = [f"x{index}" for index in range(matrix.shape[1])], len(matrix)
        contents = list(map(_array, matrix.T))
    places = Places("row", range(rows))
    named = zip(names if names and len(names) == len(own) else own, contents, strict=True)
    return Table(
        [Column(name, places=places, conventions=_CONVENTIONS, **each._asdict()) for name, each in named]
    )


def is_wide(data: Any) -> bool:
    """Whether it is a sparse matrix that should stay one."""
    if not sparse.issparse(data) or data.ndim != 2 or data.shape[1] <= _FEW_COLUMNS:
        return False
    return bool(data.nnz < _FILLED * data.shape[0] * data.shape[1])


def wide_table(data: Any, names: Sequence[str] | None = None) -> Table:
    """The whole matrix as one column, after its fullest columns on their own, or those with these `names`."""
    checked = check_array(
        data, accept_sparse="csr", dtype=np.float32, ensure_all_finite="allow-nan", input_name="X"
    )
    matrix = sparse.csr_array(checked, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    if names is None:
        places, filled = np.unique(matrix.indices, return_counts=True)
        fullest = np.argsort(-filled, kind="stable")[:_FULLEST]
        places = np.sort(places[fullest[filled[fullest] >= _FILLED * matrix.shape[0]]])
    else:
        places = np.array([place_of(name) for name in names[:-1]], np.int64)
    own = as_table(matrix[:, places], [f"x{each}" for each in places]).columns if len(places) else []
    matrix.data[np.isnan(matrix.data)] = 0
    rows = Places("row", range(matrix.shape[0]))
    return Table([*own, Column("sparse matrix", matrix, None, rows, _CONVENTIONS, Kind.SPARSE)])


def place_of(name: str) -> int:
    """Of a matrix's column."""
    return int(name.removeprefix("x"))


def few_cells(data: Any, names: list[str] | None, most_rows: int) -> Array | None:
    """A short matrix, or a short dataframe with just these `names`, as objects. None for anything else."""
    if type(data) is np.ndarray:
        is_short = (
            names is None and data.ndim == 2 and data.dtype.kind in "fiu" and 0 < len(data) <= most_rows
        )
        return data.astype(object) if is_short else None
    is_pandas = nw.dependencies.is_pandas_dataframe(data)
    if not (is_pandas or nw.dependencies.is_polars_dataframe(data)) or not 0 < len(data) <= most_rows:
        return None
    if (data.columns.tolist() if is_pandas else data.columns) != names:
        return None
    cells = np.empty(data.shape, object)
    cells[:] = data.to_numpy(object) if is_pandas else data.rows()
    return cells


def some_columns(data: Any, places: list[int], names: list[str]) -> Table:
    """Of data that `few_cells` takes."""
    return as_table(nw.from_native(data, pass_through=True)[:, places], names)


def _series(series: "nw.Series[Any]") -> Contents:
    dtype = series.dtype
    if dtype.is_float() or dtype.is_integer():
        numbers = series.to_numpy()
        # A gap turns whole numbers into floats, and the longest of them would lose their last digits.
        if dtype.is_float() or not series.null_count() or not (abs(numbers) >= 2**53).any():
            return Contents(numbers)
    if dtype in (nw.Date, nw.Datetime):
        return Contents(
            series.dt.timestamp("us").to_numpy().astype(np.float64) / _MICROSECONDS_A_DAY, None, Kind.DATE
        )
    if dtype == nw.Duration:
        return _array(series.to_numpy())
    return Contents(
        *_spelled(series.to_list()), Kind.CATEGORY if dtype in (nw.Categorical, nw.Enum) else None
    )


def _array(values: Array) -> Contents:
    if values.dtype.kind in "fiu":
        return Contents(values, None, Kind.NUMBER)
    if values.dtype.kind == "m":
        return Contents(values / np.timedelta64(1, "s"), None, Kind.NUMBER, is_duration=True)
    if values.dtype.kind == "M":
        return Contents((values - np.datetime64(0, "D")) / np.timedelta64(1, "D"), None, Kind.DATE)
    return Contents(*_spelled(values.tolist()))


def _spelled(values: list[object]) -> tuple[Array, Array | None]:
    return gathered(list(map(spell, values)))
