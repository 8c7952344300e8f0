"""What `Distiller` chooses without terms: the places, the losses and the weights."""

import copy
import math

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torchvision.models.detection import FasterRCNN

import prunekit
from prunekit import Distiller, PrunekitError, PrunekitWarning, Tap
from prunekit.losses import KLDivergence, RelativeMSE, SigmoidKLDivergence
from prunekit.surgery import apply_cut, shrink
from prunekit.surgery.cut import Cut
from prunekit.tasks.small_models import small_resnet, small_ssd
from tests.distill.support import Net, assert_clean, seeded
from tests.distill.test_detectors import detection_batch, detector

X = torch.randn(6, 3, 16, 16, generator=torch.Generator().manual_seed(0))
Y = torch.tensor([0, 1, 2, 3, 0, 1])


def classify(net):
    return F.cross_entropy(net(X), Y)


def choose(student, step=classify, steps=2, **options):
    """The distiller after its first steps, and the last one's terms."""
    with Distiller(student, **options) as distiller:
        for _ in range(steps):
            with distiller.watch():
                loss = step(student)
            losses = distiller.losses(loss)
            sum(losses.values(), loss).backward()
    assert_clean(student, distiller.teacher)
    assert not distiller.unused
    return distiller, losses


def chosen(distiller):
    return {term.student.path: type(term.loss) for term in distiller.terms}


def resnet():
    return seeded(0, small_resnet, 4, widths=(4, 6, 8), in_channels=3)


def confident(net, margin):
    """Solves for the last layer, so that each label's logit leads by `margin`."""
    features = net[:-1](X).detach()
    solved = torch.linalg.lstsq(features, margin * F.one_hot(Y).float(), driver="gelsd")  # the default does not repeat
    net.fc.weight.data = solved.solution.T.contiguous()
    net.fc.bias.data.zero_()
    return net


def test_classifier_gets_its_logits_and_the_ends_of_its_stages():
    net = confident(resnet(), 3)
    teacher = copy.deepcopy(net).eval()
    distiller, losses = choose(net)
    assert chosen(distiller) == {"fc": KLDivergence, **dict.fromkeys(["layer1", "layer2", "layer3"], RelativeMSE)}
    kl = F.kl_div((net(X) / 4).log_softmax(1), (teacher(X) / 4).softmax(1), reduction="batchmean")
    torch.testing.assert_close(losses["distill_fc"], 16 * kl)


@pytest.mark.parametrize("margin", [2, 6, 12], ids=["unsure", "sure", "by-heart"])
@pytest.mark.parametrize(
    ("loss", "scale"),
    [
        (F.cross_entropy, 1),
        (lambda z, y: 1000 * F.cross_entropy(z, y) - 5, 1000),
        (lambda z, y: F.cross_entropy(z, y, reduction="sum"), len(Y)),
        (lambda z, y: -1e-3 * z.log_softmax(1)[range(len(y)), y].mean(), 1e-3),
    ],
    ids=["mean", "scaled-and-shifted", "sum", "by-hand"],
)
def test_weights_are_in_the_units_of_the_task_loss_however_well_it_is_fitted(loss, scale, margin):
    reference, _ = choose(confident(resnet(), 3), steps=2)
    distiller, _ = choose(confident(resnet(), margin), lambda net: loss(net(X), Y))
    assert reference.terms[0].weight == 1
    expected = [scale * term.weight for term in reference.terms]
    assert [term.weight for term in distiller.terms] == pytest.approx(expected, rel=0.02)


def test_an_untrained_copy_counts_for_little_and_a_given_teacher_in_full(caplog):
    assert choose(resnet())[0].terms[0].weight == 0.02
    assert "Train the model before" in caplog.text
    assert choose(resnet(), teacher=Net())[0].terms[0].weight == 1


def segmenter(classes, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, 6, 3, 2, 1), nn.ReLU(), nn.Conv2d(6, classes, 1), nn.Upsample(scale_factor=2))


