import warnings

import pytest

from prunekit import PrunekitWarning
from tests.pruning.latency.fake_clock import FakeClock


@pytest.fixture
def clock(monkeypatch, tmp_path):
    monkeypatch.setenv("PRUNEKIT_CACHE", str(tmp_path / "cache"))
    warnings.simplefilter("error", PrunekitWarning)
    warnings.filterwarnings("ignore", "Some groups have lost")
    return FakeClock().install(monkeypatch)
