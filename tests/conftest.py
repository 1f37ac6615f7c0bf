import os
import sys
from pathlib import Path

import pytest

from fedmm_audit.cache import Cache

# huggingface_hub reads this on import, and its HTTP client overflows on a timeout of weeks.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"


@pytest.fixture(autouse=True, scope="session")
def _private_default_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("default-cache")))
        yield


@pytest.fixture(autouse=True)
def _same_draws_whichever_test_came_before():
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture
def cache(tmp_path):
    return Cache.from_root(tmp_path / "cache")


@pytest.fixture(scope="session")
def real_data():
    """Finds a real dataset's folder by name, or skips the test."""
    default = Path(__file__).parents[2] / "shared" / "data"
    root = Path(os.environ.get("FEDMM_AUDIT_TEST_DATA", default))

    def find(name):
        if not (root / name).exists():
            pytest.skip(f"{name} is not in {root}; set FEDMM_AUDIT_TEST_DATA")
        return root / name

    return find
