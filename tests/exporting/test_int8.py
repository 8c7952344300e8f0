import warnings
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import prunekit
from prunekit.errors import ConfigError, PrunekitWarning
from prunekit.exporting.int8.quantizer import Histogram
from tests.exporting.test_detectors import DETECTORS
from tests.exporting.test_export import SAMPLE, in_onnxruntime, pruned, run_file, stored_entry


def quantized_ops(path):
    """The kinds of op that read a quantised tensor and write one."""
    nodes = onnx.load(path).graph.node
    read = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    written = {node.input[0] for node in nodes if node.op_type == "QuantizeLinear"}
    return [node.op_type for node in nodes if read & set(node.input) and node.output[0] in written]


def test_the_layers_are_int8_and_the_stated_error_is_the_true_one():
    (net, plan), x = pruned(), torch.randn(40, 3, 6, 6)
    written = prunekit.export(net, SAMPLE, "net.onnx", int8=DataLoader(TensorDataset(x, x[:, 0, 0, 0]), batch_size=16))
    actual, expected = run_file("net.onnx", x), net.eval()(x).detach()
    assert (written.int8.samples, written.int8.layers) == (40, 5)
    assert 0 < written.int8.error < 0.05
    assert written.int8.error == pytest.approx(
        float((actual - expected).norm() / (expected - expected.mean()).norm()), rel=0.02
    )
    assert written.int8.agreement == pytest.approx(float((actual.argmax(1) == expected.argmax(1)).float().mean()))
    assert sorted(op for op in quantized_ops("net.onnx") if op != "ReduceMean") == ["Add", *["Conv"] * 4, "Gemm"]
    assert prunekit.Plan.from_dict(stored_entry("net.onnx")["plan"]) == plan
    assert [file.name for file in Path().iterdir()] == ["net.onnx"]


def test_every_batch_of_a_generator_sets_the_range():
    net, large = nn.Conv2d(3, 4, 1), torch.rand(1, 3, 9, 9) * 10
    batches = ({"image": x, "label": torch.zeros(1)} for x in [*torch.rand(70, 1, 3, 6, 6), large])
    assert prunekit.export(net, SAMPLE, "net.onnx", dynamic_size=True, int8=batches).int8.samples == 71
    torch.testing.assert_close(run_file("net.onnx", large), net(large), rtol=0, atol=0.2)


def test_a_model_that_int8_ruins_is_warned_of():
    net, x = nn.Linear(2, 1, bias=False), torch.rand(8, 2) * torch.tensor([1e4, 1])
    net.weight.data = torch.tensor([[0.0, 1.0]])
    with pytest.warns(PrunekitWarning, match="INT8 changes this model a lot"):
        assert prunekit.export(net, x[:1], "net.onnx", int8=x).int8.error > 0.5


@pytest.mark.filterwarnings("ignore:INT8 changes")
@pytest.mark.parametrize(
    "name", ["ssd", *(pytest.param(name, marks=pytest.mark.slow) for name in ("retinanet", "fcos", "faster_rcnn"))]
)
def test_a_detector_decodes_its_boxes_in_float(name):
    net, images = DETECTORS[name](), [torch.rand(3, 64, 80), torch.rand(3, 70, 50), torch.rand(3, 64, 64)]
    written = prunekit.export(net, images[:1], "net.onnx", int8=[(images, [{"boxes": torch.zeros(1, 4)}] * 3)])
    assert (written.int8.samples, written.int8.agreement > 0.3) == (3, True)
    nodes = onnx.load("net.onnx").graph.node
    maker = {name: node for node in nodes for name in node.output}
    # From the boxes that go into each NMS, back to the network: nothing on the way is rounded to 8 bits.
    todo, seen = [node.input[0] for node in nodes if node.op_type == "NonMaxSuppression"], set()
    todo += ["boxes"]
    while todo:
        if (node := maker.get(todo.pop())) and node.name not in seen and node.op_type != "Shape":
            seen.add(node.name)
            if node.op_type == "QuantizeLinear":
                assert maker[node.input[0]].op_type in ("Conv", "Gemm")
            elif node.op_type not in ("Conv", "Gemm"):
                todo += node.input
    assert written.int8.layers >= sum(isinstance(layer, nn.Conv2d) for layer in net.modules())
    assert len(in_onnxruntime("net.onnx", image=torch.rand(3, 96, 48))["boxes"])


