import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from prunekit import PrunekitError
from prunekit.connectors import ConvConnector, NormConnector, ResizeConnector
from prunekit.losses import CWDLoss, DISTLoss, DKDLoss, FeatureMSE, FGDLoss, KLDivergence, MGDLoss, PKDLoss

SIZE = (80, 96)
BOXES = [torch.tensor([[10.0, 14, 50, 42], [30, 22, 90, 70]]), torch.tensor([[2.0, 3, 20, 30], [60, 9, 95, 79]])]
COLUMN = torch.tensor([[1], [0], [2], [0.5]])
LABELS = torch.tensor([0, 9, 4, 4])


def wave(shape, frequency, amplitude, dtype):
    return (
        (amplitude * torch.sin(frequency * torch.arange(math.prod(shape), dtype=torch.float64))).view(shape).to(dtype)
    )


def maps(dtype=torch.float32):
    return wave((2, 8, 10, 12), 0.37, 1, dtype), wave((2, 8, 10, 12), 0.11, 1.5, dtype)


def logits(dtype=torch.float32):
    return wave((4, 10), 0.37, 3, dtype), wave((4, 10), 0.11, 3, dtype)


def fgd_part(name):
    return FGDLoss(8, **{**dict.fromkeys(("alpha", "beta", "gamma", "lambda_"), 0), name: 1})


# The values are MMRazor's, in float64.
REFERENCES = [
    (FGDLoss(8), maps, (BOXES, SIZE), 0.05790901),
    (fgd_part("alpha"), maps, (BOXES, SIZE), 24.049331),
    (fgd_part("beta"), maps, (BOXES, SIZE), 11.637197),
    (fgd_part("gamma"), maps, (BOXES, SIZE), 20.268479),
    (fgd_part("lambda_"), maps, (BOXES, SIZE), 1554.5202),
    (KLDivergence(4), logits, (), 1.9656215),
    (KLDivergence(4, "sum"), logits, (), 4 * 1.9656215),
    (KLDivergence(4, "mean"), logits, (), 1.9656215 / 10),
    (KLDivergence(4), logits, (COLUMN,), 1.2069742),
    (KLDivergence(4, "mean"), logits, (COLUMN, 3.5), 1.3793991),
    (CWDLoss(2), maps, (), 0.74905116),
    (PKDLoss(), maps, (), 0.99412548),
    (DISTLoss(), logits, (), 2.2633988),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("loss", "inputs", "extra", "expected"), REFERENCES)
def test_loss_matches_reference(loss, inputs, extra, expected, dtype):
    value = loss(*inputs(dtype), *extra)
    assert value.dtype == dtype
    assert value.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("loss", "inputs", "extra"),
    [
        (FGDLoss(8), maps, ([torch.zeros(0, 4), torch.tensor([[0.0, 0, 96, 80]])], SIZE)),
        (KLDivergence(), logits, ()),
        (DKDLoss(), logits, (LABELS,)),
        (DISTLoss(), logits, ()),
        *((loss, maps, ()) for loss in (CWDLoss(), PKDLoss(), MGDLoss(8), FeatureMSE())),
    ],
)
def test_large_values_give_a_finite_gradient_to_the_student_alone(loss, inputs, extra, dtype):
    student, teacher = ((300 * tensor).requires_grad_() for tensor in inputs(dtype))
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        value = loss(student, teacher, *extra)
    value.backward()
    assert value.isfinite()
    assert student.grad.isfinite().all()
    assert teacher.grad is None


def test_dkd_matches_its_formula():
    student, teacher = logits(torch.float64)
    expected = 0
    for s, t, label in zip((student / 4).softmax(1), (teacher / 4).softmax(1), LABELS, strict=True):
        target = t[label] * (t[label] / s[label]).log() + (1 - t[label]) * ((1 - t[label]) / (1 - s[label])).log()
        s_rest, t_rest = (p[torch.arange(10) != label] / (1 - p[label]) for p in (s, t))
        expected += 16 * (2 * target + 5 * (t_rest * (t_rest / s_rest).log()).sum()) / 4
    torch.testing.assert_close(DKDLoss(4, alpha=2, beta=5)(student, teacher, LABELS), expected)


