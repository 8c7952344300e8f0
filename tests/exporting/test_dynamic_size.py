import traceback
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
def test_a_mask_follows_its_image_and_tokens_have_their_own_length():
    def inputs(tokens, *size):
        mask = torch.rand(2, *size) > 0.5
        return {"image": torch.rand(2, 3, *size), "mask": mask, "tokens": torch.rand(2, tokens, 4)}

    net, other = Masked(3, 4, 1), inputs(11, 9, 13)
    written = prunekit.export(net, inputs(8, 8, 8), "net.onnx", dynamic_size=True)
    assert written.inputs["mask"] == ["batch", "image_height", "image_width"]
    assert written.inputs["tokens"] == ["batch", "tokens_length", 4]
    torch.testing.assert_close(in_onnxruntime("net.onnx", **other)["output"], net(**other))


@pytest.mark.parametrize(
    ("net", "example", "path", "message"),
    [
        (nn.Sequential(nn.Flatten(), nn.Linear(108, 2)), SAMPLE, "m.onnx", "itself runs at hardly any size but 3x6x6"),
        (nn.Linear(4, 2), torch.zeros(1, 4), "m.onnx", "hardly any size but 4"),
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


class Then(nn.Conv2d):
    def __init__(self, then):
        super().__init__(3, 4, 1)
        self.then = then

    def forward(self, x):
        return self.then(super().forward(x))


BRANCHES = {
    "argument": lambda y: F.softmax(y * (2 if y.shape[-1] > 100 else 1), 1),
    "area": lambda y: y + (1 if y.shape[-1] * y.shape[-2] > 90_000 else 0),
    "one width": lambda y: y.flip(1) if y.shape[-1] == 77 else y,
    "one row": lambda y: y.flip(1) if y.shape[-2] == 1 else y,
    "gradual": lambda y: y * (y.shape[-1] / 3000 if y.shape[-1] > 3000 else 1),
}


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("argument", "m.onnx"),
        *((name, "m.pt2") for name in BRANCHES),
        *(pytest.param(name, "m.onnx", marks=pytest.mark.slow) for name in list(BRANCHES)[1:]),
    ],
)
def test_a_branch_that_changes_only_values_is_an_error_that_names_it(name, path):
    with pytest.raises(ExportError, match=r"disagrees.*holds only where.*input_(height|width)"):
        prunekit.export(Then(BRANCHES[name]), torch.rand(1, 3, 16, 16), path, dynamic_size=True)
    assert not Path(path).exists()


def test_a_branch_that_only_skips_needless_work_is_no_error():
    def pad_to_four(y):
        missing = -y.shape[-1] % 4
        return F.pad(y, (0, missing)) if missing else y

    net = Then(pad_to_four)
    prunekit.export(net, torch.rand(1, 3, 16, 16), "m.onnx", dynamic_size=True)
    for x in (torch.rand(2, 3, 5, 40), torch.rand(1, 3, 9, 7)):
        torch.testing.assert_close(run_file("m.onnx", x), net(x))


@pytest.mark.parametrize("factor", [1, 2])
def test_a_program_takes_the_one_size_with_a_short_cut_if_that_changes_nothing(factor):
    class Positions(nn.Conv2d):
        def forward(self, x):
            x, table = super().forward(x), torch.arange(64.0).view(1, 1, 8, 8)
            is_usual = x.shape[2] * x.shape[3] == 64 and x.shape[2] == x.shape[3]
            return x + (factor * table if is_usual else F.interpolate(table, x.shape[2:], mode="bilinear"))

    model, usual = Positions(3, 4, 1), torch.rand(2, 3, 8, 8)
    if factor == 2:
        with pytest.raises(ExportError, match="disagrees"):
            prunekit.export(model, usual, "model.pt2", dynamic_size=True)
        return
    prunekit.export(model, usual, "model.pt2", dynamic_size=True)
    for x in (usual, torch.rand(3, 3, 5, 20)):
        torch.testing.assert_close(torch.export.load("model.pt2").module()(x), model(x))


def test_a_file_refuses_the_sizes_beyond_a_branch_that_is_too_far_to_try():
    net = Then(lambda y: y[..., None].expand(-1, -1, -1, -1, 2048).mean(-1) * (2 if y.shape[-1] > 2000 else 1))
    assert prunekit.export(net, torch.rand(1, 3, 4, 4), "m.onnx", dynamic_size=True).limits == {"input_width": 2000}
    torch.testing.assert_close(run_file("m.onnx", x := torch.rand(1, 3, 1, 2000)), net(x), rtol=1e-4, atol=1e-4)
    with pytest.raises(Exception, match="input_width_must_not_exceed_2000"):
        run_file("m.onnx", torch.rand(1, 3, 1, 2001))


