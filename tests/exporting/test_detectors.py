import contextlib

import onnxruntime
import pytest
import torch
from torch import nn
from torchvision.models.detection import FCOS, FasterRCNN, MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import boxes

import prunekit
from prunekit.errors import ExportError, PrunekitWarning
from prunekit.exporting import onnx_file
from prunekit.tasks.small_models import small_retinanet, small_ssd
from tests.exporting.test_export import in_onnxruntime

SIZES = {"min_size": 64, "max_size": 96}


def backbone():
    layers = nn.Sequential(nn.Conv2d(3, 32, 4, 4), nn.ReLU(), nn.Conv2d(32, 32, 2, 2))
    layers.out_channels = 32
    return layers


def rcnn(kind):
    anchors = AnchorGenerator(((16, 32),), ((1.0,),))
    return kind(backbone(), 3, rpn_anchor_generator=anchors, rpn_post_nms_top_n_test=10, **SIZES)


def retinanet():
    net = small_retinanet(3, widths=[8] * 4, fpn_channels=16, norm_groups=4, detections_per_img=10, **SIZES)
    nn.init.normal_(net.head.classification_head.cls_logits.weight, std=0.2)
    return net


def ssd():
    net = small_ssd(3, widths=[16] * 3, size=(48, 48), detections_per_img=10)
    with torch.no_grad():
        for _ in range(30):  # with fresh BatchNorm statistics all scores would be nearly equal
            net.backbone(torch.randn(4, 3, 48, 48))
    return net


DETECTORS = {
    "retinanet": retinanet,
    "ssd": ssd,
    "fcos": lambda: FCOS(
        backbone(),
        3,
        anchor_generator=AnchorGenerator(((8,),), ((1.0,),)),
        score_thresh=0.05,
        detections_per_img=10,
        **SIZES,
    ),
    "faster_rcnn": lambda: rcnn(FasterRCNN),
}


def assert_same_detections(actual, net, image):
    with torch.no_grad():
        (expected,) = net.eval()([image])
    assert len(expected["boxes"])
    torch.testing.assert_close(dict(actual), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "name", ["ssd", *(pytest.param(name, marks=pytest.mark.slow) for name in ("retinanet", "fcos", "faster_rcnn"))]
)
def test_onnx_holds_the_post_processing_and_takes_any_image_size(name):
    net, example = DETECTORS[name](), [torch.rand(3, 64, 80)]
    if name == "ssd":
        prunekit.prune(net, example, keep=0.7, round_to=1)
    assert prunekit.export(net, example, "net.onnx").inputs == {"image": [3, "image_height", "image_width"]}
    for image in (torch.rand(3, 64, 80), torch.rand(3, 96, 48)):
        assert_same_detections(in_onnxruntime("net.onnx", image=image), net, image)


@pytest.mark.slow
@pytest.mark.parametrize("name", DETECTORS)
def test_torch_export_holds_the_post_processing(name):
    net, batched_nms = DETECTORS[name](), boxes.batched_nms
    prunekit.export(net, [torch.rand(3, 64, 80)], "net.pt2")
    assert boxes.batched_nms is batched_nms
    image = torch.rand(3, 96, 48) if name == "ssd" else torch.rand(3, 64, 80)
    assert_same_detections(torch.export.load("net.pt2").module()([image])[0], net, image)


@pytest.mark.parametrize("path", ["net.onnx", pytest.param("net.pt2", marks=pytest.mark.slow)])
def test_an_example_without_objects_warns_and_the_file_still_finds_them(path):
    net, blank, image = ssd(), torch.zeros(3, 48, 48), torch.randn(3, 48, 48) * 5
    net.score_thresh = 0.9
    with pytest.warns(PrunekitWarning, match="finds nothing in the example"):
        prunekit.export(net, [blank + torch.rand(3, 48, 48) / 100], path)

    def run(x):
        return in_onnxruntime(path, image=x) if path == "net.onnx" else torch.export.load(path).module()([x])[0]

    assert run(blank)["boxes"].shape == (0, 4)
    torch.testing.assert_close(run(image)["scores"], net.eval()([image])[0]["scores"].detach())
    assert len(run(image)["scores"])


@pytest.mark.parametrize("fault", ["boxes", pytest.param("labels", marks=pytest.mark.slow), "none"])
def test_detections_are_compared_as_sets(monkeypatch, fault):
    def altered(path, prepared):
        def run(tensors):
            found = dict(zip(prepared.output_names, real(tensors), strict=True))
            return [(value + (name == fault)).flip(0) for name, value in found.items()]

        real = load(path, prepared)
        return run

    load = onnx_file.load
    monkeypatch.setattr(onnx_file, "load", altered)
    monkeypatch.setattr(torch.export, "export", lambda *args, **kwargs: 1 / 0)  # the last attempt, which is slow
    refusal = pytest.raises(ExportError, match="10 of 10 detections have another box")
    with contextlib.nullcontext() if fault == "none" else refusal:
        assert prunekit.export(ssd(), [torch.rand(3, 48, 48)], "net.onnx").checked == 4


def test_images_are_resized_to_the_very_pixel_that_torch_chooses():
    class Resized(nn.Module):
        transform = GeneralizedRCNNTransform(64, 96, [0.0] * 3, [1.0] * 3, size_divisible=1).eval()

        def forward(self, images):
            ones = self.transform(images)[0].tensors[0, 0] * 0 + 1
            sizes = torch.stack([ones.sum(0)[0], ones.sum(1)[0]] * 2)[None]
            return [{"boxes": sizes, "scores": ones[0, :1], "labels": ones[0, :1].long()}]

    prunekit.export(Resized(), [torch.rand(3, 64, 80)], "net.onnx")
    session = onnxruntime.InferenceSession("net.onnx")
    for side in range(30, 200):
        image = torch.zeros(3, side, 70)
        (size,) = Resized.transform([image])[0].image_sizes
        assert tuple(session.run(["boxes"], {"image": image.numpy()})[0][0, :2]) == size


def test_a_branch_that_the_trace_fixes_is_named_and_the_file_refuses_the_other():
    net, image = DETECTORS["fcos"](), torch.rand(3, 64, 80)
    net.backbone[0].register_forward_hook(lambda layer, args, y: y if y.max() < 100 else y / 2)
    with pytest.warns(PrunekitWarning, match=r"test_detectors.py:\d+"):
        prunekit.export(net, [torch.rand(3, 64, 80)], "net.onnx")
    assert_same_detections(in_onnxruntime("net.onnx", image=image), net, image)
    with pytest.raises(Exception, match="out of data bounds"):
        in_onnxruntime("net.onnx", image=image * 1000)


@pytest.mark.slow
def test_a_two_stage_program_runs_when_it_finds_nothing():
    net = rcnn(FasterRCNN)
    net.roi_heads.score_thresh = 0.99
    with pytest.warns(PrunekitWarning, match="finds nothing"):
        prunekit.export(net, [torch.rand(3, 64, 80)], "net.pt2")
    assert torch.export.load("net.pt2").module()([torch.rand(3, 64, 80)])[0]["boxes"].shape == (0, 4)


@pytest.mark.slow
def test_masks_are_exported_too():
    net, image = rcnn(MaskRCNN), torch.rand(3, 64, 80)
    prunekit.export(net, [torch.rand(3, 64, 80)], "net.onnx")
    assert_same_detections(in_onnxruntime("net.onnx", image=image), net, image)