def test_mgd_matches_its_formula():
    student, teacher = maps()
    loss = MGDLoss(8, mask_ratio=0.6, alpha=0.5)
    torch.manual_seed(1)
    mask = torch.where(torch.rand(2, 1, 10, 12) > 0.4, 0, 1)
    hidden = F.conv2d(student * mask, loss.first.weight, loss.first.bias, padding=1).relu()
    generated = F.conv2d(hidden, loss.second.weight, loss.second.bias, padding=1)
    torch.manual_seed(1)
    torch.testing.assert_close(loss(student, teacher), 0.5 * (generated - teacher).square().sum() / 2)


def test_fgd_relation_matches_its_formula_once_the_blocks_have_trained():
    def related(block, features):
        shares = F.conv2d(features, block.pool.weight[..., None, None]).flatten(1).softmax(1).view(2, 1, 10, 12)
        return (
            features + block.expand(block.norm(block.squeeze((features * shares).sum((2, 3)))).relu())[..., None, None]
        )

    loss = fgd_part("lambda_")
    for parameter in loss.parameters():
        nn.init.normal_(parameter)
    student, teacher = maps()
    expected = (related(loss.student_context, student) - related(loss.teacher_context, teacher)).square().sum() / 2
    torch.testing.assert_close(loss(student, teacher, BOXES, SIZE), expected)


def test_degenerate_batches_stay_finite():
    student = torch.zeros(1, 4, requires_grad=True)
    masked = torch.tensor([[0, 1, 2, -math.inf]])
    dead = torch.zeros(2, 3, 2, 2, requires_grad=True)
    total = KLDivergence()(student, masked) + DISTLoss()(student, masked) + PKDLoss()(student, torch.ones(1, 4))
    total = total + KLDivergence(1, "mean")(student, masked, torch.zeros(1, 1), 0) + PKDLoss()(dead, dead + 1)
    total.backward()
    assert torch.cat([total[None], student.grad[0], dead.grad.flatten()]).isfinite().all()


@pytest.mark.parametrize(
    ("kind", "oracle"),
    [
        ("batch", nn.BatchNorm2d(12)),
        ("group", nn.GroupNorm(4, 12)),
        ("instance", nn.InstanceNorm2d(12)),
        ("layer", lambda x: F.layer_norm(x.permute(0, 2, 3, 1), [12]).permute(0, 3, 1, 2)),
    ],
)
def test_norm_connector_matches_torch(kind, oracle):
    features = torch.randn(3, 12, 4, 5)
    torch.testing.assert_close(NormConnector(12, kind)(features), oracle(features))


def test_conv_connector_keeps_the_size_and_resize_sets_it():
    features = torch.randn(1, 2, 5, 7)
    assert ConvConnector(2, 3, kernel_size=3)(features).shape == (1, 3, 5, 7)
    torch.testing.assert_close(ResizeConnector(9)(features), F.interpolate(features, (9, 9), mode="bilinear"))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: KLDivergence(tau=0), "tau must be positive"),
        (lambda: KLDivergence(reduction="average"), "reduction='average' is not known"),
        (lambda: KLDivergence()(*logits(), avg_factor=2), "avg_factor needs"),
        (lambda: KLDivergence()(*logits(), weight=COLUMN[:, 0]), "column"),
        (lambda: FeatureMSE()(torch.ones(4, 1), torch.ones(4, 3)), "equal shapes"),
        (lambda: CWDLoss()(*logits()), "at least 3 axes"),
        (lambda: FGDLoss(16)(*maps(), BOXES, SIZE), "built for"),
        (lambda: FGDLoss(8)(*maps(), BOXES[:1], SIZE), "each of its 2 images"),
        (lambda: FGDLoss(8)(*maps(), BOXES, [SIZE, SIZE]), "whole padded batch"),
        (lambda: DKDLoss()(*logits(), LABELS.float()), "integer labels"),
        (lambda: MGDLoss(8, mask_ratio=1), "mask_ratio"),
        (lambda: NormConnector(8, "weight"), "kind='weight' is not known"),
        (lambda: NormConnector(8, "group", 3), "must divide"),
        (lambda: ConvConnector(8, 16 / 2), "whole number"),
        (lambda: ResizeConnector(0), "size must be"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(PrunekitError, match=message):
        mistake()
