from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the real data in ../shared/data")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Networks are compiled once for the whole test run, away from the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HISTOMSI_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