@pytest.mark.parametrize(
    ("batches", "path", "message"),
    [
        ([SAMPLE], "m.pt2", "no ONNX file"),
        (True, "m.onnx", "takes the batches"),
        ([], "m.onnx", "holds no batch"),
        ([SAMPLE[0]], "m.onnx", r"Batch 0 .* shape \[\[3, 6, 6\]\], but the file takes"),
        ([SAMPLE.byte()], "m.onnx", "torch.uint8"),
        ([*SAMPLE.expand(70, -1, -1, -1, -1), SAMPLE / 0], "m.onnx", "Batch 70 .* NaN"),
    ],
)
def test_mistakes_are_named_and_leave_no_float_file(batches, path, message):
    with pytest.raises(ConfigError, match=message):
        prunekit.export(nn.Conv2d(3, 4, 1), SAMPLE, path, int8=batches)
    assert not list(Path().iterdir())


def test_the_error_is_over_the_outputs_spread_and_not_their_offset():
    net, x = nn.Linear(4, 1), torch.randn(64, 4)
    net.weight.data, net.bias.data = torch.full((1, 4), 0.5), torch.tensor([1013.0])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        written = prunekit.export(net, x[:1], "net.onnx", int8=[x])
    actual, expected = run_file("net.onnx", x), net(x).detach()
    assert written.int8.error == pytest.approx(
        float((actual - expected).square().mean().sqrt() / expected.std()), rel=0.05
    )


class Unbalanced(nn.Sequential):
    """One channel behind layer 4 is a thousand times the others, which one range for the tensor cannot serve."""

    def __init__(self):
        super().__init__(*(layer for _ in range(7) for layer in (nn.Linear(16, 16, bias=False), nn.ReLU())))
        with torch.no_grad():
            for layer in self[::2]:
                layer.weight.copy_(torch.eye(16) + torch.randn(16, 16) / 20)
            self[4].weight[0] *= 1000
            self[6].weight[:, 0] /= 1000

    def __getitem__(self, at):
        return list(self)[at]


def test_the_layers_that_int8_hurts_are_left_in_float_and_named():
    net, x, unseen = Unbalanced(), torch.rand(128, 16), torch.rand(200, 16)
    written = prunekit.export(net, x[:1], "net.onnx", int8=x)
    assert (written.int8.float_layers, written.int8.layers) == (["4", "6"], 5)
    assert written.int8.speedup > 0
    assert (run_file("net.onnx", unseen) - net(unseen)).norm() < 0.05 * net(unseen).norm()
    kinds = [tensor.data_type for tensor in onnx.load("net.onnx").graph.initializer if list(tensor.dims) == [16, 16]]
    assert (kinds.count(onnx.TensorProto.INT8), kinds.count(onnx.TensorProto.FLOAT)) == (5, 2)


def test_a_range_has_the_least_error_that_a_direct_search_finds():
    values, histogram = torch.distributions.Laplace(0.5, 1.0).sample([1_000_000]), Histogram()
    for part in values.chunk(3):
        histogram.add(part.numpy())

    def error(low, high):
        step = (high - low) / 255
        return float((torch.fake_quantize_per_tensor_affine(values, step, round(-low / step), 0, 255) - values).norm())

    low, high = float(values.min()), float(values.max())
    best = min(error(low * a / 10, high * b / 10) for a in range(5, 11) for b in range(5, 11))
    assert error(*histogram.best_range()) < 1.02 * best < 0.95 * error(low, high)


def test_the_bias_makes_up_for_what_rounding_the_weights_loses_on_average():
    net, x = nn.Conv2d(64, 4, 1, groups=2), torch.rand(16, 64, 4, 4)
    with torch.no_grad():
        net.weight.fill_(0.4 / 64)  # each rounds to zero, beside the largest
        net.weight[:, 0] = 1
    prunekit.export(net, x[:1], "net.onnx", int8=x)
    assert abs((run_file("net.onnx", x) - net(x)).mean()) < 0.05 * (31 * 0.4 / 64 * 0.5)
