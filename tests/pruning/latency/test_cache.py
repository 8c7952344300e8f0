import pytest
import torch
from torch import nn

from prunekit import prune, trace
from prunekit.cost import timing
from prunekit.pruning.latency import Latency
from tests.pruning.latency.networks import X, chain, widths


def runs_to_measure(clock, net=None, example=X, progress=False, **options):
    net, before = net or chain(16, 16), clock.runs
    Latency(**options).measure(net, trace(net, example), progress=progress)
    return clock.runs - before


def test_a_second_pruning_times_nothing_and_makes_the_same_cut(clock):
    first, second = chain(), chain()
    prune(first, X, resource="latency")
    clock.runs, clock.launch = 0, 10**9
    prune(second, X, resource="latency")
    assert clock.runs < 10  # those that identify the model
    assert widths(second) == widths(first)


def test_another_model_input_target_or_machine_is_measured_anew(clock, monkeypatch):
    other_activation = chain(16, 16)
    other_activation[2] = nn.GELU()
    changes = [{}, {"net": other_activation}, {"example": torch.rand(1, 3, 9, 8)}, {"batch_size": 2}, {"threads": 2}]
    for change in [*changes, {"runtime": "onnxruntime"}]:
        assert runs_to_measure(clock, **change) > 10
    assert runs_to_measure(clock) < 10
    monkeypatch.setattr(timing, "cpu_name", lambda: "another")
    assert runs_to_measure(clock) > 10


@pytest.mark.parametrize(
    "damage", [lambda old: old[:20], lambda old: b"\xff\x00", lambda old: b"[]", lambda old: old.replace(b"0.", b"1.")]
)
def test_a_damaged_cache_is_measured_again_and_mended(clock, tmp_path, damage):
    first = runs_to_measure(clock)
    for path in (tmp_path / "cache").rglob("*.json"):
        path.write_bytes(damage(path.read_bytes()))
    assert runs_to_measure(clock) == first
    assert runs_to_measure(clock) < 10


def test_a_cache_that_cannot_be_written_is_harmless(clock, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert runs_to_measure(clock) == runs_to_measure(clock) > 10


def test_measuring_shows_its_progress_if_asked(clock, capsys):
    runs_to_measure(clock)
    assert not capsys.readouterr().err
    runs_to_measure(clock, progress=True, threads=2)
    assert "Measuring latency" in capsys.readouterr().err
