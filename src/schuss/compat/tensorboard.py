"""`schuss.utils.tensorboard`: tensorboardX's writer, which is handed arrays in place of tensors."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from schuss.core import Tensor

try:
    import tensorboardX
except ModuleNotFoundError as error:
    raise ImportError('SummaryWriter needs an extra: `pip install "schuss[tensorboard]"`.') from error

__all__ = ["SummaryWriter"]


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.numpy(force=True) if isinstance(value, Tensor) else value


def _taking_tensors(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def converting(*args: Any, **kwargs: Any) -> Any:
        return method(*map(_plain, args), **_plain(kwargs))

    return converting


class SummaryWriter(tensorboardX.SummaryWriter):  # type: ignore[misc]
    """Writes event files for TensorBoard."""

    def __init__(self, log_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(log_dir and str(log_dir), *args, **kwargs)
        self.log_dir: str = self.logdir

    def get_logdir(self) -> str:
        return self.log_dir

    def add_graph(self, *args: object, **kwargs: object) -> None:
        warnings.warn("add_graph writes nothing. Use `schuss.summary` or `schuss.to_dot`.", stacklevel=2)


for _name, _method in vars(tensorboardX.SummaryWriter).items():
    if _name.startswith("add_") and _name not in vars(SummaryWriter):
        setattr(SummaryWriter, _name, _taking_tensors(_method))
