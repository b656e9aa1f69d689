"""A model's scores beside the baseline's, in the terminal and on the page."""

from collections.abc import Sequence

from schuss.tabular.assessment import Assessment
from schuss.tabular.intervals import LEVEL
from schuss.tabular.table import counted
from schuss.tabular.targets import ClassTarget, CountTarget, Target

METRICS = {
    "accuracy": "accuracy",
    "log_loss": "log loss",
    "auc": "AUC",
    "precision": "precision",
    "recall": "recall",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "pinball": "pinball loss",
    "deviance": "deviance",
}


def score_table(assessment: Assessment) -> list[list[str]]:
    score, baseline, interval = assessment.score, assessment.baseline, assessment.interval
    baseline |= {"r2": round(baseline["r2"], 3) + 0.0} if "r2" in baseline else {}  # not -3.24e-06
    ranges = [" to ".join(map(figure, interval.get(metric, ()))) for metric in score]
    return [
        ["", *(METRICS[metric] for metric in score)],
        ["model", *map(figure, score.values())],
        *([[f"{LEVEL:.0%} interval", *ranges]] if interval else []),
        [f"baseline ({assessment.target.baseline_name})", *map(figure, baseline.values())],
    ]


def scored_rows(assessment: Assessment) -> str:
    noun = "row" if assessment.weights is None else "weighted row"
    if assessment.held_out is None:
        return counted(len(assessment.truth), noun)
    return f"{counted(len(assessment.truth), f'held-out {noun}')} {assessment.held_out.description}"


def loss_name(target: Target) -> str:
    if isinstance(target, CountTarget):
        return "poisson" if target.power == 1 else "tweedie"
    return {"rmse": "squared_error"}.get(target.main_loss, target.main_loss)


def rare_class(target: Target) -> dict[str, str | float | None]:
    """For JSON: what precision and recall refer to."""
    if not isinstance(target, ClassTarget) or not target.has_rare_class:
        return {"rare_class": None, "threshold": None}
    return {"rare_class": str(target.classes[target.rarest]), "threshold": target.threshold}


def remarks(assessment: Assessment, giveaways: Sequence[str] = ()) -> list[str]:
    """What a reader must know to take the score rightly."""
    target, lines = assessment.target, []
    if isinstance(target, ClassTarget):
        rarest = str(target.classes[target.rarest])
        if (only := assessment.only_class) is not None:
            lines.append(
                f"The model predicts only one class, {only!r}, for these rows. Use its probabilities."
            )
        if target.threshold is not None and "recall" in assessment.score:
            lines.append(
                f"AUC, precision and recall are for the rare class {rarest!r}. The last two flag a row from "
                f"a probability of {figure(target.threshold)}, the threshold with the best F1 out of fold."
            )
        elif "auc" in assessment.score and target.outputs > 2:
            lines.append(f"AUC is for the rare class {rarest!r}.")
        if target.class_weights:
            lines.append("The class weights shift the probabilities on purpose, and so raise the log loss.")
    if isinstance(target, CountTarget):
        family = "Poisson's" if target.power == 1 else f"Tweedie's with the power {target.power:g}"
        total, predicted = map(figure, assessment.totals)
        lines.append(
            f"The deviance is {family}. These rows total {total}, and their predictions {predicted}."
        )
    lines += [
        f"Column {name!r} alone gives the answer away. If it is not known at the time of a prediction, "
        f"pass --column {f'{name}=ignore'!r}."
        for name in giveaways
    ]
    return lines


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"