@pytest.mark.parametrize("classes", [1, 3])
def test_terms_of_a_segmenter_do_not_grow_with_the_pixels(classes):
    def term(side):
        def step(net):
            logits = net(torch.ones(2, 3, side, side))
            if classes == 1:
                return F.binary_cross_entropy_with_logits(logits, torch.ones_like(logits))
            return F.cross_entropy(logits, torch.zeros(2, side, side).long())

        distiller, losses = choose(segmenter(classes), step, teacher=segmenter(classes, 1))
        assert isinstance(distiller.terms[0].loss, SigmoidKLDivergence if classes == 1 else KLDivergence)
        assert distiller.terms[0].weight == pytest.approx(1, rel=0.01)
        return losses[distiller.names[0]].item()

    assert term(128) == pytest.approx(term(32), rel=0.15)  # the border's share differs


def dice(logits):
    chances, masks = logits.sigmoid(), (X[:, :1] > 0).float()
    return 1 - 2 * (chances * masks).sum() / (chances.sum() + masks.sum())


@pytest.mark.parametrize(
    ("last", "loss", "expected"),
    [
        (nn.Identity(), dice, SigmoidKLDivergence),
        (nn.Sigmoid(), lambda p: F.binary_cross_entropy(p, (X[:, :1] > 0).float().expand_as(p)), SigmoidKLDivergence),
        (nn.LogSoftmax(1), lambda logs: F.nll_loss(logs, X.argmax(1)), KLDivergence),
        (nn.Identity(), lambda z: F.mse_loss(z, X[:, :1].expand_as(z)), RelativeMSE),
        (nn.Sigmoid(), lambda boxes: F.l1_loss(boxes, torch.rand_like(boxes)), RelativeMSE),
        (nn.Identity(), lambda z: F.cross_entropy(z.view(12, 2, 16, 16), torch.ones(12, 16, 16).long()), RelativeMSE),
    ],
    ids=["dice", "probabilities", "log-probabilities", "regression", "boxes", "several-softmaxes"],
)
def test_loss_suits_what_the_task_does_with_the_output(last, loss, expected):
    distiller, _ = choose(segmenter(4).append(last), lambda net: loss(net(X)))
    assert chosen(distiller) == {"2": expected, "1": RelativeMSE}
    assert all(0 < term.weight < math.inf for term in distiller.terms)


def test_transformer_gets_its_tokens_and_nothing_inside_attention():
    net = timm.models.VisionTransformer(16, 4, embed_dim=8, depth=2, num_heads=2, num_classes=4)
    distiller, _ = choose(net)
    assert chosen(distiller) == {"head": KLDivergence, "norm": RelativeMSE}
    assert distiller.terms[1].loss.axis == -1


def detect(net, batch=detection_batch()):  # noqa: B008
    return sum(net(*batch).values())


def test_one_stage_detectors_get_scores_boxes_and_every_level():
    retinanet, _ = choose(detector(), detect)
    heads = {"head.classification_head": SigmoidKLDivergence, "head.regression_head": RelativeMSE}
    assert chosen(retinanet) == {**heads, "backbone": RelativeMSE}
    assert [term.student.key for term in retinanet.terms[2:]] == ["0", "1", "pool"]
    ssd, _ = choose(small_ssd(3, size=(32, 32), widths=(4, 4, 4, 4)), detect)
    (scores,) = (term.loss for term in ssd.terms if term.student.path == "head.classification_head")
    assert (scores.axis, scores.reduction) == (2, "positionmean")


def test_teacher_of_a_two_stage_detector_scores_the_students_regions():
    distiller, losses = choose(detector(FasterRCNN), detect, steps=3)
    assert chosen(distiller)["roi_heads.box_predictor.cls_score"] is KLDivergence
    assert chosen(distiller)["rpn.head.cls_logits"] is SigmoidKLDivergence
    # The two have equal weights, so other regions would be the only source of a difference.
    assert max(losses.values()).item() == pytest.approx(0, abs=1e-7)


