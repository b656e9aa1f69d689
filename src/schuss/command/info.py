"""`schuss info`"""

from collections import Counter
from typing import Any

from schuss.command import options
from schuss.command.scores import loss_name, rare_class
from schuss.command.terminal import by_target, say, say_json, say_table
from schuss.files import load_metadata
from schuss.tabular.features import LabelFeature
from schuss.tabular.model import TableModel
from schuss.tabular.table import counted, listed
from schuss.tabular.targets import ClassTarget, QuantileTarget, Target


def info(model: options.Model, as_json: options.Json = False) -> None:
    """Show what a model predicts, and from which columns."""
    trained, _ = TableModel.load(model)
    targets = list(map(_described, trained.targets))
    categories = {each.column: each.names for each in trained.features if isinstance(each, LabelFeature)}
    weights = sum(weight.numel() for weight in trained.ensemble.parameters())
    networks, importances = trained.ensemble.design.networks, trained.importance_by_column
    if as_json:
        columns = [
            {
                "name": name,
                "kind": kind,
                "categories": categories.get(name),
                "importance": importances.get(name),
            }
            for name, kind in trained.columns.items()
        ]
        version = load_metadata(model)["version"]
        sizes = {"networks": networks, "weights": weights, "format_version": version}
        say_json(by_target(targets) | {"columns": columns} | sizes)
        return
    for each in targets:
        say(f"Task: {each['task']} of {each['target']!r}. Loss: {each['loss']}.")
        if each["classes"]:
            say(f"Classes: {listed(each['classes'], 10)}.")
        if each["threshold"] is not None:
            say(f"Rare class: {each['rare_class']!r}, flagged from a probability of {each['threshold']:.3g}.")
        if each["quantiles"]:
            say(f"Quantiles: {', '.join(map(str, each['quantiles']))}.")
    rows = [(name, kind, listed(categories.get(name, []))) for name, kind in trained.columns.items()]
    say_table([("column", "read as", "categories"), *rows])
    if foremost := Counter(importances).most_common(10):
        say(f"Importance: {', '.join(f'{name!r} {share:.0%}' for name, share in foremost)}.")
    say(f"{counted(networks, 'network')}, with {counted(weights, 'weight')} in all.")


def _described(target: Target) -> dict[str, Any]:
    return {
        "target": target.column,
        "task": target.task,
        "loss": loss_name(target),
        "classes": list(map(str, target.classes)) if isinstance(target, ClassTarget) else None,
        **rare_class(target),
        "quantiles": target.levels if isinstance(target, QuantileTarget) else None,
    }
