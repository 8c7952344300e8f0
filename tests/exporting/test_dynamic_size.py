from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import prunekit
from prunekit.errors import ExportError
from tests.exporting.test_export import SAMPLE, in_onnxruntime, pruned, run_file


class UNet(nn.Module):
    """Takes only multiples of 8."""

    def __init__(self):
        super().__init__()
        self.down, self.out = nn.Conv2d(3, 4, 3, 8, 1), nn.Conv2d(7, 2, 1)

    def forward(self, x):
        return self.out(torch.cat([x, F.interpolate(self.down(x), scale_factor=8)], dim=1))


class Masked(nn.Conv2d):
    def forward(self, image, mask, tokens):
        return (super().forward(image) * mask[:, None]).mean((2, 3)) + tokens.mean(1)


class SizeInPython(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) / (2 if x.shape[-1] > 8 else 1)


@pytest.mark.parametrize("path", ["net.onnx", pytest.param("net.pt2", marks=pytest.mark.slow)])
def test_the_file_takes_any_batch_height_and_width(path):
    net, x = pruned()[0].eval(), torch.randn(3, 3, 17, 10)
    written = prunekit.export(net, SAMPLE, path, dynamic_size=True)
    assert (written.inputs, written.checked) == ({"input": ["batch", 3, "input_height", "input_width"]}, 6)
    torch.testing.assert_close(run_file(path, x), net(x), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("path", "side"),
    [("net.pt2", 24), pytest.param("net.onnx", 8, marks=pytest.mark.slow)],
)
def test_a_model_that_needs_multiples_of_its_stride(path, side):
    net, x = UNet(), torch.randn(2, 3, 40, 16)
    prunekit.export(net, torch.rand(1, 3, side, side), path, dynamic_size=True)
    torch.testing.assert_close(run_file(path, x), net(x), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_a_mask_follows_its_image_and_tokens_do_not():
    def inputs(*size):
        return {"image": torch.rand(2, 3, *size), "mask": torch.rand(2, *size) > 0.5, "tokens": torch.rand(2, 5, 4)}

    net, other = Masked(3, 4, 1), inputs(9, 13)
    assert prunekit.export(net, inputs(8, 8), "net.onnx", dynamic_size=True).inputs["tokens"] == ["batch", 5, 4]
    torch.testing.assert_close(in_onnxruntime("net.onnx", **other)["output"], net(**other))


@pytest.mark.parametrize(
    ("net", "example", "path", "message"),
    [
        (nn.Sequential(nn.Flatten(), nn.Linear(108, 2)), SAMPLE, "m.onnx", "itself runs at hardly any size but 6x6"),
        (nn.Linear(4, 2), torch.zeros(1, 4), "m.onnx", "holds no image"),
        (SizeInPython(3, 2, 1), torch.rand(1, 3, 8, 8), "m.pt2", "with a free height and width.*or a fixed size"),
        pytest.param(SizeInPython(3, 2, 1), torch.rand(1, 3, 8, 8), "m.onnx", "disagrees", marks=pytest.mark.slow),
    ],
)
def test_a_size_that_cannot_be_free_is_an_error_and_never_a_fixed_file(net, example, path, message):
    with pytest.raises(ExportError, match=message):
        prunekit.export(net, example, path, dynamic_size=True)
    assert not list(Path().iterdir())


class PoolsLargeImages(nn.Conv2d):
    def forward(self, x):
        return super().forward(F.avg_pool2d(x, 2) if x.shape[-1] > 64 else x)


@pytest.mark.parametrize(("path", "side"), [("net.onnx", 16), ("net.pt2", 16), ("net.onnx", 200)])
def test_a_branch_far_from_the_examples_size_is_an_error(path, side):
    with pytest.raises(ExportError, match="free height and width"):
        prunekit.export(PoolsLargeImages(3, 4, 1), torch.rand(1, 3, side, side), path, dynamic_size=True)
    assert not Path(path).exists()
