"""`schuss info`"""

from schuss.command import options
from schuss.command.scores import rare_class
from schuss.command.terminal import say, say_json, say_table
from schuss.files import load_metadata
from schuss.tabular.features import LabelFeature
from schuss.tabular.model import TableModel
from schuss.tabular.table import counted, listed
from schuss.tabular.targets import ClassTarget, QuantileTarget


def info(model: options.Model, as_json: options.Json = False) -> None:
    """Show what a model predicts, and from which columns."""
    trained, _ = TableModel.load(model)
    target = trained.target
    classes = list(map(str, target.classes)) if isinstance(target, ClassTarget) else None
    quantiles = target.levels if isinstance(target, QuantileTarget) else None
    categories = {each.column: each.names for each in trained.features if isinstance(each, LabelFeature)}
    weights = sum(weight.numel() for weight in trained.ensemble.parameters())
    networks = trained.ensemble.design.networks
    rare = rare_class(target)
    if as_json:
        columns = trained.columns.items()
        say_json(
            {
                "target": target.column,
                "task": target.task,
                "classes": classes,
                **rare,
                "quantiles": quantiles,
                "columns": [
                    {"name": name, "kind": kind, "categories": categories.get(name)} for name, kind in columns
                ],
                "networks": networks,
                "weights": weights,
                "format_version": load_metadata(model)["version"],
            }
        )
        return
    say(f"Task: {target.task} of {target.column!r}.")
    if classes:
        say(f"Classes: {listed(classes, 10)}.")
    if rare["threshold"] is not None:
        say(f"Rare class: {rare['rare_class']!r}, flagged from a probability of {rare['threshold']:.3g}.")
    if quantiles:
        say(f"Quantiles: {', '.join(map(str, quantiles))}.")
    rows = [(name, kind, listed(categories.get(name, []))) for name, kind in trained.columns.items()]
    say_table([("column", "read as", "categories"), *rows])
    say(f"{counted(networks, 'network')}, with {counted(weights, 'weight')} in all.")
