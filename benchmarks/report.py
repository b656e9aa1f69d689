"""Figures as Markdown tables."""

import json
import statistics
import sys

Figures = dict[str, float]  # by runner


def figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def print_table(title: str, rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(f"\n### {title}\n")
    for row in [rows[0], ["-" * width for width in widths], *rows[1:]]:
        print("|", " | ".join(map(str.ljust, row, widths)), "|", flush=True)


def announce(suite: str, workload: str, figures: Figures) -> None:
    """One line of JSON on standard error, as soon as a workload has been measured."""
    rounded = {runner: float(f"{value:.4g}") for runner, value in figures.items()}
    print(json.dumps({"suite": suite, "workload": workload, "figures": rounded}), file=sys.stderr)


def lead(figures: Figures, ours: str, peers: list[str]) -> float | None:
    """The best peer's figure over ours, where less is better."""
    theirs = [figures[peer] for peer in peers if peer in figures]
    return min(theirs) / figures[ours] if theirs and ours in figures else None


def print_leads(title: str, results: dict[str, Figures], ours: str, rivals: dict[str, list[str]]) -> None:
    """A column for each runner, then one with our lead over each group of `rivals`."""
    runners = list(dict.fromkeys([ours, *(runner for figures in results.values() for runner in figures)]))
    rows = [
        [name, *(figure(figures.get(runner)) for runner in runners)]
        for name, figures in [*results.items(), ("Geometric mean", {})]
    ]
    for peers in rivals.values():
        leads = [lead(figures, ours, peers) for figures in results.values()]
        mean = statistics.geometric_mean(leads) if all(leads) else None
        for row, ratio in zip(rows, [*leads, mean], strict=True):
            row.append(f"{ratio:.2f}x" if ratio else "")
    print_table(title, [["Workload", *runners, *rivals], *rows])
