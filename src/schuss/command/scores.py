"""A model's score beside the baseline's, in the terminal and on the page."""

from schuss.tabular.assessment import Assessment

METRICS = {
    "accuracy": "accuracy",
    "log_loss": "log loss",
    "rmse": "RMSE",
    "mae": "MAE",
    "pinball": "pinball loss",
}


def score_table(assessment: Assessment) -> list[list[str]]:
    baseline = f"baseline ({assessment.model.target.baseline_name})"
    scores = {"model": assessment.score, baseline: assessment.baseline}
    header = ["", *(METRICS[metric] for metric in scores["model"])]
    return [header, *([name, *map(figure, score.values())] for name, score in scores.items())]


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"
