"""The manual's samples run, its links lead somewhere, and its reference is complete."""

import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "examples" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The samples of gpu.md run in tests/cuda.
WITH_SAMPLES = [page for page in PAGES if "```python" in page.read_text("utf-8") and page.name != "gpu.md"]
MODULES = [
    *("", ".nn", ".nn.functional", ".nn.init", ".nn.utils", ".optim", ".optim.lr_scheduler"),
    *(
        ".distributions",
        ".transforms",
        ".train",
        ".files",
        ".tabular",
        ".sklearn",
        ".linalg",
        ".special",
        ".utils.data",
    ),
]


def in_repository(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", WITH_SAMPLES, ids=in_repository)
def test_the_samples_run(page, samples_of):
    Path("samples.py").write_text(samples_of(page), "utf-8")
    ended = subprocess.run([sys.executable, "samples.py"], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr


def test_the_notebook_runs_and_its_models_learn(narrow_networks, monkeypatch):
    monkeypatch.chdir(ROOT / "examples")
    cells, names = json.loads(Path("tour.ipynb").read_text("utf-8"))["cells"], {}
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        exec("".join(cell["source"]), names)
    assert (names["logits"].argmax(1) == names["y"]).mean() > 0.9


@pytest.mark.parametrize("page", PAGES, ids=in_repository)
def test_the_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def public_names(module):
    defined = [
        name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
    ]
    return {name for name in getattr(module, "__all__", defined) if not name.startswith("_")}


@pytest.mark.parametrize("name", [f"schuss{suffix}" for suffix in MODULES])
def test_the_reference_lists_every_public_name_and_no_other(name):
    sections = (ROOT / "docs" / "reference.md").read_text("utf-8").split("\n## ")
    (section,) = [section for section in sections if section.startswith(f"`{name}`")]
    listed = {
        word for cell in re.findall(r"^\| (.*?) \|", section, re.M) for word in re.findall(r"`(\w+)", cell)
    }
    module = importlib.import_module(name)
    assert public_names(module) - listed == set()
    assert {word for word in listed if not hasattr(module, word)} == set()
