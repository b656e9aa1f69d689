import pytest


@pytest.fixture(scope="session", autouse=True)
def private_compile_cache(tmp_path_factory):
    """Tests neither read nor fill the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCHUSS_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
