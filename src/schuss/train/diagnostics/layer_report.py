"""What each layer does to the signal and to the gradient."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from schuss import core, nn
from schuss.core import Tensor
from schuss.core.jit import pytree
from schuss.nn.calling import check_model, float_type, in_mode
from schuss.nn.convolution import Filters
from schuss.optim.parts import square_norm
from schuss.train.data.examples import checked_examples
from schuss.train.problem import LossFunction, TrainingProblem
from schuss.train.step.full_batch import gradients
from schuss.train.step.snapshot import Snapshot

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Layer(NamedTuple):
    name: str
    kind: str
    variance: float  # of its output
    dead: float  # the fraction of its units that give one value whatever the row
    gradient_norm: float | None = None  # in its own weights, if it trains any


@dataclass(frozen=True)
class LayerReport:
    layers: list[Layer]

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    def plot(self, path: str | PathLike[str] | None = None) -> "Figure":
        """A Matplotlib figure of the three measures against depth. It is saved if `path` is given."""
        from schuss.train.diagnostics import plots

        return plots.layer_measures(self, path)

    def __repr__(self) -> str:
        titles = [f"{layer.name} {layer.kind}".strip() for layer in self.layers]
        width = max(map(len, ["layer", *titles]))
        lines = [f"{'layer':{width}}  {'variance':>9}  {'gradient':>9}  {'dead':>5}"]
        for title, layer in zip(titles, self.layers, strict=True):
            norm = "" if layer.gradient_norm is None else f"{layer.gradient_norm:.3g}"
            lines.append(f"{title:{width}}  {layer.variance:9.3g}  {norm:>9}  {layer.dead:5.0%}")
        return "\n".join(lines)


def layer_report(model: nn.Module, x: Any, y: Any, *, loss: LossFunction, rows: int = 512) -> LayerReport:
    """Each layer's output variance, dead units and gradient norm, in the order in which the layers run.

    They come from one batch in training mode, of at most `rows` rows spread over the data. The model, its
    `.grad` and the random state stay as they were.
    """
    check_model(model)
    rows = nn.options.count("layer_report", "rows", rows, least=2)
    problem = TrainingProblem(model, loss, checked_examples(x, y, float_type(model)), rows)
    meter, side_effects = _LayerMeter(model), Snapshot([*model.buffers(), core.random.current().state])
    with in_mode(model, training=True), core.enable_grad(), side_effects, ExitStack() as stack:
        for module in meter.names:
            stack.callback(module.register_forward_hook(meter.hook).remove)
        value = problem.batch_loss(problem.sample(rows))
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        found = dict(zip(weights, gradients(value, weights), strict=True))

    def norm(module: nn.Module) -> float | None:
        own = [found[weight] for weight in module.parameters(recurse=False) if weight in found]
        return math.sqrt(square_norm(own).item()) if own else None

    return LayerReport([layer._replace(gradient_norm=norm(module)) for module, layer in meter.calls])


class _LayerMeter:
    """Measures the output of every module that has weights of its own or no children."""

    def __init__(self, model: nn.Module) -> None:
        self.names = {
            module: name
            for name, module in model.named_modules()
            if list(module.parameters(recurse=False)) or not list(module.children())
        }
        self.calls: list[tuple[nn.Module, Layer]] = []
        self._unit_axis = -1

    def hook(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        output = pytree.flatten(output)[0][0]
        if not isinstance(output, Tensor) or core.tracing.active():
            return
        if isinstance(module, Filters):
            self._unit_axis = 1
        elif isinstance(module, nn.Linear | nn.Embedding):
            self._unit_axis = -1
        values = output.numpy(force=True).astype(np.float64)
        units = np.moveaxis(values, self._unit_axis, 0) if values.ndim > 1 else values.reshape(1, -1)
        with np.errstate(all="ignore"):
            dead, variance = np.mean(np.ptp(units.reshape(len(units), -1), axis=1) == 0), values.var()
        layer = Layer(self.names[module], type(module).__name__, float(variance), float(dead))
        self.calls.append((module, layer))