def test_adaptive_pooling_takes_any_size():
    net = Then(lambda y: torch.cat([F.adaptive_avg_pool2d(y, (3, 5)), nn.AdaptiveMaxPool2d((3, 5))(y)], 1))
    prunekit.export(net, torch.rand(1, 3, 12, 12), "m.onnx", dynamic_size=True)
    for size in ((7, 31), (2, 3), (30, 10)):
        torch.testing.assert_close(run_file("m.onnx", x := torch.randn(2, 3, *size)), net(x))


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.out = nn.Embedding(9, 8), nn.Parameter(torch.randn(40, 8)), nn.Linear(8, 3)

    def forward(self, ids, mask):
        x = (self.words(ids) + self.places[: ids.shape[1]])[:, None]
        return self.out(F.scaled_dot_product_attention(x, x, x, mask[:, None, None].bool())[:, 0, 0])


def sentences(rows, length):
    mask = torch.arange(length) < torch.randint(1, length + 1, (rows, 1))
    return {"ids": torch.randint(9, (rows, length)), "mask": mask.long()}


def test_ids_and_their_mask_share_a_free_length_also_in_int8():
    net, batches, other = Text(), [sentences(8, length) for length in (5, 9, 14)], sentences(3, 33)
    written = prunekit.export(net, sentences(1, 40), "m.onnx", dynamic_size=True, int8=batches)
    assert written.inputs == {"ids": ["batch", "ids_length"], "mask": ["batch", "ids_length"]}
    torch.testing.assert_close(in_onnxruntime("m.onnx", **other)["output"], net(**other), rtol=0, atol=0.1)


@pytest.mark.parametrize(
    ("net", "shape", "free", "other"),
    [
        (
            nn.Sequential(nn.Conv2d(1, 2, 4, 4), nn.Flatten(1, 2), nn.Conv1d(16, 5, 1)),
            (1, 1, 32, 64),
            [1, 32, "input_width"],
            (2, 1, 32, 150),
        ),
        (nn.Conv1d(2, 2, 3), (1, 2, 20), [2, "input_length"], (3, 2, 77)),
        (nn.Conv3d(1, 2, 1), (1, 1, 4, 4, 4), [1, "input_depth", "input_height", "input_width"], (1, 1, 9, 3, 7)),
        (Then(lambda y: y + y.mT), (1, 3, 8, 8), [3, "input_size", "input_size"], (2, 3, 19, 19)),
    ],
    ids=["reader", "signal", "volume", "square"],
)
@pytest.mark.parametrize("path", ["m.pt2", pytest.param("m.onnx", marks=pytest.mark.slow)])
def test_exactly_the_axes_that_the_model_lets_vary_are_free(net, shape, free, other, path):
    assert prunekit.export(net, torch.rand(shape), path, dynamic_size=True).inputs == {"input": ["batch", *free]}
    torch.testing.assert_close(run_file(path, x := torch.rand(other)), net(x))


def test_a_failed_export_gives_one_short_message_and_prints_nothing(capfd):
    with pytest.raises(ExportError) as caught:
        prunekit.export(
            Then(lambda y: torch.linalg.eigvalsh(y @ y.mT)), torch.rand(1, 3, 4, 4), "m.onnx", dynamic_size=True
        )
    assert len(str(caught.value)) < 600
    assert "graph(" not in "".join(traceback.format_exception(caught.value))
    assert capfd.readouterr() == ("", "")


def test_a_mask_that_the_model_would_pad_or_crop_shares_the_length_of_its_ids():
    class Lenient(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(9, 4)

        def forward(self, ids, mask):
            if mask.shape[1] != ids.shape[1]:
                mask = nn.functional.pad(mask, (0, ids.shape[1] - mask.shape[1]))
            return (self.embed(ids) * mask[..., None]).sum(1)

    example = {"ids": torch.randint(9, (2, 12)), "mask": torch.ones(2, 12, dtype=torch.long)}
    written = prunekit.export(Lenient(), example, "model.pt2", dynamic_size=True)
    assert written.inputs == {name: ["batch", "ids_length"] for name in example}
