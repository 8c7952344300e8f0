"""Following cuts that the tests make by hand, against the dense teacher sliced by hand."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from prunekit import Delivery, Distiller, PrunekitError, PrunekitWarning, Tap, Term
from prunekit.connectors import ConvConnector, NormConnector, ResizeConnector
from prunekit.losses import FeatureMSE, FGDLoss, MGDLoss
from prunekit.surgery import shrink
from prunekit.surgery.cut import Cut

X = torch.randn(2, 3, 5, 5, generator=torch.Generator().manual_seed(0))
TARGETS = {"boxes": [torch.tensor([[0.0, 1, 2, 3]])] * 2, "image_size": (5, 5)}
pytestmark = pytest.mark.filterwarnings("ignore:The cut replaced")  # nothing is trained here
CUTS, LEFT = ([0, 2, 3, 5, 6, 7], [1, 2, 4]), [2, 3, 6]


class Branches(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.a, self.b = nn.Conv2d(3, width, 1), nn.Conv2d(3, width, 1)

    def forward(self, x):
        return {"a": self.a(x), "b": self.b(x)}


def cut(student, **kept):
    tensors = {f"{name}.{key}": {0: indices} for name, indices in kept.items() for key in ("weight", "bias")}
    shrink(student, tensors)
    axes = {name: {1: kept[name]} if name in kept else {} for name in "ab"}
    return Cut(tensors, lambda path, _: [{(): axes[path]} if path else {(name,): axes[name] for name in "ab"}])


def total(distiller):
    with distiller.watch():
        distiller.student(X)
    torch.manual_seed(0)
    return sum(distiller.losses().values())


def pruned(term, *, step_first=False, teacher=None):
    """The distiller after two cuts of branch a, and the dense teacher's and the student's maps there."""
    student = Branches()
    distiller = Distiller(student, [term], teacher=teacher)
    student.a.weight.data.add_(0.3)
    if step_first:
        total(distiller)
    for kept in CUTS:
        distiller.follow(cut(student, a=kept))
    return distiller, student.a(X), distiller.teacher.a(X)


def widened(maps, channels=LEFT):
    return torch.zeros(2, 8, 5, 5).index_copy(1, torch.tensor(channels), maps)


@pytest.mark.parametrize("step_first", [False, True])
@pytest.mark.parametrize(
    "tap", ["a", Tap("", key="a"), Tap("", key=0)], ids=lambda value: None if callable(value) else str(value)
)
def test_teacher_is_sliced_to_the_kept_channels(tap, step_first):
    distiller, ours, theirs = pruned(Term(tap, tap, FeatureMSE()), step_first=step_first)
    torch.testing.assert_close(total(distiller), F.mse_loss(ours, theirs[:, LEFT]))


def test_wider_teacher_is_not_sliced():
    def attention(ours, theirs):
        return F.mse_loss(ours.square().mean(1), theirs.square().mean(1))

    distiller, ours, theirs = pruned(Term("a", "a", attention), teacher=Branches(12))
    torch.testing.assert_close(total(distiller), attention(ours, theirs))


def test_student_connectors_lose_their_inputs_and_the_teacher_stays_whole():
    norm, conv = NormConnector(8), ConvConnector(8, 8)
    dense = copy.deepcopy(conv)
    connectors = [ResizeConnector(5), nn.Sequential(norm, nn.ReLU()), conv]
    distiller, ours, theirs = pruned(Term("a", "a", FeatureMSE(), student_connectors=connectors))
    assert (conv.in_channels, conv.out_channels, len(norm.running_mean)) == (3, 8, 3)
    expected = F.mse_loss(dense(widened(F.batch_norm(ours, None, None, training=True).relu())), theirs)
    torch.testing.assert_close(total(distiller), expected)


def test_teacher_connectors_lose_their_outputs():
    conv = ConvConnector(12, 8)
    dense = copy.deepcopy(conv)
    term = Term("a", "a", FeatureMSE(), teacher_connectors=[conv, NormConnector(8, "instance")])
    distiller, ours, theirs = pruned(term, teacher=Branches(12))
    assert conv.out_channels == 3
    torch.testing.assert_close(total(distiller), F.mse_loss(ours, F.instance_norm(dense(theirs))[:, LEFT]))


@pytest.mark.parametrize("kind", [FGDLoss, MGDLoss])
def test_blocks_of_a_loss_shrink_as_their_zeroed_twin(kind):
    loss = FGDLoss(8, alpha=0, beta=0, gamma=0, lambda_=1) if kind is FGDLoss else MGDLoss(8, alpha=1)
    for parameter in loss.parameters():
        nn.init.normal_(parameter, std=0.3)
    twin, extra, gone = copy.deepcopy(loss), TARGETS if kind is FGDLoss else {}, [0, 1, 4, 5, 7]
    for name, parameter in twin.named_parameters():
        if "expand" in name or "second" in name:
            parameter.data[gone] = 0
    distiller, ours, theirs = pruned(Term("a", "a", loss, loss_args=lambda _: extra))
    assert sum(p.numel() for p in loss.parameters()) < sum(p.numel() for p in twin.parameters())
    value = total(distiller)
    torch.manual_seed(0)
    torch.testing.assert_close(value, twin(widened(ours), widened(theirs[:, LEFT]), **extra))


def test_connector_of_unknown_layout_gets_zeros_for_the_lost_channels():
    connector = nn.Conv2d(8, 8, 1, groups=2)
    distiller, ours, theirs = pruned(Term("a", "a", FeatureMSE(), student_connectors=[connector]))
    torch.testing.assert_close(total(distiller), F.mse_loss(connector(widened(ours)), theirs))


@pytest.mark.parametrize("taps", [[""], ["a", "b"]], ids=["one-term", "two-terms"])
def test_shared_connector_keeps_what_any_of_its_tensors_has(taps):
    student, conv = Branches(), ConvConnector(8, 8)
    dense, twin = copy.deepcopy(student), copy.deepcopy(conv)
    distiller = Distiller(student, [Term(tap, tap, FeatureMSE(), student_connectors=[conv]) for tap in taps])
    distiller.follow(cut(student, a=[0, 1, 2]))
    distiller.follow(cut(student, b=[2, 5]))
    assert conv.in_channels == 4
    pairs = [(widened(student.a(X), [0, 1, 2]), dense.a(X)), (widened(student.b(X), [2, 5]), dense.b(X))]
    torch.testing.assert_close(total(distiller), sum(F.mse_loss(twin(ours), theirs) for ours, theirs in pairs))


def test_state_carries_the_cuts_and_the_dense_teacher():
    def term():
        return Term("a", "a", FGDLoss(8), student_connectors=[NormConnector(8, "group")], loss_args=lambda _: TARGETS)

    first, *_ = pruned(term())
    expected, file = total(first), io.BytesIO()
    first.close()
    torch.save(first.state_dict(), file)
    file.seek(0)
    state = torch.load(file, weights_only=True)
    torch.testing.assert_close(total(Distiller(first.student, [term()], state=state)), expected)


def test_cut_through_a_delivery_is_refused():
    student = Branches()
    distiller = Distiller(student, [Term("b", "b", FeatureMSE())], deliveries=[Delivery("a", "a", "student")])
    with pytest.raises(PrunekitError, match=r"exclude=\['a'\]"):
        distiller.follow(cut(student, a=[0]))


def test_connectors_that_shrink_without_their_optimizer_earn_a_warning():
    with pytest.warns(PrunekitWarning, match="no longer train"):
        pruned(Term("a", "a", FeatureMSE(), student_connectors=[ConvConnector(8, 8)]))


def test_a_default_teacher_that_is_itself_pruned_earns_a_warning():
    student = Branches()
    cut(student, a=[0, 1])
    with pytest.warns(PrunekitWarning, match="teacher_checkpoint"):
        Distiller(student, [Term("a", "a", FeatureMSE())])
