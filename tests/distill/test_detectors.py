import copy

import pytest
import torch
from torch import nn
from torchvision.models.detection import FasterRCNN, RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead

from prunekit import Delivery, Distiller, PrunekitError, Tap, Term
from prunekit.losses import FGDLoss, KLDivergence
from tests.distill.support import Net


def detector(kind=RetinaNet, **options):
    body = nn.Sequential(nn.Conv2d(3, 8, 3, 4, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1))
    backbone = BackboneWithFPN(body, {"0": "0", "2": "1"}, [8, 8], 16)
    anchors = AnchorGenerator(((8,), (16,), (32,)), ((1.0,),) * 3)
    options = {"min_size": (24, 40, 72), "max_size": 200, **options}
    if kind is RetinaNet:
        return RetinaNet(backbone, 3, anchor_generator=anchors, **options)
    heads = {"box_head": TwoMLPHead(16 * 49, 8), "box_predictor": FastRCNNPredictor(8, 3)}
    return FasterRCNN(backbone, rpn_anchor_generator=anchors, **heads, **options)


def detection_batch():
    boxes = [torch.tensor([[2.0, 3, 12, 14], [10, 8, 28, 19]]), torch.zeros(0, 4)]
    return [torch.rand(3, 20, 30), torch.rand(3, 25, 22)], [
        {"boxes": b, "labels": torch.ones(len(b)).long()} for b in boxes
    ]


def test_fgd_gets_the_boxes_and_size_from_after_a_detectors_random_resize():
    student, teacher, fgd, batch = detector(), detector(), FGDLoss(16), detection_batch()
    oracle = copy.deepcopy(student)
    with Distiller(student, [Term("backbone.fpn", "backbone.fpn", fgd, name="fgd")], teacher=teacher) as distiller:
        for seed in range(4):
            torch.manual_seed(seed)
            images, targets = oracle.transform(*batch)
            levels = zip(*(net.backbone(images.tensors).values() for net in (oracle, teacher)), strict=True)
            expected = sum(fgd(*pair, [t["boxes"] for t in targets], images.tensors.shape[-2:]) for pair in levels)
            torch.manual_seed(seed)
            with distiller.watch(batch):
                student(*batch)
            torch.testing.assert_close(distiller.losses()["fgd"], expected)


def test_fgd_on_another_network_takes_loss_args():
    student, teacher, x, fgd = Net(), Net(), torch.randn(1, 3, 6, 6), FGDLoss(8)
    given = {"boxes": [torch.tensor([[1.0, 1, 3, 2]])], "image_size": (6, 6)}

    def loss(**options):
        with Distiller(student, [Term("stem", "stem", fgd, name="fgd", **options)], teacher=teacher) as distiller:
            with distiller.watch(given):
                student(x)
            return distiller.losses()["fgd"]

    torch.testing.assert_close(loss(loss_args=dict), fgd(student.stem(x), teacher.stem(x), **given))
    with pytest.raises(PrunekitError, match="loss_args"):
        loss()


def test_teachers_proposals_reach_the_students_roi_head_and_its_rpn_still_learns():
    student, teacher, batch = detector(FasterRCNN, min_size=40), detector(FasterRCNN, min_size=40), detection_batch()
    proposals, sampled = Tap("rpn", key=0), Tap("roi_heads.box_roi_pool", input=True, key=1)
    scores = Tap("roi_heads.box_predictor", key=0)
    received = []
    student.roi_heads.register_forward_pre_hook(lambda _, args: received.append(args[1]))
    options = {"teacher": teacher, "deliveries": [Delivery(proposals, proposals)]}
    with Distiller(student, [Term("backbone", "backbone", FGDLoss(16))], **options) as distiller:
        with distiller.watch(batch):
            losses = student(*batch)
        distiller.losses()
    images, _ = teacher.transform(batch[0])
    torch.testing.assert_close(received[0], teacher.rpn(images, teacher.backbone(images.tensors))[0])
    assert losses["loss_objectness"].requires_grad

    # The other way round, both heads score the regions that the student sampled.
    deliveries = [Delivery(Tap("roi_heads", input=True, key="proposals"), sampled, source="student")]
    term = Term(scores, scores, KLDivergence(), name="kd")
    with Distiller(student, [term], deliveries=deliveries) as distiller:
        with distiller.watch(batch):
            student(*batch)
        assert distiller.losses()["kd"].item() == pytest.approx(0, abs=1e-6)
        assert not distiller.unused
