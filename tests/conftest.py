import gc
import importlib.metadata
import re
import shutil
from pathlib import Path

import pytest
from interpreter import Interpreted
from packaging.version import Version

import schuss
from schuss.compiler import Program

# A new Python has neither for its first months.
OPTIONAL_ORACLES = "torch", "onnxruntime"

# Before 1.9, scikit-learn's own networks lack features or fixes that ours are held against.
if Version(importlib.metadata.version("scikit-learn")) < Version("1.9"):
    collect_ignore = ["sklearn/test_sklearn_agreement.py"]


def skipped_without_oracle(report, path):
    missing = re.search(
        rf"No module named '({'|'.join(OPTIONAL_ORACLES)})'", report.longreprtext + report.capstderr
    )
    if report.failed and missing:
        report.outcome, report.longrepr = "skipped", (str(path), 0, f"needs {missing[1]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imported libraries and the tests live to the end, so the collector need not search them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return skipped_without_oracle((yield), collector.path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return skipped_without_oracle((yield), item.path)


@pytest.fixture(scope="session", autouse=True)
def private_compile_cache(tmp_path_factory):
    """Tests neither read nor fill the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCHUSS_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def numpy_reference():
    """Eager code is what compiled code is held against, so it stays on NumPy however often it runs."""
    schuss.set_eager_compilation(False)


@pytest.fixture
def interpreted(monkeypatch):
    """Programs run on NumPy, for tests that would otherwise spend their time in LLVM."""
    monkeypatch.setitem(Program.back_ends, "cpu", lambda: Interpreted)


@pytest.fixture
def narrow_networks(monkeypatch):
    """Tables get small networks and no other members, for tests that are not about how well those learn."""
    monkeypatch.setattr("schuss.tabular.recipe._HIDDEN", [32])
    monkeypatch.setattr("schuss.tabular.recipe._STEPS", 16)
    monkeypatch.setattr("schuss.tabular.members.training._MOST_OUTPUTS", 0)


@pytest.fixture
def samples_of(tmp_path, monkeypatch):
    """Gives a page's Python samples as one script, to run in a folder that holds only the examples' table."""
    (tmp_path / "examples").mkdir()
    shutil.copy(Path(__file__).parents[1] / "examples" / "penguins.csv", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    return lambda page: "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M))
