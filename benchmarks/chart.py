"""Draws the README's chart from the table under "Step time" in docs/benchmarks.md, so the two agree."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from report import figure

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {"schuss": "#d1495b", "JAX": "#00798c", "PyTorch": "#edae49", "scikit-learn": "#8d99ae"}
BAR = 0.2  # of the room for a workload


def step_times() -> dict[str, dict[str, float]]:
    """Microseconds by workload and library. PyTorch counts at the better of eager and compiled."""
    section = (DOCS / "benchmarks.md").read_text("utf-8").split("## Step time")[1]
    table = section[section.index("| Workload") :].split("\n\n")[0]
    header, _, *rows, _ = ([cell.strip(" *`") for cell in row.split("|")[1:-1]] for row in table.splitlines())
    times: dict[str, dict[str, float]] = {}
    for workload, *cells in rows:
        for column, cell in zip(header[1:], cells, strict=True):
            if cell and (library := "PyTorch" if column == "torch.compile" else column) in COLOURS:
                known, value = times.setdefault(workload, {}), float(cell.replace(",", ""))
                known[library] = min(value, known.get(library, value))
    return times


def short(speed: float) -> str:
    return f"{speed:.2f}".lstrip("0") if speed >= 0.01 else ""


def draw(times: dict[str, dict[str, float]]) -> Figure:
    drawing = Figure(figsize=(9, 3.4), layout="constrained")
    axes = drawing.add_subplot()
    for place, (library, colour) in enumerate(COLOURS.items()):
        speeds = {
            number + (place - 1.5) * BAR: row["schuss"] / row[library]
            for number, row in enumerate(times.values())
            if library in row
        }
        bars = axes.bar(list(speeds), list(speeds.values()), BAR, color=colour, label=library)
        if library != "schuss":
            axes.bar_label(bars, list(map(short, speeds.values())), fontsize=6.5)
    axes.set_xticks(range(len(times)), [f"{name}\n{figure(row['schuss'])} µs" for name, row in times.items()])
    axes.set_xlabel("Workload, and schuss's time for a step on two cores")
    axes.set_ylabel("Training steps per second\n(schuss = 1)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params("x", length=0)
    drawing.legend(loc="outside upper center", ncols=len(COLOURS), frameon=False)
    return drawing


if __name__ == "__main__":
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):  # a small file, the same each time
        draw(step_times()).savefig(DOCS / "speed.svg", metadata={"Date": None})
