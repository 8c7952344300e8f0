import copy
import random
import re

import numpy as np
import pytest
import timm
import torch
from torch import nn

from prunekit import PrunekitWarning, prune, trace
from prunekit.errors import BudgetError, ConfigError
from prunekit.pruning.latency import Latency
from tests.pruning.latency.networks import Detector, X, chain, widths


def share_after(clock, net, example=X, **options):
    dense = clock.seconds(net, example)
    prune(net, example, **{"keep": 0.5, "resource": "latency", **options})
    return clock.seconds(net, example) / dense


def cost_of(net, latency=None, example=X):
    analysis, latency = trace(net, example), latency or Latency()
    return latency.cost_function(analysis, latency.measure(net, analysis, progress=False))


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime"])
def test_half_the_budget_is_half_the_time_where_half_the_flops_is_not(clock, runtime):
    clock.launch = 20_000
    assert share_after(clock, chain(), resource="flops") > 0.6
    assert 0.45 <= share_after(clock, chain(), resource=Latency(runtime)) <= 0.5


def test_widths_that_are_chosen_from_data_meet_the_budget(clock):
    clock.unprofiled = lambda net: 5e5 * (sum(widths(net)) / 224) ** 0.5
    assert 0.45 <= share_after(clock, chain(), data=[torch.rand(16, 3, 8, 8) for _ in range(2)]) <= 0.5


def test_a_transformer_meets_its_budget(clock):
    net = timm.create_model("vit_tiny_patch16_224", img_size=32, embed_dim=64, num_heads=4, depth=1, num_classes=4)
    assert 0.45 <= share_after(clock, net, torch.rand(1, 3, 32, 32), keep=0.5) <= 0.5


@pytest.mark.parametrize("step", [1, 16, 32])
def test_cost_is_the_true_time_at_widths_that_were_never_timed(clock, step):
    clock.step = step
    cost = cost_of(chain(128, 96, 128))
    for sizes in [(128, 96, 128), (24, 88, 40), (120, 16, 72), (56, 56, 104)]:
        assert cost(np.array([*sizes, 4])) == pytest.approx(clock.seconds(chain(*sizes), X), rel=0.01)


def test_cost_never_rises_as_a_group_narrows_however_noisy_the_machine(clock):
    clock.jitter, clock.launch = 5, 50_000
    with pytest.warns(PrunekitWarning, match="too noisy"):
        cost = cost_of(chain())
    for counts in np.random.default_rng(0).integers(2, 65, (100, 4)):
        assert all(cost(counts - less) <= cost(counts) for less in np.eye(4, dtype=int))


def test_channels_that_save_no_time_are_kept(clock):
    clock.step, clock.elementwise, net = 32, 0, chain(128, 192, 128, 160)
    assert share_after(clock, net) <= 0.5
    assert all(width % 32 == 0 for width in widths(net)[:-1])  # the last also feeds a linear layer


@pytest.mark.parametrize("power", [0.25, 4])
def test_timing_the_whole_model_corrects_a_table_that_is_off_either_way(clock, power):
    clock.unprofiled = lambda net: 2e6 * ((sum(widths(net)) - 24) / 424) ** power
    assert 0.46 <= share_after(clock, chain(128, 192, 128)) <= 0.5


def test_a_budget_that_no_correction_meets_gives_a_warning(clock):
    clock.unprofiled = lambda net: 1e9 * (widths(net) != [8, 8, 8])
    with pytest.warns(PrunekitWarning, match=r"After 8 timings .* still takes (99\.\d|100\.0)%"):
        prune(chain(512, 512, 512), X[..., :1, :1], keep=0.5, resource="latency")


def test_post_processing_counts_as_in_the_dense_model_though_a_fresh_cut_finds_nothing(clock):
    net = Detector()
    dense = clock.seconds(net, [X[0]])
    prune(net, [X[0]], keep=0.5, resource="latency")
    assert len(net([X[0]])) == 0
    net.threshold = 0  # as fine-tuning would
    assert 0.45 <= clock.seconds(net, [X[0]]) / dense <= 0.5