class Masking(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU()), nn.Conv1d(4, 2, 1)

    def forward(self, x):
        patches = self.embed(x).flatten(2)
        return self.head(patches.gather(2, torch.randint(256, (len(x), 1, 9)).expand(-1, 4, -1)))


def test_rows_that_each_network_picks_for_itself_are_not_compared(caplog):
    distiller, _ = choose(Masking(), lambda net: net(X).square().mean())
    assert chosen(distiller) == {"embed": RelativeMSE}
    assert "no counterpart of 'head'" in caplog.text


def test_a_frozen_loss_network_is_not_taken_for_the_head():
    student = nn.ModuleDict({"net": segmenter(3), "judge": nn.Conv2d(3, 5, 3).requires_grad_(False)})
    distiller, _ = choose(student, lambda both: F.l1_loss(both.judge(both.net(X)), both.judge(X)))
    assert list(chosen(distiller)) == ["net.2", "net.1"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_is_no_obstacle(reentrant):
    class Checkpointed(Net):
        def features(self, x):
            return checkpoint(self.body, self.stem(x), use_reentrant=reentrant).clone()

    assert chosen(choose(Checkpointed())[0])["fc"] is KLDivergence


def test_the_choice_takes_one_line_of_the_log(caplog, capsys):
    choose(confident(resnet(), 3))
    (line,) = caplog.messages
    assert line.startswith("Distilling softmax logits of fc; maps of layer1, layer2")
    assert "\n" not in line
    assert not capsys.readouterr().out


def test_code_between_calls_is_no_obstacle():
    student = nn.ModuleDict({"backbone": resnet()[:4], "head": nn.Linear(8, 4)})
    distiller, _ = choose(student, lambda net: F.cross_entropy(net.head(net.backbone(X).mean((2, 3))), Y))
    assert {"backbone", "head"} <= chosen(distiller).keys()


def test_values_that_leave_torch_leave_out_what_lies_behind_them_and_say_so():
    def step(net):
        features = net.backbone(X).mean((2, 3))
        return F.cross_entropy(net.head(features - torch.from_numpy(features.detach().numpy().mean(0))), Y)

    student = nn.ModuleDict({"backbone": resnet()[:4], "head": nn.Linear(8, 4)})
    with pytest.warns(PrunekitWarning, match="leaves out 'head'.*teacher_forward"):
        distiller, _ = choose(student, step)
    assert "backbone" in chosen(distiller)


@pytest.mark.parametrize("last", [nn.Identity(), nn.Softmax(1)])
def test_separate_teacher_is_matched_at_its_logits_alone(last):
    teacher = nn.Sequential(nn.Flatten(), nn.Linear(768, 4), nn.Tanh(), nn.Linear(4, 4), last)
    student = resnet()
    distiller, losses = choose(student, teacher=teacher)
    assert distiller.names == ["distill_fc"]
    torch.testing.assert_close(losses["distill_fc"], KLDivergence(4)(student(X), teacher[:4](X)))


def test_features_are_matched_only_where_the_teacher_has_the_students_weights():
    student = nn.Sequential(resnet())
    same, _ = choose(student, teacher=resnet())
    assert (same.terms[-1].student, same.terms[-1].teacher) == (Tap("0.layer3"), Tap("layer3"))
    other, _ = choose(student, teacher=small_resnet(4, widths=(4, 6, 8), in_channels=3))
    assert other.names == ["distill_0.fc"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: choose(resnet(), teacher=small_resnet(7, in_channels=3)), r"'fc' \(6, 4\).*returns \(6, 7\).*terms="),
        (lambda: choose(resnet(), lambda net: net.fc.weight.sum()), "reads no output"),
        (lambda: choose(resnet(), lambda net: classify(net).item()), r"losses\(loss\)"),
        (lambda: choose(resnet(), teacher=nn.Bilinear(2, 2, 2)), "teacher_forward"),
    ],
)
def test_what_is_missing_is_named(mistake, message):
    with pytest.raises(PrunekitError, match=message):
        mistake()


