import gc
import os
from pathlib import Path

import pytest
import torch

BCCD = Path(os.environ.get("PRUNEKIT_BCCD", Path(__file__).parents[2] / "shared" / "data" / "bccd"))


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    gc.freeze()  # each analysis collects garbage, and walking all that has been imported took longer than most tests


@pytest.fixture(autouse=True)
def _isolated(tmp_path, tmp_path_factory, monkeypatch):
    """Seeded, on one thread (the workers share the cores), and in a folder of its own."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PRUNEKIT_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def bccd():
    if not BCCD.is_dir():
        pytest.skip("needs the BCCD data set: set PRUNEKIT_BCCD to its folder")
    return BCCD
