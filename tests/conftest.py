import re
import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_compile_cache(tmp_path_factory):
    """Tests neither read nor fill the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCHUSS_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def samples_of(tmp_path, monkeypatch):
    """Gives a page's Python samples as one script, to run in a folder that holds only the examples' table."""
    (tmp_path / "examples").mkdir()
    shutil.copy(Path(__file__).parents[1] / "examples" / "penguins.csv", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    return lambda page: "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M))
