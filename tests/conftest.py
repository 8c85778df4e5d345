import gc
import os
from pathlib import Path

import pytest

# Two test processes share the cores, and threads that spin while they wait would starve each other.
os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")

SHARED = Path(__file__).parents[2] / "shared"
SLOW_FOLDERS = ("engine", "trainers", "tracking")


def pytest_collection_modifyitems(items):
    # The quick files come last, so that the test processes end together.
    items.sort(key=lambda item: item.path.parent.name not in SLOW_FOLDERS)
    # Every full collection of garbage would otherwise walk all the libraries that are now imported.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _own_cache_and_store(tmp_path_factory):
    os.environ["AUTOMC_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    # Or a search would depend on which tests ran before it.
    os.environ["AUTOMC_LEARN"] = "0"
    os.environ.pop("MLFLOW_TRACKING_URI", None)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the shared models and data, in ../shared")
    return SHARED