@pytest.mark.parametrize(("options", "floor"), [({}, (8, 8, 8)), ({"min_group_keep": 0.5}, (32, 48, 32))])
def test_a_speed_out_of_reach_is_an_error_with_the_true_best(clock, options, floor):
    clock.unprofiled, net = lambda net: 2e6, chain()
    with pytest.raises(BudgetError, match=r"keep=0\.5 cannot be reached.*% of the latency") as error:
        prune(net, X, keep=0.5, resource="latency", **options)
    best = float(re.search(r"has ([\d.]+)%", str(error.value))[1]) / 100
    assert best == pytest.approx(clock.seconds(chain(*floor), X) / clock.seconds(chain(), X), abs=0.002)
    assert widths(net) == [64, 96, 64]


def test_a_second_pruning_is_a_share_of_the_model_that_it_was_given(clock):
    net = chain(128, 192, 128)
    prune(net, X, keep=0.5)
    assert 0.45 <= share_after(clock, net) <= 0.5


@pytest.mark.parametrize(("net", "example"), [(chain, X.repeat(2, 1, 1, 1)), (Detector, [X[0], X[0]])])
def test_the_batch_size_and_threads_are_the_targets(clock, net, example):
    cost = cost_of(net(), Latency(batch_size=3, threads=2), example)
    assert (clock.batches, clock.threads, torch.get_num_threads()) == ({3}, {2}, 1)
    three = [X[0]] * 3 if net is Detector else X.repeat(3, 1, 1, 1)
    assert cost(np.array([64, 96, 64, 4])) == pytest.approx(clock.seconds(net(), three), rel=0.01)


def test_an_input_without_a_batch_axis_cannot_be_batched(clock):
    net = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
    with pytest.raises(ConfigError, match=r"batch_size=4\) cannot repeat the input of shape \[\[4\]\]"):
        prune(net, torch.zeros(4), resource=Latency(batch_size=4))


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime"])
def test_measuring_leaves_the_model_and_the_generators_alone(clock, runtime):
    net = chain(16, 16).bfloat16().train()
    before, generators = copy.deepcopy(net.state_dict()), (torch.get_rng_state(), random.getstate())
    cost_of(net, Latency(runtime))
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in net.modules())
    assert torch.equal(torch.get_rng_state(), generators[0])
    assert random.getstate() == generators[1]


def test_noise_gives_a_warning_with_the_spread_and_is_not_cached(clock, tmp_path):
    clock.jitter, clock.launch = 3, 100_000
    with pytest.warns(PrunekitWarning, match=r"too noisy to trust.*quartiles of \d+% and \d+%"):
        cost_of(chain())
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runtime": "onnx"}, "Choose one of 'torch', 'onnxruntime'"),
        ({"device": "gpu"}, "device='gpu' is not a device"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"threads": 1.5}, "threads=1.5"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(ConfigError, match=message):
        Latency(**options)


def test_a_device_that_is_not_here_is_an_error(clock):
    with pytest.raises(ConfigError, match="torch sees no cuda:99 here"):
        prune(chain(), X, resource=Latency(device="cuda:99"))


@pytest.mark.gpu
def test_a_gpu_has_finished_its_work_whenever_the_clock_is_read(monkeypatch, tmp_path):
    from prunekit.cost import timing

    readings = []

    class Time:
        @staticmethod
        def perf_counter():
            readings.append(torch.cuda.current_stream().query())
            return float(len(readings))

    monkeypatch.setenv("PRUNEKIT_CACHE", str(tmp_path))
    monkeypatch.setattr(timing, "time", Time)
    net = chain(256, 256)
    cost_of(net, Latency(device="cuda", batch_size=64), torch.rand(1, 3, 64, 64))
    assert readings
    assert all(readings)
    assert next(net.parameters()).is_cpu
