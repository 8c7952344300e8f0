import pytest
import torch
from torch import nn

from prunekit.errors import ConfigError
from prunekit.program import Program
from prunekit.pruning.latency.onnx_runtime import OnnxRunner
from prunekit.utils.isolation import isolated

CPU = torch.device("cpu")


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 1000, bias=False), nn.Linear(1000, 10, bias=False)

    def forward(self, x):
        return self.second(self.first(x.exp()).sin()).cos().tanh()


def profile(net, x, device=CPU):
    weights = [key for key, weight in net.named_parameters() if weight.ndim > 1]
    with isolated():
        return OnnxRunner(net.eval(), Program.of(x), weights, device).profile()


def test_each_node_counts_for_the_layer_whose_width_it_has(clock):
    found = profile(TwoLayers(), torch.rand(1, 4))  # a node takes a microsecond for each element that it writes
    assert found.layers == pytest.approx({"": 4e-6, "first.weight": 2000e-6, "second.weight": 10e-6})
    assert found.postprocessing == pytest.approx(20e-6)


def test_fused_convolutions_are_told_apart(clock):
    net = nn.Sequential(nn.Conv2d(3, 32, 1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 64, 1, 2), nn.BatchNorm2d(64))
    layers = profile(net, torch.rand(1, 3, 10, 10)).layers
    assert (layers["0.weight"], layers["3.weight"]) == pytest.approx((32 * 100e-6, 64 * 25e-6))


def test_a_model_that_only_torch_export_can_write_is_profiled_in_torch(clock, monkeypatch):
    monkeypatch.setattr(OnnxRunner, "_traced", None)
    assert profile(TwoLayers(), torch.rand(1, 4)).layers["second.weight"] >= 10_000e-6


def test_a_device_that_onnxruntime_lacks_is_an_error(clock):
    with isolated(), pytest.raises(ConfigError, match="cannot run on mps"):
        _ = OnnxRunner(TwoLayers(), Program.of(torch.rand(1, 4)), [], torch.device("mps"))._loaded