@pytest.mark.parametrize(("build", "step"), [(resnet, classify), (lambda: detector(FasterRCNN, min_size=32), detect)])
def test_printed_code_makes_the_same_terms(build, step):
    def second_step(**options):
        student = seeded(0, build)
        with Distiller(student, **options) as distiller:
            for _ in range(2):
                with distiller.watch():
                    loss = step(student)
                losses = distiller.losses(loss)
                for parameter in student.parameters():
                    parameter.data.mul_(1.05)
        printed.append(str(distiller.terms))
        return losses

    printed = []
    automatic, pasted = second_step(), {}
    exec(printed[0], pasted)
    assert min(automatic.values()) > 0
    again = second_step(terms=pasted["terms"], deliveries=pasted.get("deliveries", ()))
    torch.testing.assert_close(again, automatic, rtol=0, atol=0)


def test_a_cut_before_the_first_step_is_followed():
    class Chain(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Conv2d(3, 8, 1), nn.Conv2d(1, 4, 16)

        def forward(self, x):
            return self.b(self.a(x).sum(1, keepdim=True)).flatten(1)

    student = nn.Sequential(Chain())
    with Distiller(student) as distiller:
        kept = {f"0.a.{key}": {0: [1, 4, 5]} for key in ("weight", "bias")}
        shrink(student, kept)
        distiller.follow(Cut(kept, lambda path, _: [{(): {1: [1, 4, 5]} if path == "0.a" else {}}]))
        student[0].a.bias.data.add_(1)
        for _ in range(2):
            with distiller.watch():
                loss = classify(student)
            losses = distiller.losses(loss)
    expected = distiller.terms[1].weight * RelativeMSE()(student[0].a(X), distiller.teacher[0].a(X)[:, [1, 4, 5]])
    torch.testing.assert_close(losses["distill_0.a"], expected)


@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize("teacher", ["default", "given"])
def test_a_student_that_is_cut_before_its_first_step_gets_the_dense_ones_terms(teacher, resumes):
    def trained():
        return confident(resnet().eval(), 6)

    def options():
        return {"teacher": trained()} if teacher == "given" else {}

    student, expected = trained(), choose(trained(), **options())[0].terms
    distiller = Distiller(student, **options())
    analysis = prunekit.trace(student, X)
    alive = analysis.alive.copy()
    for group in analysis.groups[:-1]:
        alive[group.first : group.first + group.size // 2] = False
    apply_cut(student, cut := analysis.graph.cut(analysis.alive, alive))
    student.fc.weight.data.zero_()  # it knows nothing now, and its teacher does
    distiller.follow(cut)
    if resumes:
        torch.save(distiller.state_dict(), "state.pt")
        distiller = Distiller(student, state=torch.load("state.pt"), unpruned=resnet(), **options())
    with distiller:
        for _ in range(2):
            with distiller.watch():
                loss = classify(student)
            losses = distiller.losses(loss)
    assert [term.student for term in distiller.terms] == [term.student for term in expected]
    assert [term.weight for term in distiller.terms] == pytest.approx([term.weight for term in expected], rel=0.01)
    target = trained()[:-3](X)[:, prunekit.Plan.of(student).kept["fc.weight"][1]]
    torch.testing.assert_close(losses["distill_layer3"], expected[-1].weight * RelativeMSE()(student[:-3](X), target))


def test_a_checkpoint_can_name_only_the_known_losses():
    state = choose(resnet())[0].state_dict()
    state["choice"]["terms"][0]["loss"] = "os.system"
    with pytest.raises(PrunekitError, match="unknown loss"):
        Distiller(resnet(), state=state)


def test_transformers_model_gets_its_logits_and_not_its_loss():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    net = transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=16, patch_size=4, num_labels=4, **sizes)
    )
    distiller, _ = choose(net, lambda net: net(pixel_values=X, labels=Y).loss)
    assert chosen(distiller) == {"classifier": KLDivergence, "vit": RelativeMSE}


