import json
from pathlib import Path

import pytest
import torch

from benchmarks import pages
from benchmarks.speed import memory, training
from benchmarks.speed.setting import Setting, Training
from benchmarks.speed.turns import PausedFit, compared, pooled

TINY = Setting().shrunk()


def test_the_hand_written_loss_trains_as_the_callback_does_and_a_turn_is_one_step():
    def gradients(kind, *callbacks):
        module = kind(TINY.network("resnet18"))
        with PausedFit(TINY, module, "resnet18", *callbacks) as fit:
            fit()
            fit()
            assert module.global_step == 2
        return [parameter.grad for parameter in module.net.parameters()]

    by_hand = gradients(training.DistilledByHand)
    torch.testing.assert_close(gradients(Training, training.distiller()), by_hand, rtol=1e-3, atol=1e-5)
    assert not torch.allclose(gradients(Training)[0], by_hand[0], rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_peak_memory_sees_what_a_callback_holds():
    class Hoard(memory.pl.Callback):
        def on_train_batch_end(self, *args):
            self.held = getattr(self, "held", None) or [torch.zeros(10**6)]

    assert memory._peaks(TINY, "any", Hoard())[1] - memory._peaks(TINY, "any")[1] == pytest.approx(4e6, rel=0.01)


@pytest.mark.slow
def test_an_interrupted_run_continues_and_fills_the_page(monkeypatch):
    pytest.importorskip("torch_pruning")
    from benchmarks.speed import __main__ as speed

    def first(setting):
        calls.append("first")
        return {"scoring/resnet50": {"ratio": 1.2, "low": 1.1, "high": 1.3, "rounds": 9}}

    def second(setting):
        calls.append("second")
        if calls.count("second") == 1:
            raise KeyboardInterrupt
        return {"inference/torch/dense": {"ratio": 1.8, "low": 1.6, "high": 1.9, "rounds": 9}}

    calls, page = [], Path("speed.md")
    page.write_text("top\n<!-- speed -->\nstale\n<!-- /speed -->\nbottom\n")
    monkeypatch.setattr(pages, "PAGE", page)
    for name, value in {"MEASUREMENTS": {"a": first, "b": second}, "RESULTS": Path("results")}.items():
        monkeypatch.setattr(speed, name, value)
    with pytest.raises(KeyboardInterrupt):
        speed.main([])
    speed.main([])
    speed.main(["--only", "b"])
    assert calls == ["first", "second", "second", "second"]
    assert len(json.loads(Path("results/speed-cpu-fp32.json").read_text())["results"]) == 2
    text = page.read_text()
    assert "| 1.200x | 1.100 to 1.300 | 9 |" in text
    assert "| 1.800x | 1.600 to 1.900 | 9 |" in text
    assert "No GPU figure has been measured" in text
    assert (text[:4], text[-7:], "stale" in text) == ("top\n", "bottom\n", False)


def test_a_ratio_pairs_the_times_of_one_round():
    found = compared([2, 9, 4, 6, 40], [2, 3, 2, 1, 10])
    assert (found["ratio"], found["low"], found["high"]) == (3, 2, 4)


def test_pooled_ratio_is_the_median_over_the_rounds_of_all_pairs():
    pairs, asked = iter([([2, 4], [2, 2]), ([9, 12], [3, 3]), ([5], [1])]), []

    def measure(setting, model, seconds):
        asked.append(seconds)
        return {"step": compared(*next(pairs))}

    found = pooled(measure, "any", 30, Setting(pairs=3))["step"]
    assert (found["ratio"], found["low"], found["high"], found["rounds"]) == (3, 2, 4, 5)
    assert asked == [10, 10, 10]


def test_the_wiring_check_is_measured_on_a_toy():
    assert training.wiring_check(TINY)["wiring"]["rounds"] > 0