@pytest.mark.slow
def test_yolo_gets_scores_boxes_and_its_necks_levels():
    net = pytest.importorskip("ultralytics.nn.tasks").DetectionModel("yolov8n.yaml", nc=3, verbose=False)
    net.args = pytest.importorskip("ultralytics.cfg").get_cfg()
    boxes = {"batch_idx": torch.arange(2.0), "cls": torch.ones(2, 1), "bboxes": torch.full((2, 4), 0.5)}
    distiller, _ = choose(net, lambda net: net({"img": torch.rand(2, 3, 64, 64), **boxes})[0].sum())
    assert chosen(distiller) == {
        **{f"model.22.cv2.{level}.2": RelativeMSE for level in range(3)},
        **{f"model.22.cv3.{level}.2": SigmoidKLDivergence for level in range(3)},
        **{f"model.{index}": RelativeMSE for index in (15, 18, 21)},
    }


@pytest.mark.parametrize(
    "loss",
    [
        lambda z: F.cross_entropy(z, Y, label_smoothing=0.1),
        lambda z: 0.6 * F.cross_entropy(z, Y) + 0.4 * F.cross_entropy(z, Y.roll(1)),
        lambda z: F.binary_cross_entropy_with_logits(z - 3, 0.8 * F.one_hot(Y) + 0.1),
        lambda z: F.cross_entropy(z[:1], Y[1:2]),
    ],
    ids=["smoothing", "mixup", "smoothed-sigmoid", "one-wrong-sample"],
)
def test_a_trained_teacher_counts_in_full_whatever_the_targets(loss, caplog):
    choose(confident(resnet(), 6), lambda net: loss(net(X)))
    assert "Distilling" in caplog.text
    assert "Train the model" not in caplog.text


@pytest.mark.parametrize(("margin", "weight"), [(30, 7), (300, 1)])
def test_logits_that_saturate_the_softmax_are_still_logits(margin, weight):
    distiller, _ = choose(confident(resnet(), margin), lambda net: 7 * classify(net))
    assert (type(distiller.terms[0].loss), distiller.terms[0].weight) == (KLDivergence, pytest.approx(weight, rel=0.01))


def test_a_step_whose_labels_are_all_ignored_leaves_the_choice_to_the_next():
    labels = iter([torch.full_like(Y, -100), Y, Y])
    distiller, _ = choose(confident(resnet(), 3), lambda net: F.cross_entropy(net(X), next(labels)), steps=3)
    assert distiller.terms[0].weight == 1


def test_an_offset_of_a_regressions_targets_leaves_the_features_weights_alone():
    def weight(offset):
        net = resnet()
        net.fc.bias.data += offset
        return choose(net, lambda net: F.mse_loss(net(X), F.one_hot(Y) + float(offset)))[0].terms[1].weight

    assert weight(100) == pytest.approx(weight(0), rel=0.01)


class Scaled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.scale = inner, nn.Parameter(torch.ones(()))

    def forward(self, *args):
        return self.inner(*args) * self.scale


def test_weights_in_the_loss_or_after_the_last_layer_leave_one_term_on_the_logits():
    both = nn.ModuleDict({"net": resnet(), "loss": Scaled(F.cross_entropy)})
    assert chosen(choose(both, lambda both: both.loss(both.net(X), Y))[0])["net.fc"] is KLDivergence
    assert list(chosen(choose(Scaled(resnet()))[0]).values()).count(KLDivergence) == 1


def test_a_classifier_with_patch_dropout_keeps_its_logits():
    net = timm.models.VisionTransformer(16, 4, embed_dim=8, depth=1, num_heads=2, num_classes=4, patch_drop_rate=0.25)
    assert chosen(choose(net)[0])["head"] is KLDivergence
